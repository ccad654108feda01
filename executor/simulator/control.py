"""`gpuexec-sim` and `nvidia-modprobe`: the commands that change a running simulation from inside it."""

import argparse
import fcntl
import json
import os
import shlex
import signal
import sys
import time
from typing import Any

from msgspec.structs import replace

from executor import documents
from executor.simulator import accounts, kernel, occupants, packages
from executor.simulator.scenario import RECOVERY_ACTIONS, ROW_REMAPS, Scenario, check_driver_version
from isolators.base import storage
from isolators.base.units import Duration, Size, version_key
from isolators.errors import Failure
from isolators.gpu.xids import RESET_XIDS

_SCENARIO = kernel.CONTROL / "scenario.json"
_INSTALLED_VERSION = kernel.CONTROL / "installed-version"
_XID, _DOUBLE_BIT_ECC = 8, 2
_WHOLE_GPU = 0xFFFFFFFF
_LISTENER_SECONDS = 10.0
_HEALTH_AFTER = {"lose": "lost", "hang": "hung", "fail": "failing"}
_HEALED = {"health": "healthy", "recovery_action": "none", "row_remap": "none"}


def save(scenario: Scenario) -> None:
    storage.write_atomically(str(_SCENARIO), json.dumps(documents.plain(scenario)).encode())


def install_commands(scenario: Scenario) -> None:
    path = shlex.quote(os.pathsep.join(filter(None, sys.path)))
    start = f"#!/bin/sh\nPYTHONPATH={path} exec {shlex.quote(sys.executable)} -Pm {__spec__.name}"
    kernel.write("/usr/bin/gpuexec-sim", f'{start} "$@"\n', 0o755)
    if scenario.driver_installed and scenario.modprobe != "absent":
        kernel.write("/usr/bin/nvidia-modprobe", f'{start} modprobe "$@"\n', 0o755)


def _modprobe(scenario: Scenario, arguments: list[str]) -> Scenario:
    if scenario.modprobe == "hangs":
        signal.pause()
    if scenario.modprobe == "fails":
        sys.exit("modprobe: ERROR: could not insert 'nvidia_uvm': Key was rejected by service (simulated)")
    if "-i" in arguments and version_key(scenario.driver) < version_key("571"):
        sys.exit('nvidia-modprobe: unrecognized option: "-i" (simulated)')
    scenario = replace(scenario, uvm_loaded=scenario.uvm_loaded or "-u" in arguments)
    kinds = {"-u": "nvidia-uvm", "-m": "nvidia-modeset", "-s": "nvidia-nvswitch", "-f": "nvidia-caps/"}
    prefix = (kinds | {"-i": "nvidia-caps-imex"}).get(arguments[0])
    for name, (major, minor) in kernel.nodes(scenario).items():
        if name.startswith(prefix) if prefix else (major, str(minor)) == (195, arguments[-1]):
            kernel.make_node(name, major, minor)
    return scenario


def _is_locked(name: str, gpu: int) -> bool:
    """Whether a process has locked the GPU's byte in the control file `name`.

    The stand-in libraries lock that byte in `holders` when they open the GPU, and in `listeners` when they
    ask for its events."""
    with open(kernel.CONTROL / name, "r+b") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, gpu)
        except OSError:
            return True
    return False


def _await_listener(gpu: int, seconds: float) -> None:
    """Waits until a process listens for the GPU's events.

    A task's monitor starts a moment after the task, and NVML keeps no earlier event for it."""
    deadline = time.monotonic() + seconds
    while not _is_locked("listeners", gpu):
        if time.monotonic() > deadline:
            raise Failure(
                f"nobody would hear it: in {seconds:g} s no process has listened for GPU {gpu}'s events",
                "Start a task on that GPU first, or pass --unheard if that is what you mean to test.",
            )
        time.sleep(0.02)


def _emit(gpu: int, kind: int, xid: int, gpu_instance: int) -> None:
    with open(kernel.CONTROL / "events", "a") as events:
        events.write(f"{gpu} {kind} {xid} {gpu_instance}\n")


