"""Serves each connection in threads of its own, so that a slow or malformed caller holds up nobody else.

What one user can make the scheduler hold is limited: connections, requests under way, and their sizes.
"""

import os
import re
import socket
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from executor import __version__
from executor.scheduler import protocol
from executor.scheduler.protocol import AboutJob, Asking, Refusal
from executor.scheduler.server import finding, listing
from executor.scheduler.server.admission import Admission
from executor.scheduler.server.core import Core, no_such_job
from executor.scheduler.server.job_requests import JobRequests, remove_job
from executor.scheduler.server.reading import Reading
from executor.scheduler.server.settings import Settings
from executor.scheduler.server.trust import Caller
from executor.scheduler.server.uploads import Upload
from executor.scheduler.store.records import StoredJob
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid, as_failure, brief

_CONNECTIONS_FOR_EACH_USER, _REQUESTS_FOR_EACH_USER, _LOOKS_FOR_EACH_CONNECTION = 256, 32, 4
_SEND_SECONDS = 30
_ACCEPT_PAUSE = 0.2


class Server:
    """Accepts connections, and counts what each user has under way."""

    def __init__(self, core: Core, settings: Settings, leave: Callable[[], None]) -> None:
        self.core, self.settings, self.leave = core, settings, leave
        self.notices: dict[str, Failure] = {}
        """Why each job of an older gpuexec has not been taken over, by the job's id."""
        self._turn, self._open = threading.Lock(), Counter[int]()
        self._slots = defaultdict[int, threading.Semaphore](
            lambda: threading.Semaphore(_REQUESTS_FOR_EACH_USER)
        )
        self.has_served = self._is_closed = False

    def close_if_idle(self) -> bool:
        """Refuses all further connections if there is none now, and returns whether it has."""
        with self._turn:
            self._is_closed = not self._open.total()
            return self._is_closed

    @property
    def is_idle(self) -> bool:
        return not self._open.total()

    def listen(self, listener: socket.socket) -> None:
        def accept() -> None:
            while True:
                try:
                    self.serve(listener.accept()[0])
                except (OSError, RuntimeError):
                    threading.Event().wait(_ACCEPT_PAUSE)

        listener.setblocking(True)
        threading.Thread(target=accept, daemon=True).start()

    def serve(self, connection: socket.socket, as_submitter_of: StoredJob | None = None) -> None:
        threading.Thread(target=self._attend, args=[connection, as_submitter_of], daemon=True).start()

    def _attend(self, connection: socket.socket, stored: StoredJob | None) -> None:
        with connection:
            caller = Caller(stored.account, stored.submitter) if stored else Caller.of(connection)
            with self._turn:
                is_over_limit = self._open[uid := caller.account.uid] >= _CONNECTIONS_FOR_EACH_USER
                if self._is_closed or (is_over_limit and not (caller.is_privileged or stored)):
                    return
                self._open[uid], self.has_served = self._open[uid] + 1, True
                is_limited = not (caller.is_privileged or stored)
                slots = self._slots[uid] if is_limited else threading.Semaphore(_REQUESTS_FOR_EACH_USER)
            try:
                _Connection(self, connection, caller, slots).run()
            finally:
                with self._turn:
                    self._open[uid] -= 1


