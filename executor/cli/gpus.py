"""`gpuexec gpus`: lists this host's GPUs with their holders, health and topology, and looks after them."""

import argparse
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from executor import cleanup
from executor.cli.flags.master_flags import add_master_flags, destination_from
from executor.cli.main import add_verb
from executor.cli.printing import agent_flags
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import load_config, state_folder
from executor.integrations import docker_hook
from executor.integrations.docker_config import daemon_config, runtime_config
from executor.integrations.installation import Installation
from executor.observer import gpu_listing
from executor.scheduler.policy.attributes import agent_attributes
from isolators.base import log
from isolators.base.caller import caller
from isolators.base.cgroups import host_cgroups
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, brief, one_line, printable, require_root, step
from isolators.gpu import allocator, grant
from isolators.gpu.driver.locate import locate
from isolators.gpu.health import clearing
from isolators.gpu.model import Gpu
from isolators.leasing import shared_leases
from isolators.leasing.leases import Leases
from isolators.leasing.quarantine import Drains
from isolators.leasing.record import SHARED_FOLDER

_REPORT = "gpuexec-report.json"


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    add_master_flags(parser, "a cluster's GPUs")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument(
        "--docker-config", action="store_true", help="print what to merge into Docker's daemon.json"
    )
    formats.add_argument(
        "--install-docker-hook",
        action="store_true",
        help="have Docker accept --gpus, and serve it with leases",
    )
    formats.add_argument(
        "--mesos-attributes", action="store_true", help="print the value for a Mesos agent's --attributes"
    )
    formats.add_argument(
        "--mesos-shares",
        metavar="GPU,...",
        help="print a Mesos agent's flags for offering these GPUs in shares",
    )
    verbs = parser.add_subparsers(dest="verb")
    check = add_verb(verbs, "check", "run nvidia-smi and a CUDA kernel in a task, and write a report")
    check.add_argument("--report", metavar="FILE", default=_REPORT, help=f"by default {_REPORT}")
    clear = add_verb(verbs, "clear", "return quarantined and drained GPUs to use")
    clear.add_argument("gpus", nargs="*", metavar="GPU", help="an index or a UUID; by default all")
    drain = add_verb(verbs, "drain", "take GPUs out of use once their tasks end, until they are cleared")
    drain.add_argument("gpus", nargs="+", metavar="GPU", help="an index or a UUID")
    drain.add_argument("--reason", metavar="TEXT", help="what `gpus` and refused tasks will say")
    share = add_verb(verbs, "share", "have all of this host's users, and root, respect each other's leases")
    share.add_argument("--off", action="store_true", help="give each user leases of their own again")


def _print(entries: list[dict[str, Any]]) -> None:
    def use(entry: dict[str, Any]) -> str:
        if shares := entry["shares"]:
            left, other = Size(entry["left_to_share"]), entry["occupied_by"]
            promised = f", which is promised to {entry['promised_to']}" if entry["promised_to"] else ""
            holders = ", ".join(f"{share['holder']} {Size(share['memory'])}" for share in shares)
            return f"shared, with {left} left{promised}: {holders}" + (f"; also {other}" if other else "")
        words = {
            "occupied": f"occupied by {entry['occupied_by']}",
            "promised": f"promised to {entry['promised_to']}",
            "not_leasable": "not leasable",
            "mig": "MIG",
            "free": "free",
        }
        return str(entry["holder"] or words.get(entry["state"], "-"))

    def health(entry: dict[str, Any]) -> str:
        return (
            "; ".join(filter(None, (entry["fault"], entry["drained"] and f"drained: {entry['drained']}")))
            or "ok"
        )

    print_table(
        ("GPU", "UUID", "MODEL", "MEMORY", "NUMA", "HOLDER", "HEALTH"),
        [
            (e["id"], e["uuid"], e["model"], Size(e["memory"]), e["numa_node"], use(e), health(e))
            for e in entries
        ],
    )
    if linked := [entry for entry in entries if entry["links"]]:
        print()
        rows = [(a["id"], *(a["links"].get(b["uuid"]) for b in linked)) for a in linked]
        print_table(("LINKS", *(entry["id"] for entry in linked)), rows)


def _clear(names: list[str], state_dir: str, gpus: Sequence[Gpu]) -> None:
    cleared = clearing.clear(names, state_dir, gpus)
    for uuid in cleared:
        print(f"gpuexec: cleared {uuid}", file=sys.stderr)
    if not cleared:
        print("gpuexec: nothing to clear", file=sys.stderr)


