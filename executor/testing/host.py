"""A simulated GPU host that a test boots, runs commands in, and breaks."""

import ctypes
import json
import os
import select
import subprocess
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from executor import documents
from executor.backends.oci.installed import find_init, find_runtime
from executor.config import CONFIG_FOLDER, RuntimeSettings
from executor.simulator import replay
from executor.simulator.scenario import Scenario
from executor.testing.images import write_small_image
from isolators.base.cgroups import host_cgroups
from isolators.errors import EXIT_USAGE, Failure

Word = str | int | os.PathLike[str]

_BOOT_SECONDS = 300
_END_SECONDS = 60
# The host's accounts of GPU memory belong to its time namespace, which not every kernel has.
_JOINED_BY_CHILD = [
    name for name in ("time", "net", "cgroup", "mnt") if os.path.exists(f"/proc/self/ns/{name}")
]
_libc = ctypes.CDLL(None, use_errno=True)


class Unavailable(Exception):
    """This machine cannot run a simulated host, or Mesos. The message says why, and what to do."""


def _setns(fd: int) -> None:
    if _libc.setns(fd, 0):
        raise OSError(ctypes.get_errno(), "setns")


def _only_child(pid: int) -> int:
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"\nPPid:\t{pid}\n" in status.read_text(errors="replace"):
                return int(status.parent.name)
        except OSError:
            continue
    raise Unavailable("the simulator's first process is not in /proc")


def _listener_flags(wait: float, unheard: bool) -> list[str]:
    flags = [f"--wait={wait}"]
    if unheard:
        flags.append("--unheard")
    return flags


def _check_machine() -> None:
    if os.geteuid() != 0:
        raise Unavailable("it needs root, for namespaces and device nodes. Run pytest with sudo.")
    try:
        find_runtime(RuntimeSettings())
        find_init(RuntimeSettings())
    except Failure as failure:
        raise Unavailable(str(failure)) from failure


