"""Gets an ended task's files to its user. Work that can take long runs in a child."""

import math
import os
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from executor.job.request import KEPT_FOLDER, Kept, Outcome, TaskRequest
from executor.results import gathering, holdings, written
from executor.results.delivery import TaskOutput, become_owner_of_own_files
from executor.results.tally import TooMuch
from executor.results.written import ROOT_FOLDER
from executor.state.records import TaskRecord
from isolators.base import log
from isolators.base.child import Message, Send, TimeIsUp, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import LOOK_IN_DMESG, Cause, Failure, step

# Small results are copied into their list, up to this much, unless that could pass a disk limit.
_ROOM_IN_A_LIST = 256 << 20
# A stop that has used up all of its time still leaves this for the files of a small task.
_LEAST_SECONDS = 0.5


class _Done(Message):
    kept: Kept | None = None


def _with_failed_handover(outcome: Outcome, failure: Failure) -> Outcome:
    """Fails a task that had succeeded, because its files are not where its user was promised them.

    A task that had failed already keeps its own outcome, and the failure is only logged."""
    if outcome.exit_code:
        log.error("%s", failure)
        return outcome
    cause = Cause.KILLED if outcome.cause is Cause.KILLED else Cause.HOST
    return replace(
        outcome, cause=cause, exit_code=failure.exit_code, summary=failure.problem, remedy=failure.remedy
    )


class Handover:
    """Keeps what an ended task wrote, and then delivers its results or lists its files.

    It is made before the task starts, so that everything it needs has been imported by then. Its generators
    give the loop back with each `yield`, and call `wake` when they should be resumed."""

    def __init__(
        self, loop: Loop, request: TaskRequest, record: TaskRecord, wake: Callable[[], None]
    ) -> None:
        self._loop, self._request, self._record, self._wake = loop, request, record, wake
        self._deadline, self._least_deadline = math.inf, 0.0
        self._child: WatchedChild | None = None
        self._output = TaskOutput(request.state_dir, record.id)
        if request.output:
            self._output.promise(request.output)
        self._write_list = None
        if request.workspace and request.keeps_files:
            from executor.results.list_writer import write_list

            self._write_list = write_list

    def hurry(self, seconds: float) -> None:
        """Limits the time left for the handover, for a stop that has a time limit. Nothing else does."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)
        self._limit_the_child()

    def _limit_the_child(self) -> None:
        if self._child:
            self._child.set_limit(max(self._deadline, self._least_deadline) - time.monotonic())

    def _in_a_child(
        self, work: Callable[[], Kept | None], doing: str
    ) -> Generator[None, object, Kept | None]:
        def serve(send: Send) -> None:
            send(_Done(work()))

        self._least_deadline = time.monotonic() + _LEAST_SECONDS
        with step(doing):
            self._child = WatchedChild(self._loop, serve, doing, _Done)
        self._limit_the_child()
        result: _Done | Failure | None = yield from self._child.result(self._wake)
        if isinstance(result, TimeIsUp):
            raise Failure(f"the task was stopped with no time to {doing}", "")
        if isinstance(result, Failure):
            raise result
        if result is None:
            raise Failure(f"cannot {doing}: that ended with no word", LOOK_IN_DMESG)
        return result.kept

    def keep_root(self, outcome: Outcome) -> Generator[None, object, Outcome]:
        """Moves what the task wrote in its root out of the way of the clean-up.

        On one filesystem that takes a rename. A copy, or a wait for the folder's lock, takes a child."""
        task = self._request.state_dir, self._record.id
        try:
            if not gathering.gather_at_once(*task):
                yield from self._in_a_child(partial(gathering.gather, *task), "keep what the task wrote")
        except Failure as failure:
            return _with_failed_handover(outcome, failure)
        return outcome

    def hand_over(self, outcome: Outcome, *, has_run: bool) -> Generator[None, object, Outcome]:
        """Copies the results to the folder that was named for them, or lists all files for a client."""
        if folder := self._request.output:
            try:
                yield from self._in_a_child(partial(self._output.deliver, folder), "copy its results")
            except Failure as failure:
                return _with_failed_handover(outcome, Failure(failure.problem, self._output.remedy))
        elif self._write_list and has_run:
            try:
                # A few small files take less time than a fork. Without root, reading them takes a child.
                with step(doing := "list its files"), suppress(TooMuch):
                    if os.geteuid() == 0:
                        return replace(outcome, kept=self._list(is_brief=True))
                return replace(outcome, kept=(yield from self._in_a_child(self._list, doing)))
            except Failure as failure:
                log.warning("%s", failure)
                return replace(outcome, kept=Kept())
        return outcome

    def _list(self, *, is_brief: bool = False) -> Kept:
        request, sandbox = self._request, self._record.sandbox
        assert request.workspace and request.sandbox_path and self._write_list
        become_owner_of_own_files()
        folder = f"{request.workspace.path}/{KEPT_FOLDER}"
        root, room = f"{folder}/{ROOT_FOLDER}", 0 if request.job.disk else _ROOM_IN_A_LIST
        noted = written.read(request.state_dir, request.id)
        kept = holdings.measure(sandbox, root, noted.fingerprint if noted else None, is_brief=is_brief)
        began = noted.began if noted else 0
        self._write_list(folder, sandbox, request.sandbox_path, root, room, began, request.volumes_in_sandbox)
        return kept
