"""The supervisor's hold on a running container: starts processes in it, signals them, and ends it."""

import itertools
import os
import signal
import socket
import stat
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Protocol

from executor.launch_messages import Launched
from executor.loop import Loop
from executor.runtimes.runtime_files import encoded, exit_code_for, nofile_of, runtime_errors
from executor.supervisor.records import TaskRecord
from isolators import linux, programs, storage
from isolators.child import end_process

_STRAY_SECONDS = 1.0


def _namespace_depth(pid: int | str) -> int:
    return len(storage.read_text(f"/proc/{pid}/status").partition("NSpid:")[2].partition("\n")[0].split())


class Members(Protocol):
    """Every process in a container: those of its cgroups, or without root of its PID namespace."""

    def members(self) -> list[int]: ...

    def signal(self, number: int, is_wanted: Callable[[int], bool]) -> None: ...

    def cpu_seconds(self) -> float | None: ...

    def memory_used(self) -> int: ...


class Exec:
    """One process. Its exit code is negative for a signal."""

    def __init__(self, on_start: Callable[["Exec"], None], on_exit: Callable[[int], None]) -> None:
        self.on_start, self.on_exit = on_start, on_exit
        self.pid: int | None = None
        self.terminal: int | None = None
        self.error = ""
        self.ended = self.is_being_stopped = False
        self.early_signals: list[int] = []

    def signal(self, number: int) -> None:
        """To its whole group, as a terminal would. It is our unreaped child, so its number is its own."""
        if self.pid is None:
            self.early_signals.append(number)
        elif not self.ended:
            # crun leaves it in the group that the runtime was started in, which is a new one too.
            os.killpg(os.getpgid(self.pid), number)

    def end_group(self) -> None:
        """What a run leaves in its group goes with it, unless all have just been given their grace."""
        if not self.is_being_stopped:
            self.signal(signal.SIGKILL)


