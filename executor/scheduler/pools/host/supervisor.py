"""The process that supervises one of the scheduler's tasks on its own host, as an executor does on an agent.

It is started before it has a task. Its standard input is a socket, which brings it four descriptors: a
listening socket, its orders, and its standard output and error. It adds each
status to the file `statuses`, and sends it to whichever scheduler is connected. So it needs no scheduler, and
the next one finds all that has happened.
"""

import os
import signal
import socket
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import msgspec

from executor import documents
from executor.config import load_config
from executor.job import templates
from executor.job.checkpoint import Checkpoint
from executor.job.model import Job
from executor.job.owner import Owner
from executor.job.request import Confinement, Outcome, TaskRequest, Workspace
from executor.mesos import statuses, wire
from executor.mesos.mesos_task import MesosTask
from executor.mesos.task_info import RESUME_WAIT, ParsedTask
from executor.results.folder import open_to_owner
from executor.scheduler.pools.host.read_ahead import read_ahead
from executor.state.history import LOG_FILE
from executor.supervisor.streams import Streams
from isolators.base import log, process
from isolators.base.child import wait_readable
from isolators.base.host_view import HostView
from isolators.base.loop import Loop
from isolators.base.units import LONGEST_SECONDS
from isolators.edits import User
from isolators.errors import as_failure, blamed_on_the_host
from isolators.filesystem import SANDBOX_PATH

STATUSES, SOCKET = "statuses", "socket"
LARGEST_MESSAGE = 1 << 16
RELEASED = "released"
"""The label of the status which says that the task has succeeded, and that only its files remain to list."""


class Orders(msgspec.Struct, kw_only=True):
    """What the supervisor is to run. An older scheduler may start it, so a new field needs a default."""

    task_id: str
    local_id: str
    """The task's id in the state folder."""
    state_dir: str
    workspace: str
    job: dict[str, Any]
    owner: Owner
    ports: dict[str, int]
    config: list[str]
    path: str | None = None
    visible_gpus: list[str] | None = None
    """The UUIDs of the only GPUs that suit the job, or None if all do."""
    checkpoint: Checkpoint | None = None
    code_archive: str | None = None
    only_fetches: bool = False
    submitter: User | None = None
    """Is set if the job must have no more rights than this user."""


class Halt(msgspec.Struct):
    """The scheduler's one message, which stops the task."""

    grace: float | None


def _request(orders: Orders) -> TaskRequest:
    job = templates.for_task(documents.convert(orders.job, Job, "the job"), orders.ports, orders.task_id)
    confinement = Confinement(
        open_paths=[orders.workspace],
        view=HostView({}),
        checks_user=True,
        submitter=orders.submitter,
        stays_in_cgroups=False,
    )
    return TaskRequest(
        id=orders.local_id,
        job=job,
        holder=f"{orders.task_id} of {orders.owner.user}",
        state_dir=orders.state_dir,
        external_id=orders.task_id,
        owner=orders.owner,
        ports=orders.ports,
        labels=orders.owner.labels,
        workspace=Workspace(orders.workspace, orders.workspace),
        confinement=confinement if orders.submitter else None,
        code_archive=orders.code_archive,
        sandbox_path=SANDBOX_PATH,
        starts_in_sandbox=True,
        has_output=True,
        checkpoint=orders.checkpoint,
        resume_wait=RESUME_WAIT,
        base_env={"MESOS_SANDBOX": SANDBOX_PATH}
        | ({"PATH": orders.path} if orders.path and not job.image else {}),
        checks_command=not job.processes,
        # The scheduler has counted the GPUs as free. If a `run` was quicker, the task is next after it.
        wait=LONGEST_SECONDS,
        config_flags=orders.config,
        only_fetches=orders.only_fetches,
    )


class _QueuedTask(MesosTask):
    """Also tells the scheduler when the next task may have the GPUs, which Mesos has no way to be told."""

    def task_released(self) -> None:
        self._send(statuses.status(self.info.task_id, "TASK_RUNNING", labels={RELEASED: "true"}))


