"""The supervisor's side of the launch: forks the launcher, and passes on its report or its failure."""

from collections.abc import Callable

from msgspec.structs import replace

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.supervisor.first_streams import FirstStreams
from executor.supervisor.guard import Lifeline, LockSocket
from executor.supervisor.registration import Registration
from executor.supervisor.streams import Streams
from isolators.base.child import Send, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure


class LauncherChild:
    """The supervisor's handle on the launcher, the child process that sets the container up."""

    def __init__(
        self,
        loop: Loop,
        request: TaskRequest,
        config: Config,
        registration: Registration,
        streams: Streams,
        tell: Callable[[Launched | Outcome], None],
    ) -> None:
        self._tell, self._starts = tell, request.starts
        self.lifeline = Lifeline()
        self.first_streams = FirstStreams(streams, request, registration.record.scratch)
        request = replace(request, first_streams=self.first_streams.given)
        self._lock_socket = LockSocket() if request.job.resume else None
        lock_socket = self._lock_socket.far_end if self._lock_socket else None

        def work(send: Send) -> None:
            from executor.launch.launcher import launch

            launch(request, config, registration.record, self.lifeline.far_end, lock_socket, send)

        kept = self.lifeline.far_end, registration.lock, lock_socket, *self.first_streams.given
        self.child = WatchedChild(
            loop,
            work,
            "launch the task",
            Launched,
            on_messages=lambda reports: tell(reports[0]),
            on_end=self._ended,
            keep=[fd for fd in kept if fd is not None],
        )
        self.lifeline.handed_over()

    def _ended(self, failure: Failure | None) -> None:
        """Reports a launcher that has ended with no container. A launcher that makes one is killed first."""
        if failure:
            self._tell(Outcome.of(failure))
        elif not self._starts:
            self._tell(Outcome(Cause.TASK, 0, "nothing was run"))
        else:
            self._tell(Outcome.of(Failure("the launch ended with no word", LOOK_IN_DMESG)))

    def close_sockets(self) -> None:
        """Closes what had to last as long as the task: its lifeline, and the lock on its resume folder."""
        self.lifeline.close()
        self.first_streams.close()
        if self._lock_socket:
            self._lock_socket.close()