class Container:
    def __init__(self, loop: Loop, launched: Launched, launcher: int, record: TaskRecord) -> None:
        self._loop, self.launched, self._scratch = loop, launched, record.scratch
        self._held = ExitStack()
        self._init = self._hold(os.pidfd_open(launched.pid))
        self.cgroups = launched.docker.cgroups if launched.docker else record.cgroups
        if launched.docker:
            self._hold(os.open(launched.docker.lifeline, os.O_RDWR))
        self.processes: Members = self.cgroups
        if record.rootless:
            from executor.runtimes.pid_namespace import PidNamespace

            self.processes = self._held.enter_context(closing(PidNamespace(launched.pid)))
        # The runtime needs the launcher's view of the cgroups again for each process.
        names = "user" if record.rootless else "cgroup", "mnt"
        self._views = [self._hold(os.open(f"/proc/{launcher}/ns/{name}", os.O_RDONLY)) for name in names]
        self._keepers = list(map(os.stat, launched.keepers))
        self._numbers = itertools.count()
        self._execs: set[Exec] = set()
        self._waiting_on: int | None = None
        self._gone = self._was_killed = False
        self.peak_memory: int | None = None
        """Known once a process has run out of memory."""

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def when_ended(self, callback: Callable[[], None]) -> None:
        def ended(_: int = 0) -> None:
            self._gone = True
            callback()

        if self.launched.docker:
            self._loop.watch(self._init, ended)
        else:
            self._loop.on_exit(self.launched.pid, ended)

    @property
    def was_ended_by_docker(self) -> bool:
        return bool(self.launched.docker) and not self._was_killed

    def oom_kills(self) -> int:
        if kills := self.cgroups.oom_kills():
            # Docker removes its cgroups as soon as the container ends.
            self.peak_memory = self.cgroups.peak_memory()
        return kills

    def _enter_views(self) -> None:
        for fd in self._views:
            linux.setns(fd)
        os.chdir(self._scratch)

    def spawn(
        self,
        argv: Sequence[str] | None,
        stdio: Sequence[int] | None,
        on_exit: Callable[[int], None],
        *,
        env: Mapping[str, str] | None = None,
        on_start: Callable[[Exec], None] = lambda _: None,
    ) -> Exec:
        """No `argv` means the job's command, and no `stdio` a new terminal. The caller closes `stdio`."""
        name, process, base = f"exec-{next(self._numbers)}", Exec(on_start, on_exit), self.launched.process
        variables = dict(entry.split("=", 1) for entry in base["env"]) | dict(env or {})
        variables = ({} if stdio else {"TERM": "xterm"}) | variables
        spec = {**base, "args": argv or base["args"], "env": [f"{k}={v}" for k, v in variables.items()]}
        # In memory, because the variables hold the job's secrets.
        with open(spec_fd := os.memfd_create(name), "wb", closefd=False) as file:
            file.write(encoded({**spec, "terminal": stdio is None}))
        flags = ["--detach", "--process", f"/proc/self/fd/{spec_fd}", "--pid-file", f"{name}.pid"]
        listener = None
        if stdio is None:
            flags += ["--tty", "--console-socket", f"{name}.tty"]
            listener = storage.listen(f"{self._scratch}/{name}.tty", socket.SOCK_STREAM)
        owners = [(os.dup(fd), os.fstat(fd)) for fd in stdio or () if stat.S_ISCHR(os.fstat(fd).st_mode)]
        command = [*self.launched.runtime, "--log", f"{name}.log", "exec", *flags, self.launched.name]
        runtime = programs.spawn(command, stdio or [None] * 3, self._enter_views, [spec_fd], nofile_of(base))

        def returned(code: int) -> None:
            os.close(spec_fd)
            # The runtime gives these to the task's user, who must not be left owning the caller's terminal.
            for fd, before in owners:
                if os.fstat(fd).st_uid != before.st_uid:
                    os.fchown(fd, before.st_uid, before.st_gid)
                os.close(fd)
            self._adopt(process, f"{self._scratch}/{name}", code, listener)

        self._execs.add(process)
        self._loop.on_exit(runtime, returned)
        return process

    def _adopt(self, process: Exec, files: str, code: int, listener: socket.socket | None) -> None:
        pid, process.error = storage.read_text(f"{files}.pid"), runtime_errors(f"{files}.log") if code else ""
        for suffix in ("pid", "log", "tty"):
            storage.remove_file(f"{files}.{suffix}")
        if listener:
            with listener, suppress(OSError, IndexError), listener.accept()[0] as connection:
                process.terminal = socket.recv_fds(connection, 4096, 1)[1][0]
        if code or not pid:
            how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
            process.error = process.error or f"the runtime {how}"
            self._ended(process, code if code < 0 else exit_code_for(process.error))
            return
        process.pid = int(pid)
        self._loop.on_exit(process.pid, partial(self._ended, process), process.end_group)
        for number in process.early_signals:
            process.signal(number)
        process.on_start(process)

    def _ended(self, process: Exec, code: int) -> None:
        process.ended = True
        self._execs.discard(process)
        process.on_exit(code)

    def _is_the_tasks(self, pid: int) -> bool:
        with suppress(OSError):
            program = os.stat(f"/proc/{pid}/exe")
            return not any(os.path.samestat(program, keeper) for keeper in self._keepers)
        return False

    def signal_all(self, number: int) -> None:
        """Reaches those too that have left their parent's session or changed their user."""
        for process in self._execs:
            process.is_being_stopped = True
        starting = [process for process in self._execs if process.pid is None]
        for process in starting:
            process.signal(number)
        self.processes.signal(
            number, lambda pid: self._is_the_tasks(pid) and not (starting and _is_runtime_stage(pid))
        )

    def when_empty(self, callback: Callable[[], None]) -> None:
        """Calls back once none of the task's processes is left. A later call replaces an earlier one."""
        self._stop_waiting()
        for pid in filter(self._is_the_tasks, self.processes.members()):
            with suppress(ProcessLookupError):
                self._waiting_on = os.pidfd_open(pid)
                self._loop.watch(self._waiting_on, partial(self.when_empty, callback))
                return
        callback()

    def _stop_waiting(self) -> None:
        if (pidfd := self._waiting_on) is not None:
            self._waiting_on = None
            self._loop.unwatch(pidfd)
            os.close(pidfd)

    def kill(self) -> None:
        """When a PID namespace's init dies, the kernel kills the rest, and only then reports the exit."""
        self._stop_waiting()
        if not self._gone:
            self._kill_init()
            self._loop.after(_STRAY_SECONDS, self._reap_stray)

    def _kill_init(self) -> None:
        # An init that has let go of its program is dying already, and has taken the task with it.
        if self.launched.docker and os.path.exists(f"/proc/{self.launched.pid}/exe"):
            self._was_killed = True
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._init, signal.SIGKILL)

    def _reap_stray(self) -> None:
        """A runtime that fails halfway can leave us a child that we never heard of, and the init cannot
        finish dying until that is reaped."""
        if not self._gone:
            # Each is tried by number, because waiting for any would only ever show the first that is dead.
            for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
                if not self._loop.awaits(pid) and _namespace_depth(pid) > _namespace_depth("self"):
                    with suppress(ChildProcessError):
                        os.waitpid(pid, os.WNOHANG)
            self._loop.after(_STRAY_SECONDS, self._reap_stray)

    def close(self) -> None:
        self._stop_waiting()
        self._loop.unwatch(self._init)
        if self.launched.docker:
            self._kill_init()
        init = None if self._gone or self.launched.docker else self.launched.pid
        for pid in [*(process.pid for process in self._execs), init]:
            if pid:
                self._loop.forget(pid)
                end_process(pid)
        self._gone = True
        self._held.close()


def _is_runtime_stage(pid: int) -> bool:
    """Such a process gets its signal once it has become the task's."""
    with suppress(OSError):
        return any(name in os.readlink(f"/proc/{pid}/exe") for name in ("runc", "crun"))
    return False
