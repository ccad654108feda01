"""Reads the TaskInfo's own fields, which a framework expects to work as under Mesos's executors."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from executor.job.keys.program import Command
from executor.job.keys.supervision import HealthCheck
from executor.job.model import Job
from executor.mesos import wire
from isolators.base.units import Duration
from isolators.base.volumes import Volume
from isolators.resources import UNLIMITED, RlimitValue


def command_of(command: wire.CommandInfo) -> Command | None:
    if command.shell:
        return command.value
    # The first argument is only the program's name for itself.
    return (command.value, *command.arguments[1:]) if command.value else command.arguments or None


def _variables(command: wire.CommandInfo) -> Iterator[tuple[str, str]]:
    for variable in command.environment.variables if command.environment else ():
        if variable.secret and variable.secret.value is None:
            raise ValueError(
                f"the variable {variable.name} refers to a secret, which only the agent can resolve"
            )
        yield (
            variable.name,
            variable.secret.value.data.decode()
            if variable.secret and variable.secret.value
            else variable.value,
        )


def rlimits_of(container: wire.ContainerInfo | None) -> dict[str, RlimitValue]:
    return {
        limit.type.removeprefix("RLMT_").lower(): RlimitValue(
            *(UNLIMITED if n is None else n for n in (limit.soft, limit.hard))
        )
        for limit in (container.rlimit_info.rlimits if container and container.rlimit_info else ())
    }


def _from_container(container: wire.ContainerInfo) -> dict[str, Any]:
    image = container.mesos.image if container.mesos else None
    if any(volume.host_path is None for volume in container.volumes) or (image and not image.docker):
        raise ValueError(
            "a task's container takes only Docker images and host paths; give others to the executor"
        )
    linux = container.linux_info.effective_capabilities if container.linux_info else None
    return {
        "image": image.docker.name
        if image and image.docker
        else container.docker.image
        if container.docker
        else None,
        "volumes": tuple(
            Volume.parse(f"{v.host_path}:{v.container_path}:{v.mode}") for v in container.volumes
        ),
        "capabilities": linux.capabilities if linux else (),
        "rlimits": rlimits_of(container),
    }


def with_plain_fields(job: Job, task: wire.TaskInfo) -> Job:
    """Fills the job in from the TaskInfo's own fields.

    What the job says wins, except for the kill policy and the time limit, which are the framework's to
    set."""
    fields = _from_container(task.container) if task.container else {}
    if (command := task.command) and not job.command and not job.processes:
        fields |= {
            "command": command_of(command),
            "user": command.user,
            "entrypoint": () if command.value else None,
        }
    changes = {key: value for key, value in fields.items() if value is not None and not getattr(job, key)}
    changes["env"] = dict(_variables(task.command) if task.command else ()) | job.env
    changes["name"] = job.name or task.name or None
    if (grace := wire.grace_of(task.kill_policy)) is not None:
        changes["kill_grace"] = Duration(grace)
    if task.max_completion_time:
        changes["deadline"] = Duration(max(task.max_completion_time.nanoseconds, 1) / 1e9)
    return replace(job, **changes)


def check_from(check: wire.Check | None) -> HealthCheck | None:
    if check is None:
        return None
    # A `check` wraps its command once more than a `health_check` does.
    command, target = check.command and (check.command.command or check.command), check.http or check.tcp
    words = command_of(command) if command else None
    if command and words and (variables := [f"{name}={value}" for name, value in _variables(command)]):
        words = ("env", *variables, *(("/bin/sh", "-c", words) if isinstance(words, str) else words))
    return HealthCheck(
        command=words,
        port=str(target.port) if target else None,
        http="/" + check.http.path.removeprefix("/") if check.http else None,
        https=bool(check.http and check.http.scheme == "https"),
        delay=Duration(check.delay_seconds),
        interval=Duration(max(check.interval_seconds, 0.01)),
        timeout=Duration(check.timeout_seconds or 86400),
        grace=Duration(check.grace_period_seconds),
        failures=check.consecutive_failures,
    )


def offered_ports(task: wire.TaskInfo) -> list[int]:
    ranges = (r for each in task.resources if each.name == "ports" and each.ranges for r in each.ranges.range)
    return [number for r in ranges for number in range(max(r.begin, 0), min(r.end, 65535) + 1)]


def assigned_ports(names: tuple[str, ...], task: wire.TaskInfo) -> dict[str, int]:
    """Returns the task's ports by name.

    A port that its `discovery` names keeps that number. The other `names` take the numbers of its `ports`
    resource in order."""
    listed = task.discovery.ports.ports if task.discovery and task.discovery.ports else ()
    ports = {port.name: port.number for port in listed if port.name}
    free = (number for number in offered_ports(task) if number not in ports.values())
    for name in names:
        if name not in ports:
            if (number := next(free, None)) is None:
                raise ValueError(f"its `ports` resource has none left for the job's port {name!r}")
            ports[name] = number
    return ports
