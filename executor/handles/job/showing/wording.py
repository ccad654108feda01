"""A job's progress, in words for people. No I/O."""

import shlex
from collections.abc import Mapping

from executor.job.keys.program import argv_of
from executor.job.model import Job
from executor.job.packing import as_file
from executor.job.sweeps import size_of, values_of
from executor.mesos.statuses import STDERR_FOLLOWS
from executor.scheduler.policy.instance import LIVE, Fate, Instance, State
from executor.scheduler.policy.placement import HOST_PORT, SOME_GPUS
from executor.scheduler.policy.progress import Progress
from executor.scheduler.store.records import StoredJob
from isolators.base import log
from isolators.base.units import clock
from isolators.errors import Cause, one_line

_PUBLISHED_SHOWN = 4
_ASK_THE_AGENT = (
    "Check the job's paths on the agent, and that gpuexec is installed there or --executor-image is given; "
    "the agent's log has more."
)


def _state(instance: Instance) -> str:
    ending = instance.ending
    if instance.state in LIVE and (instance.is_stopping or instance.preempted_by):
        return "stopping"
    if not (ending and ending.exit_code and instance.state is State.FAILED):
        return instance.state
    why = "out of memory" if ending.cause == Cause.OOM else ending.signal
    return f"{instance.state} ({ending.exit_code}{f', {why}' if why else ''})"


def _pairs(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items()) or "-"


def _unnamed_ports(instance: Instance) -> list[str]:
    """Returns the first few of the published ports that are not among the instance's named `ports`."""
    named = [f":{number}->" for number in instance.ports.values()]
    others = [entry for entry in instance.published if not any(part in entry for part in named)]
    return [*others[:_PUBLISHED_SHOWN], "..."] if len(others) > _PUBLISHED_SHOWN else others


def _ports(instance: Instance) -> str:
    named = [f"{name}={number}" for name, number in instance.ports.items()]
    return " ".join([*named, *_unnamed_ports(instance)]) or "-"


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


def row(job: Job, instance: Instance, now: float, why_waiting: str = "") -> list[str]:
    ending, agent = instance.ending, None if instance.state is State.WAITING else instance.agent
    until = ending.at if ending else now
    cells = {
        "INSTANCE": str(instance.number),
        "STATE": _state(instance),
        "AGENT": agent.hostname if agent else "-",
        "ATTEMPT": str(instance.attempt),
        "TIME": clock(until - instance.launched) if instance.launched and until and agent else "-",
        "ADDRESS": agent.host if agent else "-",
        "PORTS": _ports(instance) if instance.state in LIVE else "-",
        "HEALTH": health(instance),
        "PARAMS": _pairs(values_of(job.params, instance.number)),
        "MESSAGE": _headline(ending.message) if ending and ending.exit_code else "-",
    }
    if instance.state is State.WAITING and why_waiting:
        cells["MESSAGE"] = (
            f"{cells['MESSAGE'].rstrip('.')}; it waits again: {why_waiting}"
            if cells["MESSAGE"] != "-"
            else why_waiting
        )
    return [cells[heading] for heading in headings(job)]


def whereabouts(job: Job, instance: Instance) -> str | None:
    """Says where a running instance can be reached, and its health. Returns None if it has neither."""
    if (
        instance.state is not State.RUNNING
        or not instance.agent
        or not (instance.ports or instance.published or instance.healthy is not None)
    ):
        return None
    who = f"instance {instance.number}" if job.instances > 1 else "the task"
    ports = "".join(f", {name} at {instance.agent.host}:{port}" for name, port in instance.ports.items())
    ports += "".join(f", {entry}" for entry in _unnamed_ports(instance))
    return f"{who} is {health(instance).strip('-') or 'running'} on {instance.agent.hostname}{ports}"


def tally_of(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[state]} {state}" for state in State if counts.get(state))


def tally(progress: Progress) -> str:
    return tally_of({state.value: count for state, count in progress.counts.items()})


def verdict(job: Job, instance: Instance, executor_said: str) -> tuple[int, str]:
    """Returns the log level and the words for an attempt that has ended."""
    assert instance.ending and instance.agent
    ending, text = instance.ending, instance.ending.message
    text += f" ({executor_said})" if executor_said else ""
    values = f" ({_pairs(values_of(job.params, instance.number))})" if job.params else ""
    who = f"instance {instance.number}{values} on {instance.agent.hostname}: " if job.instances > 1 else ""
    is_bystander = ending.fate in (Fate.KILLED, Fate.FINISHED) and (job.gang or instance.is_stopping)
    is_bystander = is_bystander and not ending.stopped_by
    if instance.state is State.WAITING:
        level = log.INFO if is_bystander or ending.fate is Fate.MISFIRE else log.WARNING
        return level, f"{who}{'the gang is' if job.gang else 'it is'} launched again, because {text}"
    if ending.by_mesos and instance.framework_id and ending.fate in (Fate.HOST, Fate.INVALID):
        text = f"{text.rstrip('. ')}. {_ASK_THE_AGENT}"
    says_itself = ending.is_plain and not (ending.exit_code and (job.processes or job.instances > 1))
    return log.INFO if says_itself or is_bystander else log.ERROR, who + text


def _cluster_rows(stored: StoredJob) -> list[tuple[str, str]]:
    if (to := stored.destination) is None:
        return []
    deployment = stored.deployment
    place = f"in {deployment.executor_image}" if deployment.executor_image else "on the agent's host"
    return [
        ("master", f"{to.master} (TLS)" if to.tls or to.ca_file else to.master),
        ("role", to.role),
        ("executor", f"{deployment.executor_command or 'gpuexec-executor'}, {place}"),
    ]


def describe(job: Job, stored: StoredJob, scheduler: str, *, sends_code: bool) -> str:
    """Returns what `submit --dry-run` prints. Variables and secrets are shown by name alone."""
    commands, taskfs = (
        [job.command, *(process.command for process in job.processes)],
        stored.deployment.taskfs,
    )
    placement = f"{job.placement}, as a gang" if job.gang else job.placement
    needs = {
        name: value
        for name, value in stored.demand.needs.items()
        if not name.startswith((SOME_GPUS, HOST_PORT))
    }
    rows = [
        ("scheduler", scheduler if stored.destination else f"{scheduler}, on its own host"),
        *_cluster_rows(stored),
        ("priority", job.priority),
        *(("after", job_id) for job_id in stored.after),
        *(("deadline", f"{seconds:g} s") for seconds in [stored.demand.deadline] if seconds),
        ("instances", f"{job.instances}, {placement}, {job.retries} retries"),
        ("each needs", ", ".join(f"{name} {value:.15g}" for name, value in needs.items() if value)),
        *(("constraint", str(constraint)) for constraint in stored.demand.constraints),
        ("image", job.image or (taskfs and f"{taskfs}, from the agent") or "none"),
        *([("code", "sent to the scheduler")] if sends_code else []),
        *(("command", shlex.join(argv_of(command))) for command in commands if command),
        *(("volume", str(volume)) for volume in job.volumes),
        *(("publish", entry) for entry in job.publish),
        *(("env", name) for name in job.env),
        *(("secret", name) for name in job.secrets),
        *(("file", str(as_file(file).path)) for file in job.files),
        *(("code", code.archive or code.image or "in the job") for code in [job.project] if code),
        *(("resume", folder) for folder in [job.resume] if folder),
        *(("user", user) for user in [job.user] if user),
        *(("params", _pairs(values_of(job.params, n))) for n in range(size_of(job.params)) if job.params),
    ]
    return "\n".join(f"{name:<11} {one_line(text)}" for name, text in rows)
