"""`gpuexec-executor`: what a Mesos agent starts."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn

from isolators.base import log, process
from isolators.base.loop import Loop
from isolators.errors import as_failure

if TYPE_CHECKING:
    from executor.mesos.agent_link import AgentLink
    from executor.mesos.environment import AgentEnvironment
    from executor.mesos.executor import Executor


def _answer_help_and_version(words: Sequence[str]) -> None:
    """Handles --help and --version when a person runs the executor.

    Under an agent the arguments are read later, with the task, so that a bad one is reported as the task's
    failure."""
    if words and "MESOS_EXECUTOR_ID" not in os.environ:
        from executor.mesos.arguments import parse

        parse(words)


def subscribe(variables: Mapping[str, str]) -> tuple[Loop, "AgentLink", "AgentEnvironment"]:
    """Subscribes to the agent, early, so that it gets the task ready while the rest is imported."""
    from executor.mesos.agent_link import AgentLink
    from executor.mesos.environment import TOKEN, AgentEnvironment

    env = AgentEnvironment.read(variables)
    os.environ.pop(TOKEN, None)
    link = AgentLink(loop := Loop(), env)
    link.subscribe()
    return loop, link, env


def _subscribed_executor() -> "Executor":
    _answer_help_and_version(words := sys.argv[1:])
    loop, link, env = subscribe(os.environ)

    from executor.mesos.executor import Executor

    return Executor(loop, link, env, words)


def exit_code(start: Callable[[], "Executor"] = _subscribed_executor) -> int:
    try:
        with process.starting_up():
            executor = start()
        return executor.run()
    except Exception as error:
        failure = as_failure(error, "run the executor")
        if failure is not error:
            log.trace("run the executor", error)
        log.error("%s", failure)
        return failure.exit_code


def main() -> NoReturn:
    process.begin()
    process.end(exit_code())
