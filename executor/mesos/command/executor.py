"""The executor of a plain command. Its framework gets the updates that Mesos's own executor would send."""

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from executor.job.request import Outcome
from executor.mesos import wire
from executor.mesos.agent_host import AgentHost, find_host
from executor.mesos.agent_link import AgentLink
from executor.mesos.command.flags import read_flags
from executor.mesos.command.task_info import read_command
from executor.mesos.environment import AgentEnvironment
from executor.mesos.executor import Executor
from executor.mesos.mesos_task import MesosTask
from executor.mesos.task_info import ExecutorContext, ParsedTask
from executor.state.history import LOG_FILE
from isolators.base import log
from isolators.base.loop import Loop
from isolators.errors import Cause

_TIME_LIMIT = "REASON_MAX_COMPLETION_TIME_REACHED"


def _in_mesos_words(status: int) -> str:
    """Words an exit status exactly as Mesos does, because frameworks read the status out of that message."""
    if status >= 0:
        return f"Command exited with status {status}"
    return f"Command terminated with signal {signal.strsignal(-status)}"


class _CommandTask(MesosTask):
    def task_stopping(self, verdict: Outcome) -> None:
        if verdict.cause is Cause.KILLED:
            self._say_killing()

    def _report(self, status: wire.TaskStatus) -> None:
        # Only an update of a running task has the result of its check.
        if status.state != "TASK_RUNNING":
            self._check_value = None
        super()._report(status)

    def _last_update(self, outcome: Outcome) -> wire.TaskStatus:
        """Words the task's end as Mesos would. An end that only gpuexec knows of, such as a GPU's fault,
        keeps gpuexec's words."""
        last = super()._last_update(outcome)
        if outcome.cause not in (Cause.TASK, Cause.KILLED) or outcome.wait_status is None:
            return last
        notes = "".join(f" (the driver reported {note})" for note in outcome.notes)
        reason = _TIME_LIMIT if outcome.reason == _TIME_LIMIT else None
        if outcome.cause is Cause.TASK and outcome.reason != reason:
            return last
        return replace(last, message=_in_mesos_words(outcome.wait_status) + notes, reason=reason)


class CommandExecutor(Executor):
    """The executor that an agent starts for a task with a plain command.

    It may be root while the task is not, so it trusts neither the task's variables nor its sandbox."""

    _task_class = _CommandTask

    def __init__(
        self,
        loop: Loop,
        link: AgentLink,
        env: AgentEnvironment,
        flags: Sequence[str],
        inherited: Mapping[str, str],
    ) -> None:
        super().__init__(loop, link, env, ())
        self._flags, self._inherited = flags, inherited

    def _open_log(self) -> None:
        with suppress(OSError):
            log.add_file(f"{self._env.sandbox}/{LOG_FILE}", must_be_new=True)

    def _find_host(self, first: wire.TaskInfo) -> AgentHost:
        # The agent has put the task's variables among ours, and they must not choose our config.
        for variable in (executor := self._subscribed.executor_info).variables:
            os.environ.pop(variable.name, None)
        return find_host(self._env, executor, [], first.role)

    def _read(self, info: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
        return read_command(info, context, read_flags(self._flags), self._inherited)
