"""Fills `{{name}}` in a job's commands and variables, and gives its named ports their numbers."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

from msgspec.structs import replace

from executor.job.keys.program import Command
from executor.job.model import Job
from executor.job.sweeps import values_of, variable_of
from isolators.errors import EXIT_USAGE, Invalid

_TEMPLATE = r"\{\{\s*([\w.\[\]-]{1,200})\s*\}\}"


def substitute(text: str, value_of: Callable[[str], object | None]) -> str:
    if "{{" not in text:
        return text
    return re.sub(
        _TEMPLATE, lambda match: match[0] if (value := value_of(match[1])) is None else str(value), text
    )


def free_ports(names: Sequence[str]) -> dict[str, int]:
    """Has the kernel choose a free port for each name, for a task that no cluster gives ports.

    Another program could still take a port before the task does."""
    if not names:
        return {}
    import socket

    with ExitStack() as stack:
        return {
            name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }


def port_number(port: str, ports: Mapping[str, int]) -> int:
    if port in ports or (port.isascii() and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        return ports.get(port) or int(port)
    raise Invalid(
        f"the job uses the port {port!r}, which it does not have", "List it in `ports`.", EXIT_USAGE
    )


def inner_ports(job: Job, ports: Mapping[str, int]) -> Mapping[str, int]:
    """Returns the number that the task listens on for each port: the host's, unless `publish` maps it."""
    if not job.publish:
        return ports
    from executor.job import publishing

    return publishing.inner_numbers(job.publish, ports)


def _with_commands(job: Job, change: Callable[[Command, Sequence[str]], Command]) -> Job:
    """Returns the job with `change` applied to its command, its processes' and its health check's.

    `change` also gets the words that the job puts before that command, which are its `entrypoint`."""
    entrypoint = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint or ()
    if (check := job.health_check) and check.command:
        check = replace(check, command=change(check.command, ()))
    return replace(
        job,
        command=job.command and change(job.command, [word for word in entrypoint if word]),
        processes=tuple(replace(p, command=change(p.command, ())) for p in job.processes),
        health_check=check,
    )


def _param(values: Mapping[str, str], name: str) -> str:
    if name not in values:
        remedy = f"It has: {', '.join(values)}."
        raise Invalid(f"the job uses the parameter {name!r}, which it does not have", remedy, EXIT_USAGE)
    return values[name]


def _with_scripts_filled(job: Job, values: Mapping[str, str]) -> Job:
    if not values:
        return job
    from executor.job.shell_commands import with_scripts_filled

    return _with_commands(job, partial(with_scripts_filled, value_of=partial(_param, values)))


def _filled(
    job: Job, values: Mapping[str, str], other: Callable[[str], object | None], variables: Mapping[str, str]
) -> Job:
    """Fills the parameters' `values` and the `other` templates, and adds `variables` to the job's.

    It takes one pass, so that no value is mistaken for a template. Unknown names in braces are left alone,
    since commands often hold another program's templates."""

    def value_of(name: str) -> object | None:
        if values and name.startswith("params."):
            return _param(values, name.removeprefix("params."))
        return other(name)

    def fill(command: Command, _: Sequence[str]) -> Command:
        if isinstance(command, str):
            return substitute(command, value_of)
        return tuple(substitute(word, value_of) for word in command)

    def fill_env(env: Mapping[str, str]) -> dict[str, str]:
        return {name: substitute(value, value_of) for name, value in env.items()}

    of_params = {variable_of(name): value for name, value in values.items()}
    try:
        job = _with_commands(_with_scripts_filled(job, values), fill)
        return replace(
            job,
            params=(),
            env={**variables, **of_params, **fill_env(job.env)},
            processes=tuple(replace(p, env=fill_env(p.env)) for p in job.processes),
        )
    except ValueError as error:
        raise Invalid(f"with its templates filled in, {error}", "Correct the values.", EXIT_USAGE) from error


def with_values(job: Job, values: Mapping[str, str]) -> Job:
    """Returns the job with its parameters filled in from one set of values."""
    return _filled(job, values, lambda _: None, {}) if values else job


def with_params(job: Job) -> Job:
    return with_values(job, values_of(job.params, job.instance))


def for_executor(job: Job, values: Mapping[str, str]) -> Job:
    """Returns the job to send to an executor, for one set of parameter values.

    The executor fills the remaining templates. So values that look like templates travel as `params`, and the
    executor fills them in that same pass."""
    if any(re.search(_TEMPLATE, value) for value in values.values()):
        return replace(_with_scripts_filled(job, values), params=(dict(values),))
    return with_values(job, values)


def for_task(job: Job, ports: Mapping[str, int], task_id: str) -> Job:
    """Returns the job as one task runs it: every template is filled, and its ports are in its variables."""
    ports = inner_ports(job, ports)
    values = {"task_id": task_id, "instance": job.instance, "hostname": os.uname().nodename}

    def value_of(name: str) -> object | None:
        port = re.fullmatch(r"ports(?:\.(.+)|\[(.+)\])", name)
        return port_number(port[1] or port[2], ports) if port else values.get(name)

    ours = {"PORT_" + re.sub(r"\W", "_", name).upper(): str(ports[name]) for name in job.ports}
    if job.instances > 1:
        ours |= {"GPUEXEC_INSTANCE": str(job.instance), "GPUEXEC_INSTANCES": str(job.instances)}
    return _filled(job, values_of(job.params, job.instance), value_of, ours)
