"""`gpuexec driver`: the driver volumes."""

import argparse
import os
import sys
from typing import Any

from executor import cleanup
from executor.cli.main import add_verb
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import load_config, state_folder
from executor.integrations.volume_users import used_elsewhere
from executor.state import records
from isolators.base import log, storage
from isolators.base.units import Size
from isolators.errors import Failure
from isolators.gpu import capabilities
from isolators.gpu.driver import host_driver, locate
from isolators.gpu.driver.volume import VolumeStore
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


def _listing(store: VolumeStore, state_dir: str) -> list[dict[str, Any]]:
    in_use = records.in_use(state_dir) | used_elsewhere(store, state_dir)
    return [
        {
            "version": volume.manifest.version,
            "path": volume.whole,
            "size": sum(stored.size for stored in volume.manifest.files),
            "in_use": volume.folder in in_use,
        }
        for volume in store.volumes()
    ]


def _show(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    named = capabilities.requested({capabilities.VARIABLE: args.capabilities})
    provided = capabilities.provided(named, narrowed=bool(args.capabilities))
    driver = locate.locate(settings, state_dir, provided, named)
    volumes = _listing(VolumeStore(state_dir), state_dir)
    if args.json:
        chosen = {key: getattr(driver, key) for key in ("version", "path", "origin", "missing")}
        print_json({**chosen, "files": [file.path for file in driver.files], "volumes": volumes})
        return 0
    print(f"Driver {driver.version}: {driver.path} ({driver.origin}, {len(driver.files)} files)")
    if volumes:
        rows = [(v["version"], Size(v["size"]), "yes" if v["in_use"] else "no", v["path"]) for v in volumes]
        print_table(("VERSION", "SIZE", "IN USE", "PATH"), rows)
    return 0


def _build(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    version = locate.loaded_version(settings)
    if not (files := host_driver.host_files(settings, version, state_dir)):
        raise locate.no_files(settings, version)
    storage.make_folder(state_dir)
    print(VolumeStore(state_dir).build(version, files, force=args.force).whole)
    return 0


def _verify(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    with storage.locked(state_dir, shared=True):
        results = [{"path": v.whole, "problems": v.verify()} for v in VolumeStore(state_dir).volumes()]
    if args.json:
        print_json(results)
    elif results:
        print_table(("PATH", "STATE"), [(r["path"], "; ".join(r["problems"]) or "sound") for r in results])
    else:
        print("gpuexec: there is no volume to verify", file=sys.stderr)
    if damaged := any(result["problems"] for result in results):
        log.error("No new task gets a damaged volume. `gpuexec driver build`, then `gc`, replaces it.")
    return int(damaged)


def _gc(args: argparse.Namespace, settings: GpuSettings, state_dir: str) -> int:
    store = VolumeStore(state_dir)
    try:
        version = locate.loaded_version(settings)
    except Failure as failure:
        # After an upgrade, a volume can be the only copy of the driver that is still loaded.
        log.warning("the newest volume of each version is kept: %s", failure.problem)
        version = None
    with records.collecting(state_dir) as in_use:
        sound = [volume for volume in store.volumes(version) if not volume.damage()]
        newest = {volume.manifest.version: volume.folder for volume in reversed(sound)}
        keep = {
            os.path.basename(path) for path in (*in_use, *used_elsewhere(store, state_dir), *newest.values())
        }
        for path in store.remove_all_but(keep):
            print(path)
    return 0


def main(args: argparse.Namespace) -> int:
    settings, state_dir = load_config(args.config).gpu, state_folder()
    cleanup.recover(state_dir)
    return {"show": _show, "build": _build, "verify": _verify, "gc": _gc}[args.verb](
        args, settings, state_dir
    )
