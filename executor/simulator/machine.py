"""Boots a simulated host in namespaces of its own, runs a command in it, and leaves the machine as it was."""

import fcntl
import os
import signal
import socket
import stat
import struct
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from executor.config import CONFIG_FOLDER, STATE_FOLDER
from executor.simulator import accounts, control, kernel, lifetime, packages
from executor.simulator.cgroup_tree import CgroupTree
from executor.simulator.mesos import daemons, lab
from executor.simulator.real_nvml import RealNvml
from executor.simulator.scenario import Scenario
from isolators.base import linux, log, programs, storage
from isolators.base.shadow import shadow
from isolators.errors import EXIT_NOT_EXECUTABLE, EXIT_NOT_FOUND, Invalid, require_root, step
from isolators.leasing.record import SHARED_FOLDER

_MESOS_FOLDER = "/var/lib/mesos"
_KEPT_NODES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "kmsg", "fuse", "net/tun")
_KEPT_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/hostname")
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def _tmpfs(path: str, mode: str = "755") -> None:
    linux.mount("tmpfs", path, "tmpfs", options=f"mode={mode}")


def _replace_dev() -> None:
    nodes = {name: os.stat(f"/dev/{name}") for name in _KEPT_NODES if os.path.exists(f"/dev/{name}")}
    old = os.open("/dev", os.O_PATH)
    _tmpfs("/dev")
    for name, found in nodes.items():
        if stat.S_ISCHR(found.st_mode):
            kernel.make_node(name, os.major(found.st_rdev), os.minor(found.st_rdev))
    for name in ("pts", "shm"):
        os.mkdir(f"/dev/{name}")
        with suppress(FileNotFoundError):
            linux.bind(f"/proc/self/fd/{old}/{name}", f"/dev/{name}")
    os.close(old)
    for name, below in (("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")):
        os.symlink(f"/proc/self/fd{below}", f"/dev/{name}")


def _cover_system_folders() -> None:
    # These files are often mounts, or links into /run, which the mounts below would hide.
    kept = {path: Path(path).read_bytes() for path in _KEPT_FILES if os.path.isfile(path)}
    _tmpfs("/run")
    os.mkdir("/run/udev")
    for name in ("usr", "etc"):
        for part in ("upper", "work"):
            (kernel.CONTROL / name / part).mkdir(parents=True)
        options = (
            f"lowerdir=/{name},upperdir={kernel.CONTROL}/{name}/upper,workdir={kernel.CONTROL}/{name}/work"
        )
        linux.mount("simulator", f"/{name}", "overlay", options=options)
    for path, content in kept.items():
        kernel.write(path, content)


def _cover_kernel_files() -> None:
    linux.mount("proc", "/proc", "proc")
    # A user namespace may mount a /proc only while some /proc has nothing mounted over its files.
    whole = kernel.CONTROL / "proc"
    whole.mkdir()
    linux.mount("proc", str(whole), "proc")
    for path in ("/proc/driver", "/sys/bus/pci/devices", "/sys/module/nvidia"):
        if os.path.isdir(path):
            _tmpfs(path)
    kernel.write(kernel.REAL_PROC_DEVICES, Path("/proc/devices").read_bytes())
    kernel.write(kernel.PROC_DEVICES, "")
    linux.bind(str(kernel.PROC_DEVICES), "/proc/devices")


def _give_own_state(scenario: Scenario, own_folders: Mapping[str, str]) -> None:
    """Gives the simulation its own folders in /var/lib.

    `own_folders` maps each of those to an empty folder of the machine's, which will hold its files."""
    shadow("/var/lib", leave_out=("nvidia-docker", *map(os.path.basename, (SHARED_FOLDER, *own_folders))))
    mounts = storage.read_text("/proc/self/mountinfo").splitlines()
    for path, source in own_folders.items():
        os.mkdir(path)
        found = os.stat(source)
        device = f" {os.major(found.st_dev)}:{os.minor(found.st_dev)} "
        # A task's overlay cannot have its upper folder on another overlay, so a tmpfs is used there.
        if any(device in line and " - overlay " in line for line in mounts):
            _tmpfs(path, f"{stat.S_IMODE(found.st_mode):o}")
        else:
            linux.bind(source, path)
    if scenario.layout == "gke":
        shadow("/home", leave_out=["kubernetes"])


