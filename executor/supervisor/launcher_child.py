"""The supervisor's side of the launch: forks the launcher, and passes on the one thing that it says."""

from collections.abc import Callable
from contextlib import ExitStack

from executor.backends.launched import Launched
from executor.config import Config
from executor.job.request import Outcome, TaskRequest
from executor.supervisor.guard import Keepsake, Lifeline
from executor.supervisor.registration import Registration
from isolators.base.child import Child, Send
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure


class LauncherChild:
    """The supervisor's handle on the launcher, the child process that sets the container up.

    Closing it kills the launcher, whatever that is doing.
    """

    def __init__(
        self,
        loop: Loop,
        request: TaskRequest,
        config: Config,
        registration: Registration,
        tell: Callable[[Launched | Outcome], None],
    ) -> None:
        self._tell, self._is_dry_run, self._held = tell, request.dry_run, ExitStack()
        self.lifeline = Lifeline()
        self._keepsake = Keepsake() if request.job.resume else None
        keepsake = self._keepsake.far_end if self._keepsake else None

        def work(send: Send) -> None:
            from executor.launch.launcher import launch

            launch(request, config, registration.record, self.lifeline.far_end, keepsake, send)

        kept = [fd for fd in (self.lifeline.far_end, registration.lock, keepsake) if fd is not None]
        self._child = self._held.enter_context(Child(work, "launch the task", Launched, kept))
        self.pid = self._child.pid
        self.lifeline.handed_over()
        loop.watch(self._child.fd, self._hear)
        self._held.callback(loop.unwatch, self._child.fd)

    def _hear(self) -> None:
        news: Launched | Outcome | None
        try:
            news = next(self._child.read(), None)
        except Failure as failure:
            news = Outcome.of(failure)
        except EOFError:
            killed = Outcome.of(Failure("the launch ended with no word", LOOK_IN_DMESG))
            news = Outcome(Cause.TASK, 0, "nothing was run") if self._is_dry_run else killed
        if news:
            self._tell(news)

    def let_go(self) -> None:
        """Closes what had to last as long as the task: its lifeline, and the lock on its resume folder."""
        self.lifeline.close()
        if self._keepsake:
            self._keepsake.close()

    def close(self) -> None:
        self._held.close()
