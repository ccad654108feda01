"""`gpuexec doctor`: says what is wrong with this host. Exits 1 on a fault."""

import argparse

from executor.cli.printing.tables import add_json_flag, print_json
from executor.config import Config, load_every_role, state_folder
from executor.doctor.findings import attempt, fault
from executor.doctor.host import Doctor
from executor.doctor.image import examine_image
from isolators.base import log
from isolators.errors import Failure, one_line

_INDENT = " " * 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", metavar="REF", help="also check what this image needs")
    add_json_flag(parser)


def main(args: argparse.Namespace) -> int:
    if not args.verbose:
        # Each warning would only repeat one of the findings.
        log.show_from(log.ERROR)
    findings, config, state_dir = [], Config(), state_folder()
    try:
        config = load_every_role(args.config)[None]
    except Failure as failure:
        findings.append(fault("config", failure))
    doctor = Doctor(config, state_dir)
    findings += doctor.examine()
    if args.image:
        findings += attempt(
            "image", lambda: examine_image(args.image, config, state_dir, doctor.driver, doctor.inventory)
        )
    healthy = all(finding.status != "fault" for finding in findings)
    if args.json:
        print_json({"ok": healthy, "findings": findings})
    else:
        for finding in findings:
            remedy = f"\n{_INDENT}{one_line(finding.remedy)}" if finding.remedy else ""
            print(f"{finding.status:<9}{finding.check:<11}{one_line(finding.detail)}{remedy}")
    return 0 if healthy else 1
