"""`gpuexec prune`: removes every ended task and job, with all that this host keeps of them."""

import argparse
import time

from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.handles.lookup import every_ended
from executor.job.flags import duration
from isolators.base import log
from isolators.base.units import Size
from isolators.errors import Failure


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--older-than", type=duration, metavar="DURATION", help="only those that ended this long ago"
    )
    parser.add_argument(
        "--all-users", action="store_true", help="for root: also others' jobs in the team's scheduler"
    )
    add_scheduler_flag(parser)


def main(args: argparse.Namespace) -> int:
    count = size = code = 0
    for handle, ended in every_ended(where_from(args), of_all_users=args.all_users):
        if args.older_than is not None and time.time() - ended < args.older_than:
            continue
        try:
            if handle.owes_results:
                log.warning(
                    "%s stays, because its results have not reached its --output: `gpuexec attach` fetches "
                    "them, and `gpuexec rm` gives them up",
                    handle.id,
                )
            else:
                size += handle.remove()
                count += 1
        except Failure as failure:
            log.error("%s", failure)
            code = failure.exit_code
    print(f"removed {count}, and freed {Size(size)}")
    return code