def _with_gpu(scenario: Scenario, index: int, **changes: Any) -> Scenario:
    gpus = scenario.boards
    gpus[index] = replace(gpus[index], **changes)
    return replace(scenario, gpus=tuple(gpus))


def _partitioned(scenario: Scenario, index: int, instances: int | None) -> Scenario:
    scenario = _with_gpu(scenario, index, mig_mode=instances is not None, mig_instances=instances or 0)
    kernel.publish(scenario)
    kernel.publish_instances(scenario.boards[index])
    for name, numbers in kernel.nodes(scenario).items():
        if name.startswith("nvidia-caps/") and not os.path.exists(f"/dev/{name}"):
            kernel.make_node(name, *numbers)
    return scenario


def _occupy(scenario: Scenario, args: argparse.Namespace) -> Scenario:
    gpu = scenario.boards[args.gpu]
    if not args.memory:
        raise Failure("there is nothing to occupy", "Give a size above 0, such as 8g.")
    if args.leftover:
        if gpu.memory_used + args.memory > gpu.memory:
            raise Failure(f"GPU {args.gpu} does not have {args.memory} free", "Ask for less.")
        return _with_gpu(scenario, args.gpu, memory_used=Size(gpu.memory_used + args.memory))
    name = args.name or ("Xorg" if args.graphics else "python")
    pid = occupants.start(
        scenario, args.gpu, args.memory, name=name, graphics=args.graphics, percent=args.percent, uid=args.uid
    )
    print(pid)
    return scenario


def make_parser(gpu_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuexec-sim",
        description="Changes the simulated GPU host.",
        epilog="example: gpuexec-sim xid 0 79",
    )
    verbs = parser.add_subparsers(dest="verb", required=True)

    def on_gpu(name: str, text: str) -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=text)
        verb.add_argument("gpu", type=int, choices=range(gpu_count))
        return verb

    xid = on_gpu("xid", "report an XID error")
    xid.add_argument("code", type=int)
    xid.add_argument("--gpu-instance", type=int, default=_WHOLE_GPU)
    for event in xid, on_gpu("ecc", "report a double-bit ECC error"):
        event.add_argument("--wait", type=Duration.parse, default=_LISTENER_SECONDS, help="for a listener")
        event.add_argument("--unheard", action="store_true", help="report it at once, listener or not")
    on_gpu("lose", "make the GPU fall off the bus")
    on_gpu("hang", "make opening the GPU, and each call on it, hang")
    on_gpu("fail", "make opening the GPU fail")
    needs = on_gpu("needs", "set the recovery action that the driver asks for")
    needs.add_argument("action", choices=RECOVERY_ACTIONS)
    remap = on_gpu("remap", "set whether a row of memory waits to be remapped, or could not be")
    remap.add_argument("state", choices=ROW_REMAPS, nargs="?", default="pending")
    on_gpu("heal", "undo lose, hang, fail, needs and remap")
    on_gpu("reset", "heal the GPU and free its leftover memory, unless a process has it open")
    mig = on_gpu("mig", "turn MIG mode on, with this many instances, or off")
    mig.add_argument("instances", choices=("off", *"01234567"))
    load = on_gpu("load", "set the GPU's utilisation and used memory")
    load.add_argument("percent", type=int)
    load.add_argument("memory", type=Size.parse)
    occupy = on_gpu("occupy", "start a process that takes this much of the GPU's memory, and print its PID")
    occupy.add_argument("memory", type=Size.parse)
    kind = occupy.add_mutually_exclusive_group()
    kind.add_argument("--graphics", action="store_true", help="make it a display server")
    kind.add_argument("--leftover", action="store_true", help="take the memory with no process")
    occupy.add_argument("--name", type=occupants.check_name, help="by default python, or Xorg")
    occupy.add_argument("--percent", type=int, choices=range(101), default=0, metavar="N", help="how busy")
    occupy.add_argument("--uid", type=int, default=0, help="the process's user")
    on_gpu("vacate", "undo occupy")
    upgrade = verbs.add_parser("upgrade", help="replace the driver's files; the old module stays loaded")
    upgrade.add_argument("version", type=check_driver_version)
    reload = verbs.add_parser(
        "reload", help="load the module of the installed version; nodes stay as they are"
    )
    reload.add_argument("--uvm-major", type=int)
    return parser


