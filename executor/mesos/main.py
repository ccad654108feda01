"""`gpuexec-executor`: what a Mesos agent starts. It runs one task, and exits once the agent has its end."""

import logging
import os
import signal
import sys

import msgspec

from executor import __version__, messages
from executor.config import load_config
from executor.launch_messages import Created
from executor.loop import Loop
from executor.mesos import statuses, wire
from executor.mesos.agent_link import AgentLink
from executor.mesos.environment import TOKEN, AgentEnvironment
from executor.mesos.task_info import request_from
from executor.request import Outcome
from executor.task import Task
from isolators.errors import EXIT_LAUNCH_FAILED, Cause, Failure, Invalid, as_failure

log = logging.getLogger("gpuexec")

LOG_FILE = "gpuexec.log"

_USAGE = "usage: gpuexec-executor [--config FILE]"
_DEFAULT_GRACE = 3.0
_IDLE_SECONDS = 60.0
# During a framework's teardown the agent takes updates and never acknowledges them.
_ACK_SECONDS = 60.0
_SHUTDOWN_RESERVE = 1.0


class Executor:
    def __init__(self, env: AgentEnvironment, config_flag: str | None) -> None:
        self._env, self._config_flag = env, config_flag
        self._loop = Loop()
        self._link = AgentLink(self._loop, env, self._on_event, self._on_agent_lost)
        self._subscribed = wire.Subscribed()
        self._task_id: wire.Id | None = None
        self._task: Task | None = None
        self._grace = _DEFAULT_GRACE
        self._had_started = self._killing = self._done = False
        self._exit_code = 0
        self._idle = self._loop.after(_IDLE_SECONDS, lambda: self._shut_down("no task came"))

    def run(self) -> int:
        self._loop.on_signals(
            (signal.SIGTERM, signal.SIGINT), lambda _: self._shut_down("the executor got a signal")
        )
        self._link.subscribe()
        try:
            self._loop.run()
        except Exception as error:
            if self._task is None or self._task.ended:
                raise
            self._task.abort(error)
            self._loop.run()
        finally:
            if self._task:
                self._task.discard()
        return self._exit_code

    def _on_event(self, event: wire.ExecutorEvent) -> None:
        if event.subscribed:
            self._subscribed = event.subscribed
        elif event.launch:
            self._launch(event.launch.task)
        elif event.launch_group:
            for task in event.launch_group.task_group.tasks:
                self._launch(task, Invalid("task groups are not supported", "Launch each task with LAUNCH."))
        elif event.kill:
            self._on_kill(event.kill)
        elif event.type == "SHUTDOWN":
            self._shut_down("the agent shut the executor down")
        elif event.error:
            log.warning("the agent reports an error: %s", event.error.message)
        self._exit_if_done()

    def _launch(self, raw: msgspec.Raw, refusal: Failure | None = None) -> None:
        info = msgspec.json.decode(raw, type=wire.TaskInfo, strict=False)
        if info.task_id == self._task_id:
            return
        self._idle.cancel()
        self._link.outbox.add_task(info.task_id.value, raw.copy())
        if self._task_id or self._done:
            # When a task ends, Mesos takes GPUs from its executor with no regard to who is using them.
            refusal = refusal or Invalid(
                "an executor runs only one task", "Give each task its own executor id."
            )
            self._link.send(statuses.terminal(info.task_id, Outcome.of(refusal), had_started=False))
            return
        self._task_id = info.task_id
        self._link.send(statuses.starting(info.task_id))
        try:
            if refusal:
                raise refusal
            config = load_config(self._config_flag)
            request = request_from(info, self._subscribed.executor_info, self._env, config.gpu)
        except Exception as error:
            self.task_ended(Outcome.of(as_failure(error, "read the task")))
            return
        graces = wire.grace_of(info.kill_policy), request.job.kill_grace, _DEFAULT_GRACE
        self._grace = next(grace for grace in graces if grace is not None)
        self._task = Task(self._loop, request, config, self)
        self._task.start()

    def _stop_task(self, grace: float, why: str) -> None:
        assert self._task and self._task_id
        self._task.stop(grace, Outcome(Cause.KILLED, EXIT_LAUNCH_FAILED, why))
        understood = any(c.type == "TASK_KILLING_STATE" for c in self._subscribed.framework_info.capabilities)
        if understood and not self._killing and not self._task.ended:
            self._link.send(statuses.status(self._task_id, "TASK_KILLING"))
        self._killing = True

    def _on_kill(self, kill: wire.Kill) -> None:
        if self._task and kill.task_id == self._task_id:
            grace = wire.grace_of(kill.kill_policy)
            self._stop_task(self._grace if grace is None else grace, "the framework killed the task")
        elif self._task_id is None:
            # The KILL has overtaken the LAUNCH, which will now never come.
            self._done = True

    def _shut_down(self, why: str) -> None:
        log.info("shutting down: %s", why)
        allowed = self._env.shutdown_grace
        if self._task and not self._task.ended:
            # The agent destroys the container when its period ends; the last update must be out by then.
            grace = max(allowed - _SHUTDOWN_RESERVE, allowed / 2)
            self._stop_task(grace, f"the task was killed because {why}")
        else:
            self._done = True
        self._loop.after(allowed, self._stop_waiting)
        self._exit_if_done()

    def _on_agent_lost(self, reason: str) -> None:
        log.error("lost the agent: %s", reason)
        self._exit_code = 1
        self._shut_down("the agent was lost")

    def task_running(self, container: Created) -> None:
        assert self._task_id
        self._had_started = True
        if not self._killing:
            self._link.send(statuses.running(self._task_id, container))

    def task_ended(self, outcome: Outcome) -> None:
        assert self._task_id
        self._done = True
        self._link.send(statuses.terminal(self._task_id, outcome, had_started=self._had_started))
        self._loop.after(_ACK_SECONDS, self._stop_waiting_if_connected)
        self._exit_if_done()

    def _stop_waiting_if_connected(self) -> None:
        # An agent that is away has until its recovery timeout to come for the update.
        if self._link.connected_for() >= _ACK_SECONDS:
            self._stop_waiting()
        else:
            self._loop.after(_ACK_SECONDS - self._link.connected_for(), self._stop_waiting_if_connected)

    def _stop_waiting(self) -> None:
        if self._done:
            log.info("the agent has not acknowledged the last update")
            self._loop.stop()

    def _exit_if_done(self) -> None:
        if self._done and (not self._link.outbox or self._link.lost):
            self._loop.stop()


def _config_flag(arguments: list[str]) -> str | None:
    words = [word for argument in arguments for word in argument.split("=", 1)]
    if words and (len(words) != 2 or words[0] != "--config"):
        raise Invalid(f"unknown arguments: {' '.join(arguments)}", "The only flag is --config FILE.", 2)
    return words[1] if words else None


def main() -> int:
    if {"--help", "-h", "--version"} & set(sys.argv):
        print(f"gpuexec-executor {__version__}, which a Mesos agent starts\n{_USAGE}")
        return 0
    messages.set_up()
    try:
        config_flag, env = _config_flag(sys.argv[1:]), AgentEnvironment.read(os.environ)
        os.environ.pop(TOKEN, None)
        messages.set_up(log_file=f"{env.sandbox}/{LOG_FILE}")
        return Executor(env, config_flag).run()
    except Exception as error:
        failure = as_failure(error, "run the executor")
        log.debug("the executor failed", exc_info=True)
        log.error("%s", failure)
        return failure.exit_code
