"""The supervisor's hold on a running container: starts processes in it, signals them, and ends it."""

import itertools
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Protocol

from executor.backends import process_tree
from executor.backends.command import ask_why
from executor.backends.keeper import Keeper
from executor.backends.launched import Launched, Process
from executor.backends.process_tree import LiveProcess
from executor.backends.runtime_files import encoded, identity_spec, nofile_of, runtime_errors
from executor.backends.stdio import LentStreams, open_containers_null
from executor.state.records import TaskRecord
from isolators.base import linux, programs, storage
from isolators.base.child import end_process, wait_readable
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_NOT_EXECUTABLE, Failure

KILL_SECONDS = 10.0
"""A process that outlasts SIGKILL by this long is reported as one that cannot be killed."""

_STRAY_SECONDS = 1.0
_RUNTIME_SECONDS = 60.0


def _namespace_depth(pid: int | str) -> int:
    return len(storage.read_text(f"/proc/{pid}/status").partition("NSpid:")[2].partition("\n")[0].split())


class Members(Protocol):
    """Every process in a container: those of its cgroups, or without root of its PID namespace."""

    def members(self) -> list[int]: ...

    def cpu_seconds(self) -> float | None: ...

    def memory_used(self) -> int: ...


class Exec:
    """One process that the supervisor starts in the container. Its exit code is negative for a signal."""

    def __init__(
        self,
        on_start: Callable[["Exec"], None],
        on_exit: Callable[[int], None],
        everyone: Callable[[], list[LiveProcess]],
    ) -> None:
        self.on_start, self.on_exit, self._everyone = on_start, on_exit, everyone
        self.pid: int | None = None
        self.terminal: int | None = None
        self.error = ""
        self.ended = self.is_being_stopped = False
        self.early_signals: list[int] = []

    def signal(self, number: int) -> None:
        """Passes a signal on to the process, or to the program that it only wraps. SIGKILL goes to its whole
        group."""
        if self.pid is None or self.ended:
            self._signal_alone(number)
        elif number == signal.SIGKILL:
            # crun leaves the process in the runtime's group, which is also a group of its own.
            os.killpg(os.getpgid(self.pid), number)
        elif top := process_tree.read(self.pid):
            family = list(
                map(process_tree.with_signal_handling, process_tree.families([top], self._everyone()))
            )
            for receiver in process_tree.receivers(family[0], number, family):
                process_tree.send(receiver, number)

    def stop(self, number: int) -> None:
        """Sends the stop signal. From now on, processes that this process leaves behind get the rest of the
        grace."""
        self.is_being_stopped = True
        self._signal_alone(number)

    def _signal_alone(self, number: int) -> None:
        if self.pid is None:
            self.early_signals.append(number)
        elif not self.ended:
            # The process is our unreaped child, so no other can have its pid.
            os.kill(self.pid, number)

    def end_group(self) -> None:
        """Kills what an ended process has left in its group, unless a stop has given those processes their
        grace."""
        if not self.is_being_stopped:
            self.signal(signal.SIGKILL)


def _terminal_from(listener: socket.socket) -> int | None:
    """Returns the terminal that the runtime has sent, if it has, and closes the listener."""
    with listener, suppress(OSError, IndexError), listener.accept()[0] as connection:
        connection.setblocking(False)
        return socket.recv_fds(connection, 4096, 1)[1][0]
    return None