class _Supervisor:
    def __init__(self, orders: Orders, listener: socket.socket) -> None:
        self._orders, self._listener, self._loop = orders, listener, Loop()
        self._file = os.open(f"{orders.workspace}/{STATUSES}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._streams, self._last = Streams(self._loop), b""
        self._schedulers: list[socket.socket] = []
        self._task: MesosTask | None = None

    def _report(self, status: wire.TaskStatus) -> None:
        self._last = msgspec.json.encode(status)
        with suppress(OSError):
            # The first line end keeps this status apart from one that a full disk has cut short.
            os.write(self._file, b"\n%b\n" % self._last)
            if status.state in wire.TERMINAL_STATES:
                os.fdatasync(self._file)
        for scheduler in self._schedulers:
            with suppress(OSError):
                scheduler.send(self._last)

    def _accept(self) -> None:
        with suppress(OSError):
            (scheduler := self._listener.accept()[0]).setblocking(False)
            self._schedulers.append(scheduler)
            self._loop.watch(scheduler.fileno(), partial(self._obey, scheduler))
            scheduler.send(self._last)

    def _obey(self, scheduler: socket.socket) -> None:
        message = b""
        with suppress(OSError):
            message = scheduler.recv(LARGEST_MESSAGE)
        if not message:
            self._loop.unwatch(scheduler.fileno())
            self._schedulers.remove(scheduler)
            scheduler.close()
        elif self._task:
            self._task.stop("the scheduler stopped the task", msgspec.json.decode(message, type=Halt).grace)

    def _on_signal(self, number: int) -> None:
        if self._task:
            why = f"its supervisor got {signal.Signals(number).name}, as when the host shuts down"
            self._task.stop(why, by_shutdown=True)

    def _supervise(self, task: MesosTask) -> None:
        self._loop.watch(self._listener.fileno(), self._accept)
        signals = signal.SIGTERM, signal.SIGINT, signal.SIGHUP
        with self._loop.handling_signals(signals, self._on_signal), log.shown_by(self._streams.show):
            try:
                task.task.start()
                self._loop.run()
            except Exception as error:
                task.task.abort(error)
                if task.outcome is None:
                    self._loop.run()
        self._streams.drain()
        self._streams.close(is_patient=True)
        if os.geteuid() != 0:
            # The list has the files' true modes, and a scheduler without root must be able to read them.
            open_to_owner(self._orders.workspace)

    def run(self) -> None:
        info = wire.TaskInfo(task_id=wire.Id(self._orders.task_id))
        self._report(statuses.starting(info.task_id))
        try:
            log.add_file(f"{self._orders.workspace}/{LOG_FILE}")
            with blamed_on_the_host():
                config = load_config(self._orders.config)
            parsed = ParsedTask(_request(self._orders), config)
            self._task = task = _QueuedTask(
                self._loop, self._streams, info, parsed, {}, self._report, self._loop.stop, says_killing=False
            )
        except Exception as error:
            outcome = Outcome.of(as_failure(error, "read the task"))
            self._report(statuses.terminal(info.task_id, outcome, had_started=False, succeeded=False))
            self._accept()
            return
        try:
            self._supervise(task)
            task.report_end()
        finally:
            task.task.discard()


def main() -> NoReturn:
    process.begin()
    read_ahead(until=lambda: wait_readable(0, 0))
    with socket.socket(fileno=os.dup(0)) as scheduler:
        fds = socket.recv_fds(scheduler, 1, 4)[1]
    if not fds:
        process.end(0)
    listening, given, stdout, stderr = fds
    for number, fd in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(fd, number)
        os.close(fd)
    (listener := socket.socket(fileno=listening)).set_inheritable(False)
    listener.setblocking(False)
    with open(given, "rb") as file:
        orders = msgspec.json.decode(file.read(), type=Orders)
    if orders.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(orders.visible_gpus)
    _Supervisor(orders, listener).run()
    process.end(0)


if __name__ == "__main__":
    main()
