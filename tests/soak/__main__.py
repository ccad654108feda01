"""Runs many tasks on a simulated GPU host while things go wrong, and checks what must hold anyway."""

import argparse
import re
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from soak.faults import FAULTS
from soak.plan import make_plan
from soak.run import soak

_SHOWN = 20


def positive(text):
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def _arguments():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tasks", type=positive, default=1000)
    parser.add_argument("--at-once", type=positive, default=20)
    parser.add_argument("--fault-every", type=positive, default=5, metavar="TASKS")
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS), help="by default all")
    parser.add_argument("--mesos-share", type=float, default=0.5, metavar="PART", help="such tasks cost more")
    parser.add_argument("--keep", action="store_true", help="keep the logs even if every check holds")
    return parser.parse_args()


def _ending(report):
    if report.is_as_planned:
        return "ended as planned"
    message = re.sub(r"\S*[/\d]\S*", "_", report.message.partition("\n")[0])
    return f"{report.state} ({report.exit_code}) {message[:150]}"


def main():
    args, began = _arguments(), time.monotonic()
    (folder := Path(tempfile.mkdtemp(prefix="gpuexec-soak-", dir="/var/tmp"))).chmod(0o755)
    print(f"seed {args.seed}; the logs are in {folder}", flush=True)

    def on_progress(done):
        if sys.stderr.isatty():
            print(f"{done} of {args.tasks}", end="\r", file=sys.stderr)

    plan = make_plan(
        args.seed, args.tasks, args.at_once, args.faults, args.fault_every, args.mesos_share, own_rootfs=True
    )
    result = soak(folder, plan, args.at_once, on_progress)
    print(f"{len(result.reports)} tasks on simulated GPUs in {time.monotonic() - began:.0f} s")
    print(f"{result.struck.total()} faults:", ", ".join(f"{n} {kind}" for kind, n in result.struck.items()))
    endings = Counter((r.work.way, _ending(r)) for r in result.reports)
    for (verb, ending), count in endings.most_common():
        print(f"{count:6} {verb}: {ending}")
    for rule, breaches in result.breaches.items():
        print(f"BROKEN {len(breaches)} times:" if breaches else "holds:", rule)
        print(*(f"    {line}\n" for line in breaches[:_SHOWN]), sep="", end="")
    is_broken = any(result.breaches.values())
    if not (is_broken or args.keep):
        shutil.rmtree(folder)
    return is_broken


sys.exit(main())
