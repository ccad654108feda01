"""Calls to Docker, each with a time limit and one kind of error. A supervisor calls it only in children."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
from docker.errors import APIError, DockerException, NotFound
from requests import RequestException
from urllib3.exceptions import HTTPError

from isolators.errors import Failure, printable

TASK_LABEL, STATE_LABEL = "gpuexec.task", "gpuexec.state"
LOOK_IN_ITS_LOG = "Look in the Docker daemon's log."

_CONFLICT = 409


class _Stalled(BaseException):
    """Raised by the alarm when the daemon is silent. It is not an Exception, because the SDK would wrap
    that."""


def _stalled(*_: object) -> None:
    raise _Stalled


def _first_cause(error: BaseException) -> str:
    while earlier := error.__cause__ or error.__context__:
        error = earlier
    return getattr(error, "strerror", None) or str(error)


class Engine:
    """A connection to the Docker daemon that gives up when the daemon is silent for too long."""

    def __init__(self, socket: str, timeout: float) -> None:
        self.socket, self.timeout = socket, timeout
        signal.signal(signal.SIGALRM, _stalled)
        with self.doing("give its version"):
            self.api = docker.APIClient(f"unix://{socket}", version="auto", timeout=None)

    def made_progress(self) -> None:
        """Starts the time limit again."""
        signal.setitimer(signal.ITIMER_REAL, self.timeout)

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        """Puts a time limit on a block of calls, and turns their errors into Failure.

        The SDK's own time limit does not cover pulls, imports or waits, so an alarm sets the limit for every
        call."""
        self.made_progress()
        try:
            yield
        except _Stalled:
            raise Failure(
                f"Docker did not {what} within {self.timeout:g} s",
                "Check the daemon, or raise runtime.docker_timeout in the config.",
            ) from None
        except APIError as error:
            raise Failure(
                f"Docker cannot {what}: {printable(str(error.explanation))}", LOOK_IN_ITS_LOG
            ) from error
        except (DockerException, RequestException, HTTPError) as error:
            raise Failure(
                f"cannot reach Docker at {self.socket}: {_first_cause(error)}",
                "Start it, or correct runtime.docker_socket in the config.",
            ) from error
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def check_event(self, event: dict[str, Any] | str, what: str) -> None:
        """Raises if an event of a pull or an import is an error. Docker reports those inside a reply that
        began as a success."""
        self.made_progress()
        if problem := (json.loads(event) if isinstance(event, str) else event).get("error"):
            raise Failure(f"Docker cannot {what}: {printable(problem)}", LOOK_IN_ITS_LOG)

    def image(self, name: str) -> dict[str, Any] | None:
        with self.doing("look for the image"):
            try:
                return dict(self.api.inspect_image(name))
            except NotFound:
                return None

    def remove(self, container_id: str) -> None:
        """Removes a container, and returns once the container is gone, whoever removed it."""
        with self.doing("remove the container"):
            try:
                try:
                    self.api.remove_container(container_id, v=True, force=True)
                except APIError as error:
                    if error.status_code != _CONFLICT:
                        raise
                    result = self.api.wait(container_id, condition="removed")
                    if problem := (result.get("Error") or {}).get("Message"):
                        raise Failure(
                            f"Docker cannot remove the container: {problem}", LOOK_IN_ITS_LOG
                        ) from error
            except NotFound:
                pass