class _Connection:
    def __init__(
        self, server: Server, connection: socket.socket, caller: Caller, slots: threading.Semaphore
    ) -> None:
        self._server, self._core, self._socket, self._caller = server, server.core, connection, caller
        self._slots, self._looks = slots, threading.Semaphore(_LOOKS_FOR_EACH_CONNECTION)
        self._sending, self._login = threading.Lock(), server.settings.login
        self._reading, self._upload = Reading(server.core), Upload(server.core.state_dir)
        self._last_job: StoredJob | None = None
        # A caller that does not read its answers is dropped after this long.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_SECONDS.to_bytes(16, "little"))

    def run(self) -> None:
        try:
            with self._socket.makefile("rb") as reader, suppress(OSError, EOFError, RuntimeError):
                # A connection that says nothing takes up none of its user's requests.
                while reader.peek(1):
                    self._take_request(reader.read)
        finally:
            self._reading.close()
            self._upload.discard()

    def _take_request(self, read: Callable[[int], bytes]) -> None:
        held: threading.Semaphore | None = self._slots
        self._slots.acquire()
        try:
            try:
                asking = msgspec.msgpack.decode(
                    protocol.read_frame(read, protocol.LARGEST_REQUEST), type=Asking
                )
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                self._reply(
                    0, Refusal.of(Invalid(f"the request is malformed: {error}", "", EXIT_USAGE)), None
                )
                raise EOFError from error
            try:
                request = msgspec.msgpack.decode(asking.request, type=protocol.AnyRequest)
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                problem = f"the scheduler, of gpuexec {__version__}, cannot read that: {brief(str(error))}"
                self._reply(
                    asking.number, Refusal.of(Invalid(problem, "Use the same version.", EXIT_USAGE)), None
                )
                return
            if isinstance(request, protocol.Look):
                # A look only waits, so it is counted apart, and many commands can follow jobs at once.
                self._slots.release()
                (held := self._looks).acquire()
            threading.Thread(target=self._answer, args=[asking.number, request, held], daemon=True).start()
            held = None
        finally:
            if held:
                held.release()

    def _reply(self, number: int, refusal: Refusal | None, answer: object) -> None:
        with self._sending:
            try:
                if isinstance(answer, socket.socket):
                    with answer:
                        socket.send_fds(
                            self._socket, [protocol.framed(number, None, None)], [answer.fileno()]
                        )
                else:
                    self._socket.sendall(protocol.framed(number, refusal, answer))
            except OSError:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)

    def _answer(self, number: int, request: protocol.Request, held: threading.Semaphore) -> None:
        try:
            self._reply(number, None, self._result_of(request))
        except Exception as error:
            if (failure := as_failure(error, "answer the request")) is not error:
                log.trace("answer the request", error)
            self._reply(number, Refusal.of(failure), None)
        finally:
            held.release()

    def _job(self, job_id: str) -> StoredJob:
        """Returns a job that the caller may read and stop. Any other is answered as one that is not there."""
        if (stored := self._last_job) is None or stored.id != job_id:
            row = self._core.database.job(job_id)
            if row is None or self._caller.only_uid not in (None, row.stored.account.uid):
                raise no_such_job(brief(job_id, 80))
            self._last_job = stored = row.stored
        return stored

    def _welcome(self, hello: protocol.Hello) -> protocol.Welcome:
        core, settings, caller = self._core, self._server.settings, self._caller
        if caller.is_privileged and hello.login.principal:
            self._login = hello.login
            core.ask(partial(core.take_login, hello.login))
        master = settings.usual(core.config).master if settings.is_teams else None
        notices = list(map(str, self._server.notices.values())) if caller.is_privileged else []
        facts = __version__, os.getpid(), caller.account.uid, settings.is_teams, caller.is_privileged
        return protocol.Welcome(*facts, master, notices)

    def _submit(self, request: protocol.Submit) -> StoredJob:
        core = self._core
        stored = Admission(core, self._server.settings, self._caller, self._login, request).run(self._upload)
        self._upload.discard()
        for job_id in core.database.dispensable(self._caller.account.uid, core.config.history):
            with suppress(Failure):
                remove_job(core, job_id)
        return stored

    def _result_of(self, request: protocol.Request) -> object:
        core, caller = self._core, self._caller
        match request:
            case protocol.Hello():
                return self._welcome(request)
            case protocol.Leave():
                if self._server.settings.is_teams or not caller.is_privileged:
                    raise Failure("the team's scheduler is running", "Stop it with `systemctl`, or SIGTERM.")
                self._server.leave()
                return None
            case protocol.SendCode():
                self._upload.add(request.offset, request.data)
                return None
            case protocol.Submit():
                return self._submit(request)
            case protocol.Find():
                return finding.chosen(finding.candidates(core.database, caller, request.text), request.text)
            case protocol.ListJobs():
                uid = caller.account.uid if request.only_own else caller.only_uid
                return listing.jobs(core, uid, ended_too=request.ended_too)
            case protocol.ListQueue():
                return listing.queue(core)
            case protocol.ListShares():
                return listing.shares(core, None if caller.is_privileged else caller.name)
            case protocol.ListUsage():
                return listing.ledger(core, caller.only_uid, request.since, request.after)
            case protocol.ReadOn():
                return self._reading.read_on(request)
            case protocol.ReadFile():
                return self._reading.read(self._job(request.job), request, self._login)
        assert isinstance(request, AboutJob)
        method = re.sub("(?<=.)(?=[A-Z])", "_", type(request).__name__).lower()
        return getattr(JobRequests(core, caller, self._login, self._job(request.job)), method)(request)
