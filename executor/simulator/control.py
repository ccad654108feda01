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
from executor.simulator import kernel, packages
from executor.simulator.scenario import Scenario, check_driver_version
from isolators.base import storage
from isolators.base.units import Size
from isolators.errors import Failure

_SCENARIO = kernel.CONTROL / "scenario.json"
_INSTALLED_VERSION = kernel.CONTROL / "installed-version"
_XID, _DOUBLE_BIT_ECC = 8, 2
_WHOLE_GPU = 0xFFFFFFFF
_LISTENER_SECONDS = 3.0


def save(scenario: Scenario) -> None:
    _SCENARIO.write_text(json.dumps(documents.plain(scenario)))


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
    scenario = replace(scenario, uvm_loaded=scenario.uvm_loaded or "-u" in arguments)
    kinds = {"-u": "nvidia-uvm", "-m": "nvidia-modeset", "-s": "nvidia-nvswitch", "-f": "nvidia-caps/"}
    prefix = (kinds | {"-i": "nvidia-caps-imex"}).get(arguments[0])
    for name, (major, minor) in kernel.nodes(scenario).items():
        if name.startswith(prefix) if prefix else (major, str(minor)) == (195, arguments[-1]):
            kernel.make_node(name, major, minor)
    return scenario


def _emit(gpu: int, kind: int, xid: int, gpu_instance: int) -> None:
    # A task's monitor starts a moment after the task, and NVML keeps no earlier event for it.
    with open(kernel.CONTROL / "listeners", "r+b") as listeners:
        deadline = time.monotonic() + _LISTENER_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.lockf(listeners, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, gpu)
            except OSError:
                break
            fcntl.lockf(listeners, fcntl.LOCK_UN, 1, gpu)
            time.sleep(0.02)
    with open(kernel.CONTROL / "events", "a") as events:
        events.write(f"{gpu} {kind} {xid} {gpu_instance}\n")


def _with_gpu(scenario: Scenario, index: int, **changes: Any) -> Scenario:
    gpus = scenario.boards
    gpus[index] = replace(gpus[index], **changes)
    return replace(scenario, gpus=tuple(gpus))


def _parser(gpu_count: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpuexec-sim", description="Changes the simulated GPU host.")
    verbs = parser.add_subparsers(dest="verb", required=True)

    def on_gpu(name: str, text: str) -> argparse.ArgumentParser:
        verb = verbs.add_parser(name, help=text)
        verb.add_argument("gpu", type=int, choices=range(gpu_count))
        return verb

    xid = on_gpu("xid", "report an XID error")
    xid.add_argument("code", type=int)
    xid.add_argument("--gpu-instance", type=int, default=_WHOLE_GPU)
    on_gpu("ecc", "report a double-bit ECC error")
    on_gpu("lose", "make the GPU fall off the bus")
    on_gpu("hang", "make NVML calls on the GPU hang")
    on_gpu("heal", "undo lose and hang")
    load = on_gpu("load", "set the GPU's utilisation and used memory")
    load.add_argument("percent", type=int)
    load.add_argument("memory", type=Size.parse)
    upgrade = verbs.add_parser("upgrade", help="replace the driver's files; the old module stays loaded")
    upgrade.add_argument("version", type=check_driver_version)
    reload = verbs.add_parser(
        "reload", help="load the module of the installed version; nodes stay as they are"
    )
    reload.add_argument("--uvm-major", type=int)
    return parser


def _apply(scenario: Scenario, args: argparse.Namespace) -> Scenario:
    if args.verb == "xid":
        _emit(args.gpu, _XID, args.code, args.gpu_instance)
    elif args.verb == "ecc":
        _emit(args.gpu, _DOUBLE_BIT_ECC, 0, _WHOLE_GPU)
    elif args.verb == "load":
        return _with_gpu(scenario, args.gpu, utilization=args.percent, memory_used=args.memory)
    elif args.verb == "upgrade":
        packages.install(scenario, args.version)
        _INSTALLED_VERSION.write_text(args.version)
    elif args.verb == "reload":
        version = _INSTALLED_VERSION.read_text() if _INSTALLED_VERSION.exists() else scenario.driver
        return replace(scenario, driver=version, uvm_major=args.uvm_major or scenario.uvm_major)
    else:
        return _with_gpu(
            scenario, args.gpu, health={"lose": "lost", "hang": "hung"}.get(args.verb, "healthy")
        )
    return scenario


def main(arguments: list[str]) -> None:
    os.umask(0o022)
    with storage.locked(str(kernel.CONTROL)):
        before = documents.convert(json.loads(_SCENARIO.read_text()), Scenario, str(_SCENARIO))
        if arguments[:1] == ["modprobe"]:
            after = _modprobe(before, arguments[1:])
        else:
            after = _apply(before, _parser(len(before.boards)).parse_args(arguments))
        save(after)
        # Rewriting /proc is not atomic, so it is left alone where only a GPU's state has changed.
        (kernel.publish_state if replace(after, gpus=before.gpus) == before else kernel.publish)(after)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except Failure as failure:
        sys.exit(f"gpuexec-sim: {failure}")
