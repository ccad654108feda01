"""Fills `{{name}}` in a job's commands and variables, and gives its named ports their numbers."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TypeVar

from msgspec.structs import replace

from executor.job.model import Job
from executor.job.parts import Command
from executor.job.sweeps import values_of, variable_of
from isolators.errors import EXIT_USAGE, Invalid

C = TypeVar("C", bound=Command | None)

_TEMPLATE = r"\{\{\s*([\w.\[\]-]{1,200})\s*\}\}"


def substitute(text: str, value_of: Callable[[str], object | None]) -> str:
    if "{{" not in text:
        return text
    return re.sub(
        _TEMPLATE, lambda match: match[0] if (value := value_of(match[1])) is None else str(value), text
    )


def free_ports(names: Sequence[str]) -> dict[str, int]:
    """With no cluster, the kernel chooses. Another program could still take one before the task does."""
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
    """The numbers to listen on: the host's, unless `publish` maps one to another."""
    if not job.publish:
        return ports
    from executor.job import publishing

    return publishing.inner_numbers(job.publish, ports)


def _filled(job: Job, value_of: Callable[[str], object | None], variables: Mapping[str, str]) -> Job:
    """Other braces are left alone, since commands often hold another program's templates."""

    def fill(command: C) -> C:
        if isinstance(command, tuple):
            return tuple(substitute(word, value_of) for word in command)  # type: ignore[return-value]
        return substitute(command, value_of) if isinstance(command, str) else command  # type: ignore[return-value]

    def fill_env(env: Mapping[str, str]) -> dict[str, str]:
        return {name: fill(value) for name, value in env.items()}

    check = job.health_check
    return replace(
        job,
        params=(),
        command=fill(job.command),
        env={**variables, **fill_env(job.env)},
        processes=tuple(replace(p, command=fill(p.command), env=fill_env(p.env)) for p in job.processes),
        health_check=check and replace(check, command=fill(check.command)),
    )


def with_values(job: Job, values: Mapping[str, str]) -> Job:
    """The job for one set of values of its `params`."""

    def value_of(name: str) -> str | None:
        if (key := name.removeprefix("params.")) != name and key not in values:
            remedy = f"It has: {', '.join(values)}."
            raise Invalid(f"the job uses the parameter {key!r}, which it does not have", remedy, EXIT_USAGE)
        return None if key == name else values[key]

    return _filled(job, value_of, {variable_of(k): value for k, value in values.items()}) if values else job


def with_params(job: Job) -> Job:
    return with_values(job, values_of(job.params, job.instance))


def bound(job: Job, ports: Mapping[str, int], task_id: str) -> Job:
    ports = inner_ports(job, ports)
    values = {"task_id": task_id, "instance": job.instance, "hostname": os.uname().nodename}

    def value_of(name: str) -> object | None:
        port = re.fullmatch(r"ports(?:\.(.+)|\[(.+)\])", name)
        return port_number(port[1] or port[2], ports) if port else values.get(name)

    ours = {"PORT_" + re.sub(r"\W", "_", name).upper(): str(ports[name]) for name in job.ports}
    if job.instances > 1:
        ours |= {"GPUEXEC_INSTANCE": str(job.instance), "GPUEXEC_INSTANCES": str(job.instances)}
    return _filled(with_params(job), value_of, ours)
