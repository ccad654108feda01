"""`gpuexec driver`: shows, builds, verifies and removes driver volumes."""

import argparse
import sys

from executor import cleanup
from executor.cli.main import add_verb
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import load_config, state_folder
from executor.integrations import driver_volumes
from isolators.base import log
from isolators.base.units import Size
from isolators.gpu import capabilities
from isolators.gpu.driver import locate
from isolators.gpu.settings import GpuSettings


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    show = add_verb(verbs, "show", "say which volume a task would get, building it if need be, and list ours")
    show.add_argument(
        "--capabilities", default="", metavar="LIST", help="as in a job's NVIDIA_DRIVER_CAPABILITIES"
    )
    add_json_flag(show)
    build = add_verb(verbs, "build", "copy the loaded driver into a volume, and print its path")
    build.add_argument("--force", action="store_true", help="even if a sound one exists")
    add_json_flag(add_verb(verbs, "verify", "check every file of our volumes against its checksum"))
    add_verb(verbs, "gc", "remove the volumes that nothing uses, except the newest of the loaded driver")


def _show(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    named = capabilities.requested({capabilities.VARIABLE: args.capabilities})
    provided = capabilities.provided(named, narrowed=bool(args.capabilities))
    driver = locate.locate(settings, state_dir, provided, named)
    volumes = driver_volumes.listing(state_dir)
    if args.json:
        chosen = {key: getattr(driver, key) for key in ("version", "path", "origin", "missing")}
        print_json({**chosen, "files": [file.path for file in driver.files], "volumes": volumes})
        return 0
    print(f"Driver {driver.version}: {driver.path} ({driver.origin}, {len(driver.files)} files)")
    if volumes:
        rows = [(v.version, Size(v.size), "yes" if v.in_use else "no", v.path) for v in volumes]
        print_table(("VERSION", "SIZE", "IN USE", "PATH"), rows)
    return 0


def _build(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    print(driver_volumes.build(settings, state_dir, force=args.force))
    return 0


def _verify(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    verdicts = driver_volumes.verify(state_dir)
    if args.json:
        print_json(verdicts)
    elif verdicts:
        print_table(("PATH", "STATE"), [(v.path, "; ".join(v.problems) or "sound") for v in verdicts])
    else:
        print("gpuexec: there is no volume to verify", file=sys.stderr)
    if any(verdict.problems for verdict in verdicts):
        log.error("No new task gets a damaged volume. `gpuexec driver build`, then `gc`, replaces it.")
        return 1
    return 0


def _gc(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    driver_volumes.collect_garbage(settings, state_dir, print)
    return 0


def main(args: argparse.Namespace) -> int:
    settings, state_dir = load_config(args.config).gpu, state_folder()
    cleanup.recover(state_dir)
    verb = {"show": _show, "build": _build, "verify": _verify, "gc": _gc}[args.verb]
    return verb(args, settings, state_dir)
