"""A supervisor's socket, tasks/ID/control, which `ps`, `kill`, `exec` and `cp` use.

Only the socket's owner can reach it, and it works across PID and mount namespaces. A running task keeps its
supervisor through an upgrade, so the messages' tags and fields must not change from release to release.
"""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from executor.backends.container import Exec
from executor.state.records import TaskRecord
from isolators.base import log, storage
from isolators.base.child import Message
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.edits import User
from isolators.errors import Failure
from isolators.gpu.health.judgement import Sample

if TYPE_CHECKING:
    from executor.supervisor.running import RunningTask

ANSWER_SECONDS = 10.0

_MAX_MESSAGE = 1 << 18
_ACCEPT_PAUSE = 1.0


class AskUsage(Message):
    pass


class Stop(Message):
    grace: float | None


class Signal(Message):
    """Signals the command that this connection has started, or the task if it has started none."""

    number: int


class Execute(Message, tag="ExecuteAs"):
    """Runs a command in the task. It comes with three descriptors, or with none to ask for a terminal."""

    argv: list[str]
    env: dict[str, str]
    user: User | None = None
    cwd: str | None = None


class Confine(Message):
    """Limits this connection to running commands as the task's own user. A scheduler sends it, and then hands
    the connection to the user who submitted the task."""


class AskFiles(Message):
    pass


class Files(Message):
    """The answer to `AskFiles`. It comes with a descriptor of the task's root, with every mount in place."""

    uid: int
    has_one_user: bool


class TaskUsage(Message, tag="Usage"):
    """What a task is using now. This is the answer to `AskUsage`."""

    cpu_seconds: float | None
    memory: int | None
    gpus: list[Sample]


class Done(Message):
    exit_code: int = 0
    error: str = ""


class Terminal(Message):
    """Says that a command's terminal is ready. It comes with the terminal's descriptor."""


