"""A job's progress, in words for people. No I/O."""

import shlex

from executor.framework.access import Destination
from executor.framework.instance import Fate, Instance, State
from executor.framework.placement import Demand
from executor.framework.progress import Progress
from executor.framework.task_builder import Deployment
from executor.job.model import Job, argv_of
from executor.job.packing import as_file
from isolators.base import log
from isolators.errors import one_line

HEADINGS = ("INSTANCE", "STATE", "AGENT", "ATTEMPT", "TIME", "MESSAGE")

_ASK_THE_AGENT = (
    "Check the job's paths on the agent, and that gpuexec is installed there or --executor-image is given; "
    "the agent's log has more."
)


def clock(seconds: float) -> str:
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def row(instance: Instance, now: float) -> tuple[str, ...]:
    ending = instance.ending
    code = f" ({ending.exit_code})" if ending and ending.known_code and instance.state is State.FAILED else ""
    is_placed, until = instance.state is not State.WAITING, ending.at if ending else now
    return (
        str(instance.number),
        instance.state + code,
        instance.agent.hostname if instance.agent and is_placed else "-",
        str(instance.attempt),
        clock(until - instance.launched) if instance.launched and until and is_placed else "-",
        ending.message.partition("\n")[0] if ending and ending.exit_code else "-",
    )


def tally(progress: Progress) -> str:
    return ", ".join(f"{progress.counts[state]} {state}" for state in State if progress.counts[state])


def verdict(job: Job, instance: Instance, is_stopping: bool, executor_said: str) -> tuple[int, str]:
    """The log level and the words for an attempt that has ended."""
    assert instance.ending and instance.agent
    ending, text = instance.ending, instance.ending.message
    text += f" ({executor_said})" if executor_said else ""
    who = f"instance {instance.number} on {instance.agent.hostname}: " if job.instances > 1 else ""
    is_bystander = ending.fate in (Fate.KILLED, Fate.FINISHED) and (job.gang or is_stopping)
    if instance.state is State.WAITING:
        level = log.INFO if is_bystander or ending.fate is Fate.MISFIRE else log.WARNING
        return level, f"{who}{'the gang is' if job.gang else 'it is'} launched again, because {text}"
    if ending.by_mesos and ending.fate in (Fate.HOST, Fate.INVALID):
        text = f"{text.rstrip('. ')}. {_ASK_THE_AGENT}"
    says_itself = ending.is_plain and not (ending.exit_code and (job.processes or job.instances > 1))
    return log.INFO if says_itself or is_bystander else log.ERROR, who + text


def describe(job: Job, demand: Demand, to: Destination, principal: str | None, deployment: Deployment) -> str:
    """For --dry-run. Variables and secrets are shown by name alone."""
    place = f"in {deployment.executor_image}" if deployment.executor_image else "on the agent's host"
    commands = [job.command, *(process.command for process in job.processes)]
    rows = [
        ("master", to.master + " (TLS)" * bool(to.tls or to.ca_file)),
        ("role", to.role + f", as {principal}" * bool(principal)),
        ("instances", f"{job.instances}, {job.placement}{', as a gang' * job.gang}, {job.retries} retries"),
        ("each needs", ", ".join(f"{name} {value:.15g}" for name, value in demand.needs.items() if value)),
        *(("constraint", str(constraint)) for constraint in demand.constraints),
        ("executor", f"{deployment.executor_command or 'gpuexec-executor'}, {place}"),
        ("image", job.image or (deployment.taskfs and f"{deployment.taskfs}, from the agent") or "none"),
        *(("command", shlex.join(argv_of(command))) for command in commands if command),
        *(("volume", str(volume)) for volume in job.volumes),
        *(("env", name) for name in job.env),
        *(("secret", name) for name in job.secrets),
        *(("file", str(as_file(file).path)) for file in job.files),
    ]
    return "\n".join(f"{name:<11} {one_line(text)}" for name, text in rows)
