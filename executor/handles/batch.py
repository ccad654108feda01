"""Acts on several tasks or jobs at once. A failure is reported, and the others are still acted on."""

from collections.abc import Callable, Sequence

from executor.handles.contract import Handle
from executor.handles.lookup import find
from executor.results.delivery import ResultsMissing
from executor.scheduler.whereabouts import Where
from isolators.base import log
from isolators.errors import Failure, one_line


class Batch:
    """The tasks and jobs that a command was given. One for which a step has failed is left out of later
    steps."""

    def __init__(self, names: Sequence[str], where: Where) -> None:
        self.exit_code, self._handles = 0, dict[str, Handle]()
        for name in names:
            try:
                self._handles[name] = find(name, where)
            except Failure as failure:
                self._report(failure)

    def _report(self, failure: Failure) -> None:
        log.error("%s", failure)
        self.exit_code = self.exit_code or failure.exit_code

    def do(self, action: Callable[[Handle], object]) -> None:
        for name, handle in list(self._handles.items()):
            try:
                action(handle)
            except Failure as failure:
                self._report(failure)
                del self._handles[name]

    def stop(self, grace: float | None, *, needs_results: bool = True) -> None:
        """Asks all to stop, and then waits for each. A task or job that has ended already is no error.

        Without `needs_results`, results that fail to come are no error either."""

        def ask(handle: Handle) -> None:
            if not handle.has_ended:
                handle.ask_to_stop(grace)

        def wait(handle: Handle) -> None:
            try:
                handle.await_stop()
            except ResultsMissing:
                if needs_results:
                    raise

        self.do(ask)
        self.do(wait)

    def print_names(self) -> None:
        for name in self._handles:
            print(one_line(name))