def _drain(names: list[str], reason: str | None, state_dir: str, gpus: Sequence[Gpu]) -> None:
    require_root("drain a GPU")
    holders, chosen = Leases(state_dir).holders(), [clearing.named(name, gpus) for name in names]
    why = f"{brief(one_line(reason), 200)} (by {caller()})" if reason else f"by {caller()}"
    for gpu in chosen:
        with step("record the drain"):
            Drains(state_dir).add(gpu.uuid, why)
        until = f"; {holders[gpu.uuid]} keeps it until it ends" if gpu.uuid in holders else ""
        print(f"gpuexec: {gpu} is drained{until}", file=sys.stderr)


def _check(args: argparse.Namespace) -> int:
    from executor.doctor.gpu_check import Check, check_gpus

    def show(check: Check) -> None:
        print(f"{'PASS' if check.passed else 'FAIL'}  {check.name}", flush=True)
        if check.output:
            print(textwrap.indent(printable(check.output), " " * 6), flush=True)

    path = os.path.abspath(args.report)
    if not os.access(os.path.dirname(path), os.W_OK) or (os.path.exists(path) and not os.path.isfile(path)):
        raise Invalid(f"cannot write {path}", "Name a file in a writable folder with --report.", EXIT_USAGE)
    if not args.verbose:
        # Each warning would only repeat one of the doctor's findings.
        log.show_from(log.ERROR)
    has_passed = check_gpus(args.config, state_folder(), path, show)
    print(printable(f"The report is in {path}. Please send it to us, whatever it says."))
    return 0 if has_passed else 1


def _list_cluster(args: argparse.Namespace) -> None:
    from executor.cli.printing import cluster
    from executor.scheduler.pools.mesos.cluster_view import read_cluster

    if args.verb or args.docker_config or args.mesos_attributes or args.mesos_shares:
        raise Invalid("--master only lists a cluster's GPUs", "Run the rest on an agent.", EXIT_USAGE)
    agents = read_cluster(destination_from(args, load_config(args.config).submit))
    cluster.print_gpus(agents, as_json=args.json)


def _install_docker_hook(installation: Installation) -> None:
    require_root("install a hook for Docker")
    wrapper = runtime_config(installation) if host_cgroups.is_v2() else None
    docker_hook.install(installation)
    print(f"Installed {docker_hook.PATH}.")
    if wrapper:
        print(
            "On cgroup v2 it needs the wrapper as Docker's runtime. Merge this into /etc/docker/daemon.json:"
        )
        print_json(wrapper)
    print("Restart Docker, and `docker run --gpus` will work.")


def _share(state_dir: str, is_off: bool) -> None:
    require_root("decide whether users share leases")
    with step(f"change {SHARED_FOLDER}"):
        if is_off:
            shared_leases.stop_sharing()
        else:
            Leases(state_dir).share()
    print("Each user has leases of their own." if is_off else "All users and root share leases.")


def main(args: argparse.Namespace) -> int:
    if args.master is not None:
        _list_cluster(args)
        return 0
    if args.verb == "check":
        return _check(args)
    settings, state_dir = load_config(args.config).gpu, state_folder()
    if args.verb == "share":
        _share(state_dir, args.off)
        return 0
    if args.install_docker_hook:
        _install_docker_hook(Installation.current(args.config))
        return 0
    if args.docker_config:
        require_root("describe the state folder that Docker will use")
    if args.verb == "clear" and not clearing.needs_gpu_list(args.gpus, state_dir):
        _clear(args.gpus, state_dir, [])
        return 0
    cleanup.recover(state_dir)
    if os.geteuid() != 0 and not Leases(state_dir).is_shared:
        print("gpuexec: only root sees the holders and quarantines of root's tasks", file=sys.stderr)
    driver = locate(settings, state_dir)
    found = grant.take_inventory(settings, state_dir, driver, afresh=lambda _: not args.verb)
    if args.verb == "clear":
        _clear(args.gpus, state_dir, found.gpus)
        return 0
    if args.verb == "drain":
        _drain(args.gpus, args.reason, state_dir, found.gpus)
        return 0
    if args.mesos_shares:
        shared = [clearing.named(name.strip(), found.gpus) for name in args.mesos_shares.split(",")]
        print(*agent_flags.for_shares(found.gpus, shared), sep="\n")
        return 0
    if args.mesos_attributes:
        print(agent_attributes(found.gpus, driver.version, found.cuda_version))
        return 0
    leasable = allocator.leasable_gpus(found.gpus, settings.leasable)
    if args.docker_config:
        print_json(daemon_config(leasable, Installation.current(args.config)))
        return 0
    grant.look_for_occupants(found.gpus, state_dir, driver.nvml, only_shared=True)
    entries = gpu_listing.entries(found.gpus, leasable, state_dir)
    if args.json:
        print_json({"driver": driver.version, "cuda": found.cuda_version, "gpus": entries})
    else:
        print(f"Driver {driver.version}, CUDA {found.cuda_version}")
        _print(entries)
    return 0