class Container:
    """A running container, as the supervisor sees it.

    This class assumes that the init is the supervisor's child. Docker's is not, so DockerContainer overrides
    the waiting."""

    def __init__(
        self,
        loop: Loop,
        launched: Launched,
        launcher_pid: int,
        record: TaskRecord,
        processes: Members,
        views: Sequence[str] = ("cgroup", "mnt"),
    ) -> None:
        """`views` names the launcher's namespaces that the runtime needs again for each process."""
        self._loop, self.launched, self._scratch = loop, launched, record.scratch
        self.cgroups, self.processes = launched.cgroups, processes
        self._held = ExitStack()
        self._init = self._hold(os.pidfd_open(launched.pid))
        self._views = [self._hold(os.open(f"/proc/{launcher_pid}/ns/{name}", os.O_RDONLY)) for name in views]
        self._null = open_containers_null(launched.pid)
        if self._null is not None:
            self._hold(self._null)
        if launched.router:
            self._held.callback(self._end_router, launched.router, self._hold(os.pidfd_open(launched.router)))
        self._keepers = list(map(os.stat, launched.keepers))
        self.has_init = bool(launched.keepers)
        """Whether PID 1 is an init. Otherwise it is the job's command, which `start_first` starts."""
        self._on_first_exit: Callable[[int, Callable[[], None]], None] = lambda _, then: then()
        self._numbers = itertools.count()
        self._execs: set[Exec] = set()
        self._runtimes: set[int] = set()
        self._gone, self._is_closed, self._seconds_dying = False, False, 0.0
        self._on_unkillable: Callable[[], None] = lambda: None
        self.keeper = Keeper(loop, lambda: self._keeper_among(self._all_but_init()))
        self.peak_memory: int | None = None
        """The most memory that the container has used. It is set only once a process has run out of
        memory."""

    def _hold(self, fd: int) -> int:
        self._held.callback(os.close, fd)
        return fd

    def when_ended(self, callback: Callable[[], None], on_unkillable: Callable[[], None]) -> None:
        """Calls `callback` when the container has ended. Calls `on_unkillable` if the container outlasts
        `kill`, after which it may still end."""

        def ended(code: int = 0) -> None:
            self._gone = True
            self._on_first_exit(code, callback)

        self._on_unkillable = on_unkillable
        self._await_init(ended)
        if self.has_init:
            self.keeper.hold()

    def when_cut_off(self, callback: Callable[[str], None]) -> None:
        """Calls back with its name if the router of the task's own network dies. The launcher must have
        ended, so that the router is the supervisor's child."""
        if router := self.launched.router:
            self._loop.on_exit(router, lambda _: callback(self.launched.router_name))

    def _end_router(self, pid: int, pidfd: int) -> None:
        """Kills the router and waits briefly for it, so that the task's ports are free when its end is
        reported."""
        self._loop.forget(pid)
        with suppress(ProcessLookupError, ChildProcessError):
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            if wait_readable(pidfd, _STRAY_SECONDS):
                os.waitpid(pid, os.WNOHANG)

    def _await_init(self, ended: Callable[..., None]) -> None:
        self._loop.on_exit(self.launched.pid, ended)

    def ended_by_another(self) -> Failure | None:
        """Says who ended the container, if that is known to be neither the supervisor nor the task. Call it
        only once the container has ended."""
        return None

    def oom_kills(self) -> int:
        if kills := self.cgroups.oom_kills():
            # Docker removes its cgroups as soon as the container ends.
            self.peak_memory = self.cgroups.peak_memory()
        return kills

    def _enter_views(self) -> None:
        for fd in self._views:
            linux.setns(fd)
        os.chdir(self._scratch)

    def _open_as_user(self, workdir: str, log_path: str) -> int:
        """Opens a working folder with the rights of the task's user. This runs in the child that is about to
        become the runtime, so it reports a failure as the runtime would."""
        user = self._user()
        with Root(f"/proc/{self.launched.pid}/root") as root, open(log_path, "wb") as runtime_log:
            os.setgroups(user.groups)
            os.setegid(user.gid)
            os.seteuid(user.uid)
            try:
                with root.locate(workdir) as at:
                    return os.open(at.name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=at.folder_fd)
            except OSError as error:
                runtime_log.write(
                    encoded({"msg": f"user {user.uid} cannot enter {workdir}: {error.strerror}"})
                )
                runtime_log.flush()
                os._exit(1)
            finally:
                os.seteuid(os.getuid())
                os.setegid(os.getgid())

    def spawn(
        self,
        argv: Sequence[str] | None,
        stdio: Sequence[int] | None,
        on_exit: Callable[[int], None],
        *,
        env: Mapping[str, str] | None = None,
        user: User | None = None,
        cwd: str | None = None,
        on_start: Callable[[Exec], None] = lambda _: None,
    ) -> Exec:
        """Starts a process in the container. With no `argv` it runs the job's command, and with no `stdio` it
        gets a new terminal. The caller closes `stdio`."""
        name, base = f"exec-{next(self._numbers)}", self.launched.process
        process = Exec(on_start, on_exit, self.task_processes)
        variables = dict(entry.split("=", 1) for entry in base["env"]) | dict(env or {})
        variables = ({} if stdio else {"TERM": "xterm"}) | variables
        spec = {**base, "args": argv or base["args"], "env": [f"{k}={v}" for k, v in variables.items()]}
        spec |= ({"cwd": cwd} if cwd else {}) | (
            identity_spec(user, base["capabilities"]["bounding"]) if user else {}
        )
        flags, open_workdir = ["--detach", "--pid-file", f"{name}.pid"], None
        if self.launched.enters_as_user:
            open_workdir = partial(self._open_as_user, spec["cwd"], f"{self._scratch}/{name}.log")
            spec["cwd"] = "/proc/self/fd/3"
            flags += ["--preserve-fds", "1"]
        # The spec stays in memory, because its variables hold the job's secrets.
        with open(spec_fd := os.memfd_create(name), "wb", closefd=False) as file:
            file.write(encoded({**spec, "terminal": stdio is None}))
        flags += ["--process", f"/proc/self/fd/{spec_fd}"]
        listener = None
        if stdio is None:
            flags += ["--tty", "--console-socket", f"{name}.tty"]
            listener = storage.listen(f"{self._scratch}/{name}.tty", socket.SOCK_STREAM)
        streams = LentStreams(stdio, spec["user"]["uid"], self._null)
        command = [*self.launched.runtime, "--log", f"{name}.log", "exec", *flags, self.launched.name]
        runtime = programs.spawn(
            command, streams.fds, self._enter_views, [spec_fd], nofile_of(base), open_workdir
        )

        def returned(code: int) -> None:
            os.close(spec_fd)
            streams.take_back()
            command = Process(list(spec["args"]), variables, base["cwd"], self._user())
            self._adopt(process, command, f"{self._scratch}/{name}", code, listener)

        self._await_runtime(runtime, process, returned)
        return process

    def start_first(
        self, listener: socket.socket | None, on_exit: Callable[[int], None], on_start: Callable[[Exec], None]
    ) -> Exec:
        """Starts the job's command as PID 1, in a container with no init. The launcher has given it its
        streams, or has had its terminal sent to `listener`."""
        process = Exec(on_start, on_exit, self.task_processes)
        # A quick command ends before the runtime returns, and its start must still be reported first.
        held_back: list[Callable[[], None]] = []

        def exited(code: int, then: Callable[[], None]) -> None:
            if runtime in self._runtimes:
                held_back.append(partial(exited, code, then))
                return
            self._ended(process, EXIT_LAUNCH_FAILED if process.error else code)
            then()

        def returned(code: int) -> None:
            if code and not self._gone:
                errors = runtime_errors(f"{self._scratch}/first.log")
                process.error = process.error or errors or f"the runtime exited with status {code}"
                self.kill()
                return
            process.pid, process.ended = self.launched.pid, self._gone
            process.terminal = _terminal_from(listener) if listener else None
            self._announce(process)
            for report in held_back:
                report()

        command = [*self.launched.runtime, "--log", "first.log", "start", self.launched.name]
        runtime = programs.spawn(command, [self._null] * 3, self._enter_views)
        self._on_first_exit = exited
        self._await_runtime(runtime, process, returned)
        return process

    def _await_runtime(self, runtime: int, process: Exec, on_return: Callable[[int], None]) -> None:
        """Waits, for a bounded time, for the runtime that is starting a process."""

        def give_up() -> None:
            process.error = f"the runtime did not start it within {seconds:g} s"
            if runtime in self._runtimes:
                _kill_runtime(runtime)

        # Processes that start together share the processors.
        seconds = _RUNTIME_SECONDS + len(self._runtimes)
        limit = self._loop.after(seconds, give_up)

        def returned(code: int) -> None:
            limit.cancel()
            self._runtimes.remove(runtime)
            on_return(code)

        self._execs.add(process)
        self._runtimes.add(runtime)
        self._loop.on_exit(runtime, returned)

    def _user(self) -> User:
        """Returns the task's user, as the supervisor sees the owners of the task's files. Without root every
        file is the task's own."""
        user = self.launched.process["user"]
        return User() if os.geteuid() else User(user["uid"], user["gid"], tuple(user["additionalGids"]))

    def _adopt(
        self, process: Exec, command: Process, files: str, code: int, listener: socket.socket | None
    ) -> None:
        """Takes over a process from the runtime that has just returned, or reports why it did not start."""
        pid = storage.read_text(f"{files}.pid")
        process.error = (process.error or runtime_errors(f"{files}.log")) if code else ""
        for suffix in ("pid", "log", "tty"):
            storage.remove_file(f"{files}.{suffix}")
        if listener:
            process.terminal = _terminal_from(listener)
        if code or not pid:
            how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
            process.error = process.error or f"the runtime {how}"
            if code < 0:
                self._ended(process, code)
            else:
                ask_why(
                    self._loop,
                    self.launched.pid,
                    command,
                    partial(self._refused, process, EXIT_LAUNCH_FAILED),
                )
            return
        process.pid, has_run = int(pid), True

        def before_reaping() -> None:
            nonlocal has_run
            has_run = process_tree.has_started_a_program(int(pid))
            process.end_group()

        def exited(code: int) -> None:
            if has_run or code <= 0:
                self._ended(process, code)
            else:
                process.ended, process.error = True, "the kernel would not run it"
                ask_why(
                    self._loop,
                    self.launched.pid,
                    command,
                    partial(self._refused, process, EXIT_NOT_EXECUTABLE),
                )

        self._loop.on_exit(process.pid, exited, before_reaping)
        self._announce(process)

    def _announce(self, process: Exec) -> None:
        """Reports that a process has started, once it has had the signals that came for it earlier."""
        for number in process.early_signals:
            if process.is_being_stopped and number != signal.SIGKILL:
                process.stop(number)
            else:
                process.signal(number)
        process.on_start(process)

    def _refused(self, process: Exec, otherwise: int, fault: Failure | None) -> None:
        if not self._is_closed:
            process.error = fault.problem if fault else process.error
            self._ended(process, fault.exit_code if fault else otherwise)

    def _ended(self, process: Exec, code: int) -> None:
        process.ended = True
        self._execs.discard(process)
        process.on_exit(code)

    def _runs_a_keeper(self, process: LiveProcess) -> bool:
        with suppress(OSError):
            program = os.stat(f"/proc/{process.pid}/exe")
            return any(os.path.samestat(program, keeper) for keeper in self._keepers)
        return False

    def _all_but_init(self) -> list[LiveProcess]:
        init = self.launched.pid if self.has_init else None
        return [p for p in map(process_tree.read, self.processes.members()) if p and p.pid != init]

    def _keeper_among(self, processes: Sequence[LiveProcess]) -> int | None:
        # The task may run the init's program too, but not as its first child.
        keepers = (
            (p.started, p.pid) for p in processes if p.parent == self.launched.pid and self._runs_a_keeper(p)
        )
        return min(keepers, default=(0, None))[1]

    def task_processes(self) -> list[LiveProcess]:
        """Returns every live process in the container, except the init and its keeper."""
        keeper = self._keeper_among(found := self._all_but_init())
        return [process for process in found if process.pid != keeper]

    def orphans(self, processes: Sequence[LiveProcess]) -> list[LiveProcess]:
        """Returns the processes whose parent has died, and which the init has therefore adopted.

        A process whose parent has only just died may have been read before its adoption, so a dead parent
        counts too. A command that is PID 1 looks after every process itself."""
        if not self.has_init:
            return []
        # A parent outside our own PID namespace shows as 0.
        unknown = {process.parent for process in processes} - {0, *(process.pid for process in processes)}
        gone = {pid for pid in unknown if pid == self.launched.pid or not process_tree.read(pid)}
        return [process for process in processes if process.parent in gone]

    def signal_all(self, number: int) -> None:
        """Signals every process of the task, even those that have left their parent's session or changed
        their user."""
        for process in self._execs:
            process.is_being_stopped |= number != signal.SIGKILL
        starting = [process for process in self._execs if process.pid is None]
        for process in starting:
            process.signal(number)
        for member in self.task_processes():
            if not (starting and _is_runtime_stage(member.pid)):
                process_tree.send(member, number)

    def kill(self) -> None:
        """Kills the container by killing its init. The kernel then kills the rest of the PID namespace, and
        only then reports the init's exit."""
        if not self._gone:
            self._kill_init()
            self._loop.after(_STRAY_SECONDS, self._reap_stray)

    def _kill_init(self) -> None:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._init, signal.SIGKILL)

    def _reap_stray(self) -> None:
        """Reaps dead processes that would keep the init from dying, and repeats until the container has
        ended.

        The init cannot finish dying until every process in the container is reaped. A runtime that has
        stalled does not reap its child, and a runtime that failed halfway leaves its child to the supervisor
        unannounced."""
        if self._gone:
            return
        for runtime in self._runtimes:
            _kill_runtime(runtime)
        # Each is tried by number, because waiting for any would only ever show the first that is dead.
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if not self._loop.awaits(pid) and _namespace_depth(pid) > _namespace_depth("self"):
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)
        self._loop.after(_STRAY_SECONDS, self._reap_stray)
        self._seconds_dying += _STRAY_SECONDS
        if self._seconds_dying == KILL_SECONDS:
            self._on_unkillable()

    def _end_children(self, *pids: int) -> None:
        for pid in pids:
            self._loop.forget(pid)
        end_process(*pids)

    def _end_init(self) -> None:
        if not self._gone:
            self._end_children(self.launched.pid)

    def close(self) -> None:
        # PID 1 goes last, because it cannot finish dying until the others are reaped.
        others = (p.pid for p in self._execs if p.pid and not p.ended and p.pid != self.launched.pid)
        self._end_children(*self._runtimes, *others)
        self._runtimes.clear()
        self.keeper.close()
        self._end_init()
        self._gone = self._is_closed = True
        self._held.close()


def _kill_runtime(pid: int) -> None:
    """Kills a runtime, which must be an unreaped child, and its group. A runtime that was held up early may
    have no group yet."""
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _is_runtime_stage(pid: int) -> bool:
    """Whether a process still runs the runtime's program. Such a process gets its signal once it has become
    the task's."""
    with suppress(OSError):
        return any(name in os.readlink(f"/proc/{pid}/exe") for name in ("runc", "crun"))
    return False
