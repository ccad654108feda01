"""`gpuexec cdi`: describes this host's GPUs as a Container Device Interface spec."""

import argparse
import sys

from executor.backends import systemd_devices
from executor.integrations import bypasses, cdi, cdi_files
from executor.integrations.installation import Installation
from isolators.base import log, storage
from isolators.errors import EXIT_USAGE, Invalid, require_root


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", help="such as /etc/cdi/gpuexec.json; by default standard output")
    add(
        "--capabilities",
        default="",
        metavar="LIST",
        help="only these parts of the driver; by default all but compat32",
    )


def main(args: argparse.Namespace) -> int:
    if args.output is not None and not args.output.endswith((".json", ".yaml")):
        raise Invalid(f"no engine would read {args.output!r}", "End its name in .json or .yaml.", EXIT_USAGE)
    require_root("write a spec for root's engine")
    installation = Installation.current(args.config)
    # The lock keeps `driver gc` from removing the driver volume before a spec names it.
    with storage.locked(installation.state_dir, shared=True):
        spec = cdi.generate(installation, args.capabilities)
        if args.output:
            cdi_files.write(spec, args.output, installation.state_dir)
        else:
            sys.stdout.buffer.write(cdi_files.render(spec))
    # A spec's hook runs too late for this, once the runtime has made the container's unit.
    systemd_devices.link(cdi.devices_of(spec))
    for bypass in bypasses.find(has_own_spec=True):
        log.warning("%s. %s", bypass.problem, bypass.remedy)
    return 0