def _apply(scenario: Scenario, args: argparse.Namespace) -> Scenario:
    if args.verb == "xid":
        if args.code in RESET_XIDS and args.gpu_instance == _WHOLE_GPU:
            scenario = _with_gpu(scenario, args.gpu, recovery_action="reset")
            kernel.publish_state(scenario)
        _emit(args.gpu, _XID, args.code, args.gpu_instance)
    elif args.verb == "ecc":
        _emit(args.gpu, _DOUBLE_BIT_ECC, 0, _WHOLE_GPU)
    elif args.verb == "load":
        return _with_gpu(scenario, args.gpu, utilization=args.percent, memory_used=args.memory)
    elif args.verb == "occupy":
        return _occupy(scenario, args)
    elif args.verb == "vacate":
        occupants.end_all(args.gpu)
        return _with_gpu(scenario, args.gpu, memory_used=Size(0))
    elif args.verb == "remap":
        return _with_gpu(scenario, args.gpu, row_remap=args.state)
    elif args.verb == "upgrade":
        if scenario.real_nvml:
            raise Failure("a real NVML has one version", "Start the simulator without --real-nvml.")
        packages.install(scenario, args.version)
        _INSTALLED_VERSION.write_text(args.version)
    elif args.verb == "reload":
        version = _INSTALLED_VERSION.read_text() if _INSTALLED_VERSION.exists() else scenario.driver
        kernel.bind_module(scenario)
        uvm_major = args.uvm_major or scenario.uvm_major
        return replace(scenario, driver=version, uvm_major=uvm_major, proc_files={})
    elif args.verb == "mig":
        return _partitioned(scenario, args.gpu, None if args.instances == "off" else int(args.instances))
    elif args.verb == "needs":
        return _with_gpu(scenario, args.gpu, recovery_action=args.action)
    elif args.verb == "reset" and _is_locked("holders", args.gpu):
        raise Failure(f"GPU {args.gpu} is in use by another process", "End it, and try again.")
    elif args.verb == "reset":
        return _with_gpu(scenario, args.gpu, **_HEALED, memory_used=Size(0))
    elif args.verb == "heal":
        return _with_gpu(scenario, args.gpu, **_HEALED)
    else:
        return _with_gpu(scenario, args.gpu, health=_HEALTH_AFTER[args.verb])
    return scenario


def _load() -> Scenario:
    return documents.convert(json.loads(_SCENARIO.read_text()), Scenario, str(_SCENARIO))


def main(arguments: list[str]) -> None:
    os.umask(0o022)
    args = None if arguments[:1] == ["modprobe"] else make_parser(len(_load().boards)).parse_args(arguments)
    # The wait comes before the lock, which the awaited task's launch may need for nvidia-modprobe.
    if args and args.verb in ("xid", "ecc") and not args.unheard:
        _await_listener(args.gpu, args.wait)
    with storage.locked(str(kernel.CONTROL)):
        before = _load()
        after = _apply(before, args) if args else _modprobe(before, arguments[1:])
        if [gpu.memory_used for gpu in after.boards] != [gpu.memory_used for gpu in before.boards]:
            accounts.publish_ownerless(after.boards)
        save(after)
        # Rewriting /proc is not atomic, so it is left alone where only a GPU's state has changed.
        if replace(after, gpus=before.gpus) == before:
            kernel.publish_state(after)
        else:
            kernel.publish(after)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Failure as failure:
        sys.exit(f"gpuexec-sim: {failure}")
