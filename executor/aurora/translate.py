"""Turns an Aurora task into a gpuexec job, and the rules that make it run as under Thermos."""

import argparse
import os
import pwd
import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from executor.aurora import payload
from executor.job.keys.supervision import Announce, HealthCheck, LifecycleCall, LogSettings, ProcessSpec
from executor.job.model import Job
from executor.job.request import Rules
from executor.job.templates import substitute
from isolators.base.units import LONGEST_SECONDS, Duration, Size
from isolators.edits import User
from isolators.errors import Invalid, brief

# What Thermos allows for cleaning and finalizing after a kill, in place of finalization_wait.
_KILL_SECONDS = 60
THERMOS_MAX_RUNS = 100
THERMOS_RULES = Rules(
    max_runs=THERMOS_MAX_RUNS,
    forgives_signals=True,
    finals_share_grace=True,
    health_grace_in_attempts=True,
    expects_announcer=False,
)


class Translated(NamedTuple):
    """An Aurora task as a gpuexec job, with what a job alone cannot say."""

    job: Job
    ports: dict[str, int]
    rules: Rules
    account: User | None
    announce_timeout: Duration


def _ports(task: payload.AssignedTask) -> dict[str, int]:
    announce = task.job.announce
    aliases = (
        {}
        if announce is None
        else {"aurora": announce.primary_port}
        if announce.portmap is None
        else announce.portmap
    )
    table: dict[str, str | int] = {**aliases, **task.ports}
    ports = {}
    for name in table:
        value: str | int = name
        seen = set()
        while isinstance(value, str) and value in table and value not in seen:
            seen.add(value)
            value = table[value]
        if isinstance(value, int) or value.isdecimal():
            if len(str(value)) > 5 or not 0 <= int(value) < 65536:
                raise ValueError(f"the port {name!r} is not from 0 to 65535")
            ports[name] = int(value)
        elif value in table:
            raise ValueError(f"the port {name!r} is an alias of itself")
    return ports


def _user(name: str) -> User | None:
    """Returns the agent's account of that name, which Thermos would use. With None, the image may have
    one."""
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        return None
    return User(account.pw_uid, account.pw_gid, tuple(os.getgrouplist(name, account.pw_gid)), name=name)


def _logs(logger: payload.Logger | None, flags: argparse.Namespace) -> LogSettings:
    logger = logger or payload.Logger()
    rotation = logger.rotate or payload.Rotation(
        flags.runner_rotate_log_size_mb << 20, flags.runner_rotate_log_backups
    )
    rotates = (logger.mode or flags.runner_logger_mode) == "rotate"
    destination = logger.destination or flags.runner_logger_destination
    max_size = Size(rotation.log_size if rotates else 0)
    return LogSettings(destination=destination, max_size=max_size, backups=rotation.backups)


class _Translator:
    """Converts each part of one Aurora task: its processes, health check, lifecycle and announcement."""

    def __init__(self, task: payload.AssignedTask, user: str) -> None:
        self._task, self.ports = task, _ports(task)
        self._values = {
            "mesos.instance": task.instance,
            "mesos.hostname": task.hostname,
            "thermos.task_id": task.task_id,
        }
        self._values |= {
            "thermos.user": user,
            **{f"thermos.ports[{name}]": port for name, port in self.ports.items()},
        }

    def fill(self, text: str) -> str:
        def value_of(name: str) -> object:
            if name not in self._values:
                raise ValueError(f"nothing binds {{{{{name}}}}}")
            return self._values[name]

        # In Aurora's template language, Pystachio, {{&name}} stands for the literal text {{name}}.
        return re.sub(r"\{\{&([^{}]+)\}\}", r"{{\1}}", substitute(text, value_of))

    def process(self, process: payload.ThermosProcess, flags: argparse.Namespace) -> ProcessSpec:
        return ProcessSpec(
            name=self.fill(process.name),
            command=("/bin/bash", "-c", self.fill(process.cmdline)),
            min_duration=Duration.parse(process.min_duration),
            logs=_logs(process.logger, flags),
            **{key: getattr(process, key) for key in ("max_failures", "daemon", "ephemeral", "final")},
        )

    def health_check(self) -> HealthCheck | None:
        config = self._task.job.health_check_config
        shell, http = config.health_checker.shell, config.health_checker.http
        if not shell and "health" not in self.ports:
            return None
        return HealthCheck(
            command=("/bin/bash", "-c", self.fill(shell.shell_command)) if shell else None,
            port=None if shell else "health",
            http=None if shell else self.fill(http.endpoint),
            expected_status=http.expected_response_code or None,
            expected_body=http.expected_response or None,
            interval=Duration.parse(config.interval_secs),
            timeout=Duration.parse(config.timeout_secs),
            grace=Duration.parse(config.initial_interval_secs),
            failures=config.max_consecutive_failures + 1,
            successes=config.min_consecutive_successes,
        )

    def lifecycle(self) -> tuple[LifecycleCall, ...]:
        if (http := self._task.job.lifecycle.http) is None or http.port not in self.ports:
            return ()
        calls = (
            (http.graceful_shutdown_endpoint, http.graceful_shutdown_wait_secs),
            (http.shutdown_endpoint, http.shutdown_wait_secs),
        )
        return tuple(
            LifecycleCall(port=http.port, path=self.fill(path), wait=Duration.parse(wait))
            for path, wait in calls
        )

    def announce(self) -> Announce | None:
        task = self._task
        if (announce := task.job.announce) is None:
            return None
        path = (
            self.fill(announce.zk_path) if announce.zk_path else f"{task.role}/{task.environment}/{task.name}"
        )
        return Announce(path=path, primary_port=announce.primary_port)


def translate(
    task: payload.AssignedTask,
    flags: argparse.Namespace,
    executor_env: Mapping[str, str],
) -> Translated:
    user, plan, health = (
        flags.execute_as_user or ("root" if flags.nosetuid else task.role),
        task.job.task,
        task.job.health_check_config,
    )
    try:
        translator = _Translator(task, user)
        job = Job(
            name=f"{task.role}/{task.environment}/{task.name}",
            user=user,
            env={**(executor_env if flags.preserve_env else {}), "USER": user, "LOGNAME": user},
            processes=tuple(translator.process(process, flags) for process in plan.processes),
            order=tuple(tuple(map(translator.fill, constraint.order)) for constraint in plan.constraints),
            max_failures=plan.max_failures,
            max_concurrency=plan.max_concurrency,
            finalization_wait=Duration.parse(plan.finalization_wait),
            kill_grace=Duration(_KILL_SECONDS),
            health_check=translator.health_check(),
            lifecycle=translator.lifecycle(),
            announce=translator.announce(),
        )
    except ValueError as error:
        raise Invalid(
            f"Aurora's task is invalid: {brief(str(error))}", "Correct the job's configuration."
        ) from error
    rules = replace(THERMOS_RULES, stop_limit=flags.stop_timeout_in_secs)
    patience = health.initial_interval_secs + health.max_consecutive_failures * health.interval_secs
    return Translated(
        job, translator.ports, rules, _user(user), Duration(min(max(patience, 1), LONGEST_SECONDS))
    )
