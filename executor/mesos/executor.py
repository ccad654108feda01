"""The executor: it runs one task or task group, and exits once the agent has acknowledged their ends."""

import signal
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec

from executor.job.request import Outcome
from executor.mesos import statuses, wire
from executor.mesos.agent_host import AgentHost, find_host
from executor.mesos.agent_link import AgentLink
from executor.mesos.environment import AgentEnvironment
from executor.mesos.mesos_task import MesosTask
from executor.mesos.task_info import ExecutorContext, ParsedTask, config_flags, read_task
from executor.state.history import LOG_FILE
from executor.supervisor.streams import Streams
from isolators.base import log
from isolators.base.loop import Loop
from isolators.errors import EXIT_LAUNCH_FAILED, Cause, Invalid, as_failure

_IDLE_SECONDS = 60.0
# During a framework's teardown the agent takes updates and never acknowledges them.
_ACK_SECONDS = 60.0
_SHUTDOWN_RESERVE = 1.0


class Executor:
    """Acts on the agent's events, and decides when the executor may exit."""

    _task_class = MesosTask

    def __init__(self, loop: Loop, link: AgentLink, env: AgentEnvironment, words: Sequence[str]) -> None:
        self._loop, self._link, self._env, self._words = loop, link, env, words
        self._open_log()
        self._streams = Streams(self._loop)
        link.report_to(self._on_event, self._on_agent_lost)
        self._subscribed = wire.Subscribed()
        self._tasks: list[MesosTask] = []
        self._known_ids: set[str] = set()
        self._done = self._shutting_down = False
        self._exit_code = 0
        self._idle = self._loop.after(_IDLE_SECONDS, lambda: self._shut_down("no task came"))

    def _open_log(self) -> None:
        log.add_file(f"{self._env.sandbox}/{LOG_FILE}")

    def _find_host(self, first: wire.TaskInfo) -> AgentHost:
        executor = self._subscribed.executor_info
        return find_host(self._env, executor, config_flags(self._words, first, executor), first.role)

    def _read(self, info: wire.TaskInfo, context: ExecutorContext) -> ParsedTask:
        return read_task(info, context)

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGWINCH:
            self._streams.resize_terminal()
        else:
            self._shut_down("the executor got a signal")

    def run(self) -> int:
        before_exit = ExitStack()
        with (
            self._loop.handling_signals((signal.SIGTERM, signal.SIGINT, signal.SIGWINCH), self._on_signal),
            log.shown_by(self._streams.show),
        ):
            try:
                self._loop.run()
            except Exception as error:
                if not (live := [each.task for each in self._tasks if not each.task.ended]):
                    raise
                for task in live:
                    task.abort(error)
                self._loop.run()
            finally:
                for each in self._tasks:
                    each.discard(before_exit)
        # The output may be a pipe to the agent's container logger, which must not hold up the exit.
        self._streams.close(is_patient=False)
        before_exit.close()
        return self._exit_code

    def _on_event(self, event: wire.ExecutorEvent) -> None:
        if event.subscribed:
            self._subscribed = event.subscribed
        elif event.launch:
            self._launch([event.launch.task])
        elif event.launch_group:
            self._launch(event.launch_group.task_group.tasks)
        elif event.kill:
            self._on_kill(event.kill)
        elif event.type == "SHUTDOWN":
            self._shut_down("the agent shut the executor down")
        elif event.error:
            log.warning("the agent reports an error: %s", event.error.message)
        self._exit_if_done()

    def _launch(self, raws: Sequence[msgspec.Raw]) -> None:
        self._idle.cancel()
        infos, is_first = [], not (self._known_ids or self._done)
        for raw in raws:
            info = msgspec.json.decode(raw, type=wire.TaskInfo, strict=False)
            if info.task_id.value not in self._known_ids:
                self._known_ids.add(info.task_id.value)
                self._link.outbox.add_task(info.task_id.value, raw.copy())
                infos.append(info)
        if is_first:
            self._start(infos)
            return
        # When a task ends, Mesos takes GPUs from its executor with no regard to who is using them.
        refusal = Invalid("an executor runs only one task or group", "Give each its own executor id.")
        for info in infos:
            self._refuse(info, Outcome.of(refusal))

    def _refuse(self, info: wire.TaskInfo, outcome: Outcome) -> None:
        last = statuses.terminal(info.task_id, outcome, had_started=False, succeeded=False)
        self._link.send(statuses.with_check(last, info))

    def _start(self, infos: list[wire.TaskInfo]) -> None:
        """Reads and starts the tasks. If any task of a group is refused, none starts."""
        for info in infos:
            self._link.send(statuses.with_check(statuses.starting(info.task_id), info))
        executor, info, tasks = self._subscribed.executor_info, infos[0], []
        says_killing = any(
            c.type == "TASK_KILLING_STATE" for c in self._subscribed.framework_info.capabilities
        )
        try:
            host = self._find_host(info)
            if host.unenforced:
                log.warning("%s", statuses.not_enforced(host.unenforced))
            framework = self._subscribed.framework_info
            agent, jobs = self._subscribed.agent_info, []
            context = ExecutorContext(self._env, executor, infos, self._words, host, framework, agent)
            for info in infos:
                parsed = self._read(info, context)
                jobs.append(parsed.request.job)
                tasks.append(
                    self._task_class(
                        self._loop,
                        self._streams,
                        info,
                        parsed,
                        host.unenforced,
                        self._link.send,
                        self._on_task_end,
                        says_killing=says_killing,
                    )
                )
            if any(job.inherit for job in jobs):
                context.fetched_files([job.image for job in jobs]).hand_over()
        except Exception as error:
            spared = Outcome(Cause.KILLED, EXIT_LAUNCH_FAILED, "another task of its group is invalid")
            for each in infos:
                self._refuse(each, Outcome.of(as_failure(error, "read the task")) if each is info else spared)
            self._on_task_end()
            return
        self._tasks = tasks
        for task in tasks:
            task.task.start()

    def _on_task_end(self) -> None:
        if any(each.outcome and not each.succeeded for each in self._tasks):
            for each in self._tasks:
                each.stop("another task of its group failed or was killed")
        all_ended = all(each.outcome for each in self._tasks)
        # A terminal update makes Mesos revoke that many GPUs from the executor, whichever task has them.
        if all_ended or not any(wire.total(each.info.resources, "gpus") for each in self._tasks):
            for each in self._tasks:
                each.report_end()
        if all_ended and not self._done:
            self._done = True
            self._loop.after(_SHUTDOWN_RESERVE if self._shutting_down else _ACK_SECONDS, self._stop_waiting)
            self._exit_if_done()

    def _on_kill(self, kill: wire.Kill) -> None:
        for each in self._tasks:
            if each.info.task_id == kill.task_id:
                each.stop("the framework killed the task", wire.grace_of(kill.kill_policy))
        # With no task, the KILL has overtaken the LAUNCH, which will now never come.
        self._done |= not self._tasks

    def _shut_down(self, why: str) -> None:
        log.info("shutting down: %s", why)
        self._shutting_down = True
        if self._done or not self._tasks:
            self._done = True
            self._loop.after(_SHUTDOWN_RESERVE, self._stop_waiting)
        # The agent destroys the container when its period ends; the last update must be out by then.
        allowed = max(self._env.shutdown_grace - _SHUTDOWN_RESERVE, self._env.shutdown_grace / 2)
        for each in self._tasks:
            each.stop(f"the task was killed because {why}", allowed, allowed, by_shutdown=True)
        self._exit_if_done()

    def _on_agent_lost(self, reason: str) -> None:
        log.error("lost the agent: %s", reason)
        self._exit_code = 1
        self._shut_down("the agent was lost")

    def _stop_waiting(self) -> None:
        # An agent that is away has until its recovery timeout to come for the update.
        if self._shutting_down or (connected := self._link.connected_for()) >= _ACK_SECONDS:
            log.info("the agent has not acknowledged the last update")
            self._loop.stop()
        else:
            self._loop.after(_ACK_SECONDS - connected, self._stop_waiting)

    def _exit_if_done(self) -> None:
        if self._done and (not self._link.outbox or self._link.lost):
            self._loop.stop()
