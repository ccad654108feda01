"""Runs targets under atheris, one at a time. scripts/fuzz installs it and starts this."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from fuzz.targets import TARGETS

_WORK = Path("build/fuzz")


def passes(name: str, seconds: int) -> bool:
    (_WORK / name / "corpus").mkdir(parents=True, exist_ok=True)
    log = _WORK / name / "log"
    with log.open("w") as output:
        command = [sys.executable, "-m", "fuzz.child", name, log.parent, str(seconds)]
        code = subprocess.run(command, stdout=output, stderr=output, check=False).returncode
    text = log.read_text(errors="replace")
    runs = re.search(r"number_of_executed_units: (\d+)", text)
    saved = re.search(r"Test unit written to (.*)", text)
    verdict = f"FAILED{f' on {saved[1]}' if saved else ''}; see {log}" if code else "ok"
    print(f"{name:12} {int(runs[1]) if runs else 0:>10,} runs  {verdict}", flush=True)
    return code == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/fuzz", description="Fuzzes gpuexec's parsers.")
    parser.add_argument("--seconds", type=int, default=60, metavar="N", help="for each target; by default 60")
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default all: {', '.join(TARGETS)}")
    args = parser.parse_args()
    if unknown := [name for name in args.targets if name not in TARGETS]:
        parser.error(f"{unknown[0]!r} is not a target; they are {', '.join(TARGETS)}")
    if args.seconds < 1:
        parser.error("--seconds must be 1 or more")
    failed = [name for name in args.targets or TARGETS if not passes(name, args.seconds)]
    return 1 if failed else 0


sys.exit(main())