def _boot(
    scenario: Scenario, tree: CgroupTree, own_folders: Mapping[str, str], private_network: bool
) -> None:
    workdir, umask = os.getcwd(), os.umask(0o022)
    real = RealNvml.find(scenario.real_nvml) if scenario.real_nvml else None
    linux.enter_private_mounts()
    tree.enter()
    if private_network:
        linux.unshare(linux.CLONE_NEWNET)
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _cover_system_folders()
    _replace_dev()
    _cover_kernel_files()
    _give_own_state(scenario, own_folders)
    storage.remove_tree(CONFIG_FOLDER)
    packages.hide_real_driver()
    kernel.boot(scenario)
    accounts.open_in_init(scenario.boards)
    packages.install(scenario, scenario.driver, real)
    control.save(scenario)
    control.install_commands(scenario)
    with suppress(OSError):
        os.chdir(workdir)
    os.umask(umask)


def _start_fabric_manager() -> None:
    kernel.write("/run/nvidia-fabricmanager/socket", "")
    program = kernel.CONTROL / "nv-fabricmanager"
    os.symlink(programs.find_program("sleep") or "/bin/sleep", program)
    os.posix_spawn(program, ["sleep", "infinity"], {})


def _start_mesos() -> None:
    """Starts a Mesos master and agent, which end with the simulation."""
    programs.run(daemons.link_command(), 60).check("put gpuexec on the agent's PATH", "Check /usr/local/bin.")
    daemons.start_pair(Path(_MESOS_FOLDER))
    os.environ["GPUEXEC_MASTER"] = daemons.MASTER


def _set_variables() -> None:
    # The command must find `gpuexec` even if the simulator was started by its path, as under sudo.
    path = f"{os.environ.get('PATH', os.defpath)}:{sysconfig.get_path('scripts')}"
    # A simulated driver's volume must never land among a real host's.
    if os.environ.pop("GPUEXEC_STATE_DIR", None):
        log.warning("GPUEXEC_STATE_DIR is not passed on: a simulated host has a state folder of its own")
    os.environ.update(PATH=path, GPUEXEC_SIMULATED="1")


def _start(command: Sequence[str]) -> int:
    try:
        return os.posix_spawnp(
            command[0], list(command), os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE]
        )
    except OSError as error:
        code = EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_NOT_EXECUTABLE
        raise Invalid(f"cannot run {command[0]!r}: {error.strerror}", "Check the command.", code) from error


def simulate(
    scenario: Scenario, command: Sequence[str], *, private_network: bool, force_v1: bool, mesos: bool
) -> int:
    """Boots the scenario's host, runs the command in it, and returns the command's exit code."""
    require_root("make the simulator's namespaces and device nodes")
    if mesos:
        os.environ["PATH"] = f"{os.environ.get('PATH', os.defpath)}:{lab.find_or_install()}"
    lifetime.hold_signals()
    with ExitStack() as stack, step("make the simulated host"):
        private = tempfile.mkdtemp(prefix="gpuexec-simulator-", dir="/var/tmp")
        stack.callback(storage.remove_tree, private)
        own_folders = {STATE_FOLDER: tempfile.mkdtemp(dir=private)}
        if mesos:
            own_folders[_MESOS_FOLDER] = tempfile.mkdtemp(dir=private)
            # An executor that is not root must reach its sandbox.
            os.chmod(own_folders[_MESOS_FOLDER], 0o755)
        tree = CgroupTree(stack, force_v1 or mesos)

        def start() -> int:
            _boot(scenario, tree, own_folders, private_network)
            if scenario.nvswitches and scenario.fabric_manager:
                _start_fabric_manager()
            _set_variables()
            if mesos:
                _start_mesos()
            return _start(command)

        return lifetime.run_under_init(start, tree)
