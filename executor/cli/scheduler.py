"""`gpuexec scheduler`: is the team's scheduler, which takes jobs from every user of this machine."""

import argparse
import os

from executor.cli.flags.master_flags import add_deployment_flags, add_master_flags, choices_from
from executor.config import chosen_configs, state_folder
from executor.scheduler.whereabouts import Where
from isolators.base import log
from isolators.errors import require_root


def configure(parser: argparse.ArgumentParser) -> None:
    add_master_flags(parser)
    add_deployment_flags(parser)
    text = (
        "only join standard input and output to this machine's scheduler, as --scheduler ssh://HOST has it do"
    )
    parser.add_argument("--relay", action="store_true", help=text)


def main(args: argparse.Namespace) -> int:
    if args.relay:
        from executor.scheduler.client.ssh import relay

        relay(Where("local", tuple(args.config)))
        return 0
    require_root("be the team's scheduler", "Use sudo. Your own starts by itself, at `gpuexec submit`.")
    from executor.scheduler.server.main import serve

    log.show_from(log.DEBUG if args.verbose else log.INFO)
    config = list(map(os.path.abspath, chosen_configs(args.config)))
    serve(state_folder(), config, choices_from(args), is_teams=True)
    return 0
