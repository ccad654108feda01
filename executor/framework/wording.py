"""A job's progress, in words for people. No I/O."""

import shlex
from collections.abc import Mapping

from executor.framework.access import Destination
from executor.framework.instance import LIVE, Fate, Instance, State
from executor.framework.placement import Demand
from executor.framework.progress import Progress
from executor.framework.task_builder import Deployment
from executor.job.keys.program import argv_of
from executor.job.model import Job
from executor.job.packing import as_file
from executor.job.sweeps import size_of, values_of
from executor.mesos.statuses import STDERR_FOLLOWS
from isolators.base import log
from isolators.errors import Cause, one_line

_ASK_THE_AGENT = (
    "Check the job's paths on the agent, and that gpuexec is installed there or --executor-image is given; "
    "the agent's log has more."
)


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _state(instance: Instance) -> str:
    ending = instance.ending
    if not (ending and ending.known_code and instance.state is State.FAILED):
        return instance.state
    why = "out of memory" if ending.cause == Cause.OOM else ending.signal
    return f"{instance.state} ({ending.exit_code}{f', {why}' if why else ''})"


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or "-"


def _headline(message: str) -> str:
    """Shortens a message for a table, to its first line and without the task's own output."""
    return message.partition("\n")[0].removesuffix(STDERR_FOLLOWS)


def health(instance: Instance) -> str:
    is_known = instance.state in LIVE and instance.healthy is not None
    return ("healthy" if instance.healthy else "unhealthy") if is_known else "-"


def headings(job: Job) -> list[str]:
    """Returns the headings of the table of instances, without the columns that say nothing of this job."""
    optional = {
        "ADDRESS": True,
        "PORTS": job.ports or job.publish,
        "HEALTH": job.health_check,
        "PARAMS": job.params,
    }
    return ["INSTANCE", "STATE", "AGENT", "ATTEMPT", "TIME", *(k for k in optional if optional[k]), "MESSAGE"]


def row(job: Job, instance: Instance, now: float) -> list[str]:
    ending, agent = instance.ending, None if instance.state is State.WAITING else instance.agent
    until = ending.at if ending else now
    cells = {
        "INSTANCE": str(instance.number),
        "STATE": _state(instance),
        "AGENT": agent.hostname if agent else "-",
        "ATTEMPT": str(instance.attempt),
        "TIME": clock(until - instance.launched) if instance.launched and until and agent else "-",
        "ADDRESS": agent.host if agent else "-",
        "PORTS": _pairs(instance.ports if instance.state in LIVE else {}),
        "HEALTH": health(instance),
        "PARAMS": _pairs(values_of(job.params, instance.number)),
        "MESSAGE": _headline(ending.message) if ending and ending.exit_code else "-",
    }
    return [cells[heading] for heading in headings(job)]


def whereabouts(job: Job, instance: Instance) -> str | None:
    """Says where a running instance can be reached, and its health. Returns None if it has neither."""
    if (
        instance.state is not State.RUNNING
        or not instance.agent
        or not (instance.ports or instance.healthy is not None)
    ):
        return None
    who = f"instance {instance.number}" if job.instances > 1 else "the task"
    ports = "".join(f", {name} at {instance.agent.host}:{port}" for name, port in instance.ports.items())
    return f"{who} is {health(instance).strip('-') or 'running'} on {instance.agent.hostname}{ports}"


def tally(progress: Progress) -> str:
    return ", ".join(f"{progress.counts[state]} {state}" for state in State if progress.counts[state])


def verdict(job: Job, instance: Instance, is_stopping: bool, executor_said: str) -> tuple[int, str]:
    """Returns the log level and the words for an attempt that has ended."""
    assert instance.ending and instance.agent
    ending, text = instance.ending, instance.ending.message
    text += f" ({executor_said})" if executor_said else ""
    values = f" ({_pairs(values_of(job.params, instance.number))})" if job.params else ""
    who = f"instance {instance.number}{values} on {instance.agent.hostname}: " if job.instances > 1 else ""
    is_bystander = ending.fate in (Fate.KILLED, Fate.FINISHED) and (job.gang or is_stopping)
    if instance.state is State.WAITING:
        level = log.INFO if is_bystander or ending.fate is Fate.MISFIRE else log.WARNING
        return level, f"{who}{'the gang is' if job.gang else 'it is'} launched again, because {text}"
    if ending.by_mesos and ending.fate in (Fate.HOST, Fate.INVALID):
        text = f"{text.rstrip('. ')}. {_ASK_THE_AGENT}"
    says_itself = ending.is_plain and not (ending.exit_code and (job.processes or job.instances > 1))
    return log.INFO if says_itself or is_bystander else log.ERROR, who + text


def describe(job: Job, demand: Demand, to: Destination, principal: str | None, deployment: Deployment) -> str:
    """Returns what `submit --dry-run` prints. Variables and secrets are shown by name alone."""
    place = f"in {deployment.executor_image}" if deployment.executor_image else "on the agent's host"
    commands = [job.command, *(process.command for process in job.processes)]
    placement = f"{job.placement}, as a gang" if job.gang else job.placement
    rows = [
        ("master", f"{to.master} (TLS)" if to.tls or to.ca_file else to.master),
        ("role", f"{to.role}, as {principal}" if principal else to.role),
        ("instances", f"{job.instances}, {placement}, {job.retries} retries"),
        ("each needs", ", ".join(f"{name} {value:.15g}" for name, value in demand.needs.items() if value)),
        *(("constraint", str(constraint)) for constraint in demand.constraints),
        ("executor", f"{deployment.executor_command or 'gpuexec-executor'}, {place}"),
        ("image", job.image or (deployment.taskfs and f"{deployment.taskfs}, from the agent") or "none"),
        *(("command", shlex.join(argv_of(command))) for command in commands if command),
        *(("volume", str(volume)) for volume in job.volumes),
        *(("env", name) for name in job.env),
        *(("secret", name) for name in job.secrets),
        *(("file", str(as_file(file).path)) for file in job.files),
        *(("code", code.archive or code.image or "in the job") for code in [job.project] if code),
        *(("resume", folder) for folder in [job.resume] if folder),
        *(("user", user) for user in [job.user] if user),
        *(("params", _pairs(values_of(job.params, n))) for n in range(size_of(job.params)) if job.params),
    ]
    return "\n".join(f"{name:<11} {one_line(text)}" for name, text in rows)
