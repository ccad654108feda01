"""`gpuexec gpus check`: tries this host's GPUs, and writes a report. Exits 1 if a check fails."""

import argparse
import os
import textwrap
import time

import msgspec

from executor import __version__
from executor.config import load_config, state_folder
from executor.doctor.gpu_check import Check, run_tasks
from executor.doctor.host import Doctor
from isolators.base import log, storage
from isolators.errors import EXIT_USAGE, Invalid, printable, step
from isolators.gpu import report


def _show(check: Check) -> Check:
    print(f"{'PASS' if check.passed else 'FAIL'}  {check.name}", flush=True)
    if check.output:
        print(textwrap.indent(printable(check.output), " " * 6), flush=True)
    return check


def _ask_doctor(doctor: Doctor) -> Check:
    began, findings = time.monotonic(), doctor.examine()
    lines = (f"{f.status:<9}{f.check:<11}{f.detail}{'. ' * bool(f.remedy)}{f.remedy}" for f in findings)
    passed = all(finding.status != "fault" for finding in findings)
    return Check("doctor finds no fault", passed, round(time.monotonic() - began, 2), "\n".join(lines))


def main(args: argparse.Namespace) -> int:
    path = os.path.abspath(args.report)
    if not os.access(os.path.dirname(path), os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
        raise Invalid(f"cannot write {path}", "Name a file in a writable folder with --report.", EXIT_USAGE)
    if not args.verbose:
        # The findings say the same.
        log.show_from(log.ERROR)
    config, state_dir = load_config(args.config), state_folder()
    doctor = Doctor(config, state_dir)
    checks = [_show(_ask_doctor(doctor))]
    with step("run the checks"):
        checks += map(_show, run_tasks([f"--config={layer}" for layer in args.config or ()]))
    with step(f"write {path}"):
        host = report.describe_host(config.gpu, state_dir, doctor.driver, doctor.inventory)
        document = {"format": storage.FORMAT, "gpuexec": __version__, "checks": checks, report.KEY: host}
        storage.write_atomically(path, msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    print(printable(f"The report is in {path}. Please send it to us, whatever it says."))
    return 0 if all(check.passed for check in checks) else 1
