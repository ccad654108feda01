"""Starts a task's supervisor on this host, and listens to it, in a thread for each task."""

import hashlib
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

import msgspec

from executor.mesos import statuses
from executor.mesos.wire import TERMINAL_STATES, Id, TaskStatus
from executor.scheduler.pools.host.spares import Spares
from executor.scheduler.pools.host.supervisor import LARGEST_MESSAGE, SOCKET, STATUSES, Halt, Orders
from executor.scheduler.store.records import folder_of
from isolators.base import linux, storage
from isolators.errors import EXIT_LAUNCH_FAILED, LOOK_IN_DMESG, Cause, as_failure

_BOOT = "boot"


def local_id_of(task_id: str) -> str:
    """Returns the id that a task has in the state folder, where every task's has twelve hex digits."""
    return hashlib.sha256(task_id.encode()).hexdigest()[:12]


def workspace_of(state_dir: str, task_id: str) -> str:
    job_id, _, attempt = task_id.partition(".")
    return f"{folder_of(state_dir, job_id)}/{attempt}"


class HostTask:
    """One task's supervisor, as the scheduler sees it. `tell` gets each status, and always a last one.

    The scheduler makes the supervisor's socket before it starts it. So if nobody listens there, the
    supervisor has ended or will never start, whenever a scheduler may have been killed."""

    def __init__(
        self, state_dir: str, task_id: str, spares: Spares, tell: Callable[[TaskStatus], None]
    ) -> None:
        self._spares = spares
        self._id, self._workspace, self._tell = task_id, workspace_of(state_dir, task_id), tell
        self._turn = threading.Lock()
        self._connection: socket.socket | None = None
        self._halt: Halt | None = None
        self._has_begun = self._has_ended = False

    def start(self, orders: Orders | None = None) -> None:
        """Starts the supervisor, or with no `orders` looks for the one that an earlier scheduler started."""
        threading.Thread(target=self._live, args=[orders], daemon=True).start()

    def halt(self, grace: float | None) -> None:
        with self._turn:
            if (halt := Halt(grace)) != self._halt:
                self._halt = halt
                self._send_halt()

    def _send_halt(self) -> None:
        if self._connection and self._halt:
            with suppress(OSError):
                self._connection.send(msgspec.json.encode(self._halt), socket.MSG_DONTWAIT)

    def _spawn(self, orders: Orders) -> "subprocess.Popen[bytes]":
        storage.make_folder(os.path.dirname(self._workspace))
        storage.write_atomically(f"{storage.make_folder(self._workspace)}/{_BOOT}", linux.boot_id().encode())
        with ExitStack() as stack:
            listener = stack.enter_context(
                storage.listen(f"{self._workspace}/{SOCKET}", socket.SOCK_SEQPACKET)
            )
            # The orders hold the job's secrets, so they touch no disk.
            given = stack.enter_context(open(os.memfd_create("orders"), "w+b"))
            given.write(msgspec.json.encode(orders))
            given.seek(0)
            logs = [
                stack.enter_context(open(f"{self._workspace}/{name}", "ab")) for name in ("stdout", "stderr")
            ]
            fds = [listener.fileno(), *(file.fileno() for file in (given, *logs))]
            return self._spares.start(fds, stderr=fds[-1])

    def _hear(self, message: bytes) -> None:
        with suppress(msgspec.DecodeError):
            status = msgspec.json.decode(message, type=TaskStatus)
            if not self._has_ended:
                self._has_begun, self._has_ended = True, status.state in TERMINAL_STATES
                self._tell(status)

    def _hear_the_file(self) -> None:
        with suppress(OSError), open(f"{self._workspace}/{STATUSES}", "rb") as file:
            for line in file:
                self._hear(line)

    def _messages(self) -> Iterator[bytes]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            try:
                with storage.short_path(f"{self._workspace}/{SOCKET}") as path:
                    connection.connect(path)
                with self._turn:
                    self._connection = connection
                    self._send_halt()
                self._hear_the_file()
                yield from iter(lambda: connection.recv(LARGEST_MESSAGE), b"")
            except (FileNotFoundError, ConnectionError):
                pass
            finally:
                with self._turn:
                    self._connection = None

    def _last_status(self, problem: str | None) -> TaskStatus:
        """Words the end of a task whose supervisor has gone without one."""
        if not self._has_begun:
            said = "".join(storage.read_text(f"{self._workspace}/stderr").strip().splitlines()[-1:])
            why = problem or said or "the scheduler ended just then"
            return statuses.status(Id(self._id), "TASK_DROPPED", f"its supervisor did not start: {why}")
        labels: dict[str, object] = {"cause": Cause.HOST, "exit_code": EXIT_LAUNCH_FAILED}
        if storage.read_text(f"{self._workspace}/{_BOOT}") != linux.boot_id():
            message, labels["shutdown"] = "the host was restarted", "true"
        else:
            message = f"its supervisor ended with no word. {LOOK_IN_DMESG}"
        return statuses.status(Id(self._id), "TASK_FAILED", message, labels=labels)

    def _live(self, orders: Orders | None) -> None:
        child, problem = None, None
        try:
            child = orders and self._spawn(orders)
        except (OSError, ValueError) as error:
            problem = as_failure(error, "start it").problem
        is_over = False
        while not is_over:
            # Any other error, such as a lack of descriptors, says nothing of the supervisor.
            with suppress(OSError):
                for message in self._messages():
                    self._hear(message)
                is_over = True
            if not is_over:
                threading.Event().wait(1)
        self._hear_the_file()
        if not self._has_ended:
            self._tell(self._last_status(problem))
        if child:
            child.wait()