def send(connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    socket.send_fds(connection, [msgspec.json.encode(message)], fds)


def receive(connection: socket.socket, kinds: Any) -> tuple[Any, list[int]]:
    """Returns the next message and its descriptors. The message is None once the other end has gone."""
    with suppress(ConnectionError):
        data, fds, _, _ = socket.recv_fds(connection, _MAX_MESSAGE, 3)
        if data:
            return msgspec.json.decode(data, type=kinds), fds
    return None, []


class NoAnswer(Failure):
    """The supervisor lives, but does not attend to its socket."""

    def __init__(self, task_id: str, consequence: str = "") -> None:
        super().__init__(
            f"the supervisor of task {task_id} does not answer{consequence}",
            "If it is suspended, resume it with `fg` or SIGCONT. SIGKILL to it ends the task too.",
        )


def connect(folder: str) -> socket.socket:
    """Connects to the supervisor of the task in `folder`. No call on the socket outlasts ANSWER_SECONDS."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(ANSWER_SECONDS)
    try:
        with storage.short_path(f"{folder}/control") as path:
            connection.connect(path)
    except OSError as error:
        connection.close()
        # The socket's queue is full of earlier callers.
        if isinstance(error, BlockingIOError):
            raise NoAnswer(os.path.basename(folder)) from error
        raise Failure("the task is not running", "`gpuexec ps` lists those that are.") from error
    return connection


def open_files(folder: str) -> tuple[Root, Files]:
    """Opens a running task's files, as the task itself sees them."""
    with connect(folder) as connection:
        try:
            send(connection, AskFiles())
            answer, fds = receive(connection, Files | Done)
        except TimeoutError:
            raise NoAnswer(os.path.basename(folder)) from None
    if not isinstance(answer, Files):
        raise Failure("the task's container is not up", "`gpuexec ps` shows its state.")
    try:
        return Root(f"/proc/self/fd/{fds[0]}"), answer
    finally:
        os.close(fds[0])


def _is_harmless(message: object, fds: list[int], process: Exec | None) -> bool:
    """Whether a confined connection may send the message. The runtime gives a command's streams to the task's
    user, so those must be pipes that have no name."""
    if isinstance(message, Execute):
        are_pipes = all(os.readlink(f"/proc/self/fd/{fd}").startswith("pipe:") for fd in fds)
        return are_pipes and len(fds) in (0, 3) and bool(message.argv) and not (message.user or process)
    return message is None or isinstance(message, AskUsage) or (isinstance(message, Signal) and bool(process))


class ControlServer:
    """Answers on the socket for one task. `running` returns None unless the task's container is up."""

    def __init__(
        self,
        loop: Loop,
        record: TaskRecord,
        running: Callable[[], "RunningTask | None"],
        stop: Callable[[float | None], None],
        send_signal: Callable[[int], object],
    ) -> None:
        self._loop, self._record, self._running = loop, record, running
        self._stop, self._send_signal = stop, send_signal
        self._listener = storage.listen(f"{record.folder}/control", socket.SOCK_SEQPACKET)
        self._connections: dict[socket.socket, Exec | None] = {}
        self._confined = set[socket.socket]()
        self._listen()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.watch(self._listener.fileno(), self._accept)

    def _usage(self) -> TaskUsage:
        task = self._running()
        processes = task.container.processes if task else self._record.cgroups
        return TaskUsage(
            processes.cpu_seconds(),
            processes.memory_used(),
            task.gpu_watch.samples() if task and task.gpu_watch else [],
        )

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except OSError:
            # With no descriptor to spare, the caller stays queued and would wake the loop without end.
            self._loop.unwatch(self._listener.fileno())
            self._loop.after(_ACCEPT_PAUSE, self._listen)
            return
        connection.setblocking(False)
        self._connections[connection] = None
        self._loop.watch(connection.fileno(), partial(self._serve, connection))

    def _reply(self, connection: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
        with suppress(OSError):
            send(connection, message, fds)

    def _serve(self, connection: socket.socket) -> None:
        fds: list[int] = []
        try:
            message, fds = receive(connection, AskUsage | Stop | Signal | Execute | AskFiles | Confine)
            self._obey(connection, message, fds)
        except (OSError, ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
            self._reply(connection, Done(125, str(error)))
        finally:
            for fd in fds:
                os.close(fd)

    def _obey(self, connection: socket.socket, message: object, fds: list[int]) -> None:
        process = self._connections[connection]
        if isinstance(message, Confine):
            self._confined.add(connection)
        elif connection in self._confined and not _is_harmless(message, fds, process):
            self._reply(connection, Done(125, "only root may do that to a task of the team's scheduler"))
        elif isinstance(message, AskUsage):
            self._reply(connection, self._usage())
        elif isinstance(message, Stop):
            # The connection closes when the task has ended.
            self._stop(message.grace)
        elif isinstance(message, Signal) and process:
            process.signal(message.number)
        elif isinstance(message, Signal):
            self._reply(
                connection,
                Done() if self._send_signal(message.number) else Done(125, "the task has not started yet"),
            )
        elif isinstance(message, AskFiles):
            self._show_files(connection)
        elif isinstance(message, Execute):
            self._execute(connection, message, fds)
        else:
            if process:
                process.signal(signal.SIGKILL)
            self._drop(connection)

    def _show_files(self, connection: socket.socket) -> None:
        if not (task := self._running()) or not task.takes_processes:
            self._reply(connection, Done(125, "the task's container is not up"))
            return
        launched = task.container.launched
        user, root = launched.process["user"], os.open(f"/proc/{launched.pid}/root", os.O_PATH)
        self._reply(connection, Files(user["uid"], self._record.rootless), [root])
        os.close(root)

    def _execute(self, connection: socket.socket, message: Execute, fds: list[int]) -> None:
        def started(process: Exec) -> None:
            if process.terminal is not None:
                self._reply(connection, Terminal(), [process.terminal])
                os.close(process.terminal)

        def exited(code: int) -> None:
            self._reply(connection, Done(code if code >= 0 else 128 - code, process.error))

        if not (task := self._running()) or not task.takes_processes:
            self._reply(connection, Done(125, "the task's container is not up"))
            return
        log.info("exec: %s", message.argv[0])
        self._connections[connection] = process = task.container.spawn(
            message.argv,
            fds or None,
            exited,
            env=message.env,
            user=message.user,
            cwd=message.cwd,
            on_start=started,
        )

    def _drop(self, connection: socket.socket) -> None:
        del self._connections[connection]
        self._confined.discard(connection)
        self._loop.unwatch(connection.fileno())
        connection.close()

    def close(self) -> None:
        for connection in list(self._connections):
            self._drop(connection)
        self._loop.unwatch(self._listener.fileno())
        self._listener.close()
