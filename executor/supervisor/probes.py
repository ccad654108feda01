"""Asks a task over the network or by a command, with a time limit, and without blocking the loop."""

import os
import signal
import socket
from collections.abc import Callable
from typing import Protocol

from executor.backends.container import Container
from executor.job.keys.program import argv_of
from executor.job.keys.supervision import HealthCheck
from executor.supervisor.streams import Relay
from isolators.base import linux
from isolators.base.child import Message, Send, TimeIsUp, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import Failure

_HOST = "127.0.0.1"
_MAX_BODY = 4096
_MAX_REDIRECTS = 10


class Answer(Message):
    """The result of one check."""

    ok: bool
    text: str
    value: int | None = None
    """The exit code or the HTTP status; for TCP, whether it connected."""


def _http(method: str, url: str) -> tuple[int, str]:
    import http.client
    import ssl
    from urllib.parse import urljoin, urlsplit

    for _ in range(_MAX_REDIRECTS):
        parts = urlsplit(url)
        connection = http.client.HTTPConnection(_HOST, parts.port)
        if parts.scheme == "https":
            # As in Mesos, the certificate is not checked: a task's is not made out to 127.0.0.1.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            connection = http.client.HTTPSConnection(_HOST, parts.port, context=context)
        connection.request(
            method, parts._replace(scheme="", netloc="").geturl() or "/", b"" if method == "POST" else None
        )
        response = connection.getresponse()
        url = urljoin(url, location := response.getheader("Location", ""))
        # The task must not steer root's requests to other hosts.
        if not (300 <= response.status < 400 and location and urlsplit(url).hostname in (_HOST, "localhost")):
            return response.status, response.read(_MAX_BODY).decode(errors="replace").strip()
    raise OSError("it redirects for ever")


def check_port(check: HealthCheck, port: int, masked: Callable[[str, slice], str]) -> Answer:
    if check.http is None:
        socket.create_connection((_HOST, port)).close()
        return Answer(True, "it connected", 1)
    status, body = _http("GET", f"{'https' if check.https else 'http'}://{_HOST}:{port}{check.http}")
    if status != check.expected_status if check.expected_status else not 200 <= status < 400:
        return Answer(False, f"GET {check.http} gave {status}", status)
    is_expected = not check.expected_body or body.lower() == check.expected_body.lower()
    return Answer(is_expected, f"GET {check.http} gave {masked(body, slice(80))!r}", status)


def post(port: int, path: str) -> Answer:
    """Makes one of a job's `lifecycle` calls. Any HTTP reply counts as success."""
    return Answer(True, "it replied", _http("POST", f"http://{_HOST}:{port}{path}")[0])


class Probe(Protocol):
    """One check of a task that is under way. It calls back once, unless it is cancelled."""

    def cancel(self) -> None: ...


def _no_answer(timeout: float) -> Answer:
    return Answer(False, f"no answer came within {timeout:g} s")


class _CommandProbe:
    """Runs a check's command in the container, and kills the command at the check's timeout.

    The answer of a check that fails has the last of the command's output."""

    def __init__(
        self,
        loop: Loop,
        container: Container,
        check: HealthCheck,
        masked: Callable[[str, slice], str],
        on_answer: Callable[[Answer], None],
    ) -> None:
        self._masked, self._on_answer, self._is_over = masked, on_answer, False
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        self._output = Relay(loop, reader, None)
        with open(writer, "wb"), open(os.devnull, "rb") as null:
            stdio = null.fileno(), writer, writer
            self._process = container.spawn(argv_of(check.command or ()), stdio, self._exited)
        self._timer = loop.after(check.timeout, lambda: self._answer(_no_answer(check.timeout)))

    def _exited(self, code: int) -> None:
        text = self._process.error or f"its command exited with status {code}"
        self._answer(Answer(code == 0, text, code if code >= 0 else None))

    def _answer(self, answer: Answer) -> None:
        if self._is_over:
            return
        self._output.drain()
        self.cancel()
        if not answer.ok and (said := self._masked(*self._output.tail()).strip()):
            answer = Answer(False, f"{answer.text}, after printing {said!r}", answer.value)
        self._on_answer(answer)

    def cancel(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._timer.cancel()
            self._output.close()
            self._process.signal(signal.SIGKILL)


def ask(
    loop: Loop,
    container: Container,
    question: Callable[[], Answer],
    timeout: float,
    on_answer: Callable[[Answer], None],
    unreachable_value: int | None = None,
) -> Probe:
    """Calls `question` in a child that is on the task's network."""
    launched = container.launched

    def work(send: Send) -> None:
        if launched.has_own_network:
            names = ["net"] if os.geteuid() == 0 else ["user", "net"]
            for fd in [os.open(f"/proc/{launched.pid}/ns/{name}", os.O_RDONLY) for name in names]:
                linux.setns(fd)
        try:
            send(question())
        except OSError as error:
            send(Answer(False, error.strerror or str(error), unreachable_value))
        # http.client has many kinds of error. Each is only a failed check, and may quote a secret.
        except Exception as error:
            send(Answer(False, f"its answer is not HTTP ({type(error).__name__})", unreachable_value))

    def ended(result: Answer | Failure | None) -> None:
        if isinstance(result, Answer):
            on_answer(result)
        elif isinstance(result, TimeIsUp):
            on_answer(_no_answer(timeout))
        else:
            on_answer(Answer(False, str(result) if result else "the check was killed"))

    return WatchedChild(loop, work, "ask the task", Answer, on_end=ended, limit=timeout)


class Checker:
    """Repeats a check. The interval runs from the end of one probe to the start of the next."""

    def __init__(
        self,
        loop: Loop,
        container: Container,
        check: HealthCheck,
        question: Callable[[], Answer] | None,
        masked: Callable[[str, slice], str],
        is_snoozed: Callable[[], bool],
        on_answer: Callable[[Answer], None],
    ) -> None:
        """With no `question` to ask over the network, the checker runs the check's command."""
        self._loop, self._container, self._check, self._question = loop, container, check, question
        self._masked, self._is_snoozed, self._on_answer = masked, is_snoozed, on_answer
        self._probe: Probe | None = None
        self._timer = loop.after(check.delay, self._begin)

    def _begin(self) -> None:
        if self._is_snoozed():
            self._answered(Answer(True, "it is snoozed"))
            return
        loop, container, check = self._loop, self._container, self._check
        if self._question is None:
            self._probe = _CommandProbe(loop, container, check, self._masked, self._answered)
        else:
            unreachable_value = None if check.http else 0
            self._probe = ask(
                loop, container, self._question, check.timeout, self._answered, unreachable_value
            )

    def _answered(self, answer: Answer) -> None:
        self._timer = self._loop.after(self._check.interval, self._begin)
        self._on_answer(answer)

    def close(self) -> None:
        self._timer.cancel()
        if self._probe:
            self._probe.cancel()
