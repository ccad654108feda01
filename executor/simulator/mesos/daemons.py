"""The command lines of a small master and GPU agent, and how to tell that they are ready."""

import os
import re
import signal
import socket
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from isolators.errors import Failure

MASTER = "127.0.0.1:5050"
AGENT = "127.0.0.1:5051"
QUICK_ALLOCATION = "50ms"
DEFAULT_ALLOCATION = "1secs"
"""Mesos's default `--allocation_interval`. A shorter interval hides faults of order and waiting."""

_ON_PATH = "/usr/local/bin"
_START_SECONDS = 60.0


def _command(role: str, folder: Path, name: str, flags: Mapping[str, object]) -> list[str]:
    flags = {"work_dir": folder / name, "hostname": "localhost", **flags}
    return [f"mesos-{role}", *(f"--{key}={value}" for key, value in flags.items())]


def master_command(folder: Path, name: str, flags: Mapping[str, object]) -> list[str]:
    return _command("master", folder, name, {"allocation_interval": QUICK_ALLOCATION, **flags})


def agent_command(folder: Path, name: str, flags: Mapping[str, object], has_memory_cgroup: bool) -> list[str]:
    limits = ",cgroups/cpu,cgroups/mem" if has_memory_cgroup else ""
    usual = {
        "master": MASTER,
        "systemd_enable_support": "false",
        "registration_backoff_factor": "10ms",
        "resources": "cpus:8;mem:8192;disk:10000",
        "isolation": f"filesystem/linux,docker/runtime,cgroups/devices,gpu/nvidia{limits}",
        "image_providers": "docker",
        "docker_registry": folder / "images",
        "docker_store_dir": folder / f"{name}-store",
    }
    return _command("agent", folder, name, {**usual, **flags})


def link_command() -> list[str]:
    """Returns the command that links gpuexec's programs into a simulated host's own /usr/local/bin.

    An agent starts executors with the system's PATH, which a virtual environment is not on."""
    scripts = Path(sysconfig.get_path("scripts"))
    programs = [] if scripts == Path(_ON_PATH) else sorted(map(str, scripts.glob("gpuexec*")))
    return ["/bin/ln", "-sf", *programs, _ON_PATH] if programs else ["/bin/true"]


def has_registered(agent_log: Path) -> bool:
    """Whether an agent's log says that it has registered.

    The master's list of agents is no guide, as it still names an agent that has been killed."""
    return bool(re.search(r"[Rr]egistered with master", agent_log.read_text(errors="replace")))


def wait_until(is_ready: Callable[[], object], daemons: Mapping[Path, "subprocess.Popen[Any]"]) -> None:
    """Waits until `is_ready`, and fails with the end of a daemon's log if that daemon exits.

    `daemons` maps each log to its process. If time runs out, the last daemon is taken to be at fault."""
    deadline = time.monotonic() + _START_SECONDS
    while not is_ready():
        ended = [log for log, daemon in daemons.items() if daemon.poll() is not None]
        if ended or time.monotonic() > deadline:
            log = (ended or list(daemons))[-1]
            said = "\n".join(log.read_text(errors="replace").splitlines()[-8:])
            what = "exited" if ended else f"was not ready in {_START_SECONDS:g} s"
            raise Failure(f"Mesos's {log.stem} {what}. Its log ends:\n{said}", "")
        time.sleep(0.02)


def _check_free(address: str) -> None:
    """Refuses an address that is in use, where our agent would join someone else's cluster."""
    host, _, port = address.partition(":")
    try:
        socket.create_server((host, int(port))).close()
    except OSError as error:
        raise Failure(
            f"Mesos cannot listen at {address}: {os.strerror(error.errno or 0)}",
            "Stop what is there, or use a network namespace of its own.",
        ) from error


def _spawn(command: list[str], log: Path) -> "subprocess.Popen[bytes]":
    with log.open("w") as output:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            # A killed agent leaves a temporary folder for each image that it has mounted.
            env=os.environ | {"TMPDIR": str(log.parent), "LIBPROCESS_IP": "127.0.0.1"},
            # Ctrl-C is for the command, which may need the cluster in order to stop its job.
            process_group=0,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )


def start_pair(folder: Path) -> list["subprocess.Popen[bytes]"]:
    """Starts a master and an agent, and returns both once the agent has registered. The caller ends them."""
    _check_free(MASTER)
    _check_free(AGENT)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    commands = {
        folder / "master.log": master_command(folder, "master", {}),
        folder / "agent.log": agent_command(folder, "agent", {}, os.path.isdir("/sys/fs/cgroup/memory")),
    }
    with ExitStack() as on_failure:
        daemons = {}
        for log, command in commands.items():
            daemons[log] = on_failure.enter_context(_spawn(command, log))
            on_failure.callback(daemons[log].kill)
        wait_until(lambda: has_registered(folder / "agent.log"), daemons)
        on_failure.pop_all()
    return list(daemons.values())