class GpuHost:
    """A host that `gpuexec simulate` runs, with its own processes, cgroups, state folder and loopback."""

    folder: Path
    """The folder where commands start. It has the same path inside the simulated host and outside."""
    env: dict[str, str]
    """The variables that commands get."""
    pid: int
    """The PID of the host's first process, as the machine numbers it."""

    def __init__(self, folder: Path, scenario: Mapping[str, Any] = {}, *, for_mesos: bool = False) -> None:
        """Boots the host that `scenario` describes, with `folder`, which must be empty, as its scratch.

        `for_mesos` gives the host cgroup v1, which Mesos needs, even where the machine has v2."""
        if not replay.is_report(dict(scenario)):
            documents.convert(dict(scenario), Scenario, "the scenario")
        _check_machine()
        self.folder = folder
        self.env = {
            k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and "GPUEXEC" not in k
        }
        path = f"{sysconfig.get_path('scripts')}:{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
        self.env |= {"PATH": path, "HOME": str(folder), "GPUEXEC_SIMULATED": "1"}
        self._started: list[subprocess.Popen[Any]] = []
        with ExitStack() as stack:
            self.pid = self._boot(stack, scenario, ["--cgroup-v1"] if for_mesos else [])
            self._namespaces = {}
            for name in "pid", *_JOINED_BY_CHILD:
                self._namespaces[name] = os.open(f"/proc/{self.pid}/ns/{name}", os.O_RDONLY)
                stack.callback(os.close, self._namespaces[name])
            self._stack = stack.pop_all()

    def _boot(self, stack: ExitStack, scenario: Mapping[str, Any], flags: list[str]) -> int:
        """Starts the simulator, and returns the PID of the host's first process.

        The simulation lasts until its input closes, and so never outlives this process."""
        file, log = self.folder / "scenario.json", self.folder / "simulator.log"
        file.write_text(json.dumps(dict(scenario), default=os.fspath))
        command = [sys.executable, "-Pm", "executor", "simulate", "--private-network", f"--scenario={file}"]
        with log.open("w") as errors:
            simulator = subprocess.Popen(
                [*command, *flags, "--", "sh", "-c", "echo; read _"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self.env,
            )
        stack.callback(simulator.communicate, timeout=_END_SECONDS)
        assert simulator.stdout
        waiting = select.poll()
        waiting.register(simulator.stdout)
        if not waiting.poll(_BOOT_SECONDS * 1000):
            raise TimeoutError(f"the simulated host did not boot in {_BOOT_SECONDS} s")
        if not simulator.stdout.readline():
            is_bad_scenario = simulator.wait(_END_SECONDS) == EXIT_USAGE
            why = log.read_text(errors="replace").strip().rpartition("gpuexec: ")[2]
            raise (ValueError if is_bad_scenario else Unavailable)(why)
        return _only_child(simulator.pid)

    def close(self) -> None:
        """Ends every process of the host. Nothing is left on the machine but the files in `folder`."""
        # The simulation's PID namespace cannot end while its processes are our unreaped children.
        for process in self._started:
            with process:
                process.kill()
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def path(self, inside: str | os.PathLike[str]) -> Path:
        """Returns the path by which the test can reach an absolute path of the simulated host."""
        return Path(f"/proc/{self.pid}/root/{os.fspath(inside)}")

    @contextmanager
    def _joined(self, namespace: str) -> Iterator[None]:
        own = os.open(f"/proc/thread-self/ns/{namespace}", os.O_RDONLY)
        _setns(self._namespaces[namespace])
        try:
            yield
        finally:
            _setns(own)
            os.close(own)

    def network(self) -> AbstractContextManager[None]:
        """Returns a context in which new sockets and threads are on the simulated host's loopback."""
        return self._joined("net")

    def spawn(
        self, *argv: Word, env: Mapping[str, str] | None = None, cwd: Word | None = None, **options: Any
    ) -> "subprocess.Popen[str]":
        """Starts a command in the host. `env` adds to the host's variables; other options are Popen's."""
        top = self.path(host_cgroups.TOP)
        leaves = (
            [top / "init"] if (top / "init").exists() else [p for p in top.iterdir() if not p.is_symlink()]
        )

        def enter() -> None:
            for leaf in leaves:
                (leaf / "cgroup.procs").write_text("0")
            for name in _JOINED_BY_CHILD:
                _setns(self._namespaces[name])
            os.chdir(self.folder / str(cwd or ""))

        usual: dict[str, Any] = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        with self._joined("pid"):
            process = subprocess.Popen(
                list(map(str, argv)), preexec_fn=enter, env={**self.env, **(env or {})}, **(usual | options)
            )
        self._started.append(process)
        return process

    def run(
        self, *argv: Word, input: str | None = None, timeout: float = 100, check: bool = False, **options: Any
    ) -> "subprocess.CompletedProcess[str]":
        """Runs a command to its end, with its output captured as text.

        With `check`, an exit code other than 0 fails the test."""
        if input:
            options.setdefault("stdin", subprocess.PIPE)
        process = self.spawn(*argv, **options)
        try:
            stdout, stderr = process.communicate(input or None, timeout)
        finally:
            process.kill()
        if check and process.returncode:
            raise AssertionError(f"{argv[0]} exited {process.returncode}:\n{stdout}\n{stderr}")
        return subprocess.CompletedProcess(list(map(str, argv)), process.returncode, stdout, stderr)

    def configure(self, toml: str) -> None:
        """Sets the operator's config, for all later launches."""
        self.path(CONFIG_FOLDER).mkdir(exist_ok=True)
        self.path(f"{CONFIG_FOLDER}/config.toml").write_text(toml)

    def image(
        self,
        name: str = "small",
        *,
        programs: Iterable[str] = (),
        files: Mapping[str, str | bytes] = {},
        env: Mapping[str, str] = {},
    ) -> str:
        """Writes an image with a shell, a few tools and these additions, and returns its path.

        The path serves as a job's `image`. A Mesos agent on this host knows the image by `name`, for
        `taskfs`."""
        write_small_image(path := self.folder / f"images/{name}.tar", programs, files, env)
        return str(path)

    def _change(self, *words: Word) -> str:
        if (result := GpuHost.run(self, "gpuexec-sim", *words)).returncode:
            raise AssertionError(result.stderr.strip().splitlines()[-1])
        return result.stdout

    def xid(self, gpu: int, code: int, *, wait: float = 30, unheard: bool = False) -> None:
        """Reports an XID error of a GPU. XID 79, for one, says that the GPU has fallen off the bus.

        The call waits up to `wait` seconds for a listener, such as a task's monitor, and fails the test if
        none comes. With `unheard`, the error is reported at once, listener or not."""
        self._change("xid", gpu, code, *_listener_flags(wait, unheard))

    def ecc_error(self, gpu: int, *, wait: float = 30, unheard: bool = False) -> None:
        """Reports a double-bit ECC error of a GPU. `wait` and `unheard` are as for `xid`."""
        self._change("ecc", gpu, *_listener_flags(wait, unheard))

    def lose_gpu(self, gpu: int) -> None:
        """Drops a GPU off the bus. A running task's monitor notices at its next sample."""
        self._change("lose", gpu)

    def hang_gpu(self, gpu: int) -> None:
        """Makes every call on a GPU hang. A monitor notices after the config's gpu.nvml_timeout."""
        self._change("hang", gpu)

    def remap_row(self, gpu: int, *, failed: bool = False) -> None:
        """Gives a GPU a bad row of memory, whose remap waits for a reset or, with `failed`, has failed."""
        self._change("remap", gpu, "failed" if failed else "pending")

    def occupy_gpu(
        self,
        gpu: int,
        memory: str | int,
        *,
        name: str | None = None,
        graphics: bool = False,
        percent: int = 0,
        uid: int = 0,
    ) -> int:
        """Starts a process that gpuexec knows nothing of, which holds `memory` of a GPU, such as "8g".

        Returns its PID, as the simulated host numbers it. The process is called `python`, or with `graphics`
        is a display server called `Xorg`. It keeps the GPU `percent` busy."""
        flags = [f"--percent={percent}", f"--uid={uid}"]
        if name:
            flags.append(f"--name={name}")
        if graphics:
            flags.append("--graphics")
        return int(self._change("occupy", gpu, memory, *flags))

    def leave_memory(self, gpu: int, memory: str | int) -> None:
        """Takes `memory` of a GPU with no process to own it, as a crash can."""
        self._change("occupy", gpu, memory, "--leftover")

    def vacate_gpu(self, gpu: int) -> None:
        """Undoes `occupy_gpu` and `leave_memory`."""
        self._change("vacate", gpu)

    def heal_gpu(self, gpu: int) -> None:
        """Undoes a GPU's faults. A quarantine stays until `gpuexec gpus clear`."""
        self._change("heal", gpu)

    def upgrade_driver(self, version: str) -> None:
        """Replaces the driver's files, as a package manager does. The old module stays loaded."""
        self._change("upgrade", version)

    def reload_driver(self) -> None:
        """Loads the kernel module of the installed driver version."""
        self._change("reload")
