"""`gpuexec exec JOB.N` and `submit -it`: a command in a task on its agent, through the user's own ssh."""

import shlex
import signal
import subprocess
from collections.abc import Sequence

from msgspec.structs import replace

from executor.config import state_folder
from executor.config.submit import SubmitSettings
from executor.framework.instance import Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.record import JobRecord
from executor.job import templates
from executor.job.model import Job, argv_of
from executor.state.history import History
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid

_SSH_FAILED = 255
# An agent's tasks are root's.
_AS_ROOT = ("sh", "-c", '[ "$(id -u)" = 0 ] || set -- sudo "$@"; exec "$@"', "sh", "gpuexec")
_SHELL = "command -v bash >/dev/null && exec bash; exec sh"
_IDLE = "trap 'exit 0' TERM; while :; do sleep 3600 & wait $! || exit; done"


def running_instance(record: JobRecord, number: int | None) -> Instance:
    if number is None and record.job.instances > 1:
        remedy = f"Name one, as in {record.id}.0."
        raise Invalid(f"{record.id} has {record.job.instances} instances", remedy, EXIT_USAGE)
    if (instance := Observer(record).progress().instances[number or 0]).state is not State.RUNNING:
        problem = f"{record.id}.{instance.number} is not running: it is {instance.state}"
        raise Failure(problem, "`gpuexec logs` and `cp` reach what it has left.")
    return instance


def local_task(record: JobRecord, instance: Instance) -> str | None:
    """Its id here, if this machine is its agent and the caller may see it."""
    wanted = task_id_of(record.id, instance)
    return next((task.id for task in History(state_folder()).all() if task.mesos_task_id == wanted), None)


def execute(
    record: JobRecord, instance: Instance, flags: Sequence[str], argv: Sequence[str], settings: SubmitSettings
) -> int:
    """`flags` are those of `gpuexec exec`. Returns the command's exit code."""
    assert instance.agent
    # The agent has chosen its name, and ssh would take some characters for more than that.
    is_plain = instance.agent.hostname.replace("-", "").replace(".", "").replace("_", "").isalnum()
    host = instance.agent.hostname if is_plain else instance.agent.host.strip("[]")
    words = ["exec", *flags, task_id_of(record.id, instance), "--", *argv]
    remote = f"{settings.agent_gpuexec or shlex.join(_AS_ROOT)} {shlex.join(words)}"
    options = ["-tt" if "--tty" in flags else "-T", *["-n"] * ("--interactive" not in flags)]
    try:
        ssh = subprocess.Popen([*settings.ssh, *options, "--", host, remote])
    except OSError as error:
        remedy = "Install OpenSSH's client, or set submit.ssh in the config."
        raise Failure(f"cannot run {settings.ssh[0]}: {error.strerror}", remedy) from error
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        ssh.send_signal(signal.SIGTERM)

    ending = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
    earlier = {number: signal.signal(number, pass_on) for number in ending}
    code = ssh.wait()
    for number, handler in earlier.items():
        signal.signal(number, handler)
    if received:
        return 128 + received[0]
    if code == _SSH_FAILED:
        log.warning("if ssh has failed, make `ssh %s` work, or set submit.ssh in the config", host)
    return code if code >= 0 else 128 - code


def as_session(job: Job) -> tuple[Job, list[str]]:
    """For `submit -it`: a job that only holds its place, and the command to run in that."""
    if job.instances > 1 or job.processes or job.retries:
        remedy = "Submit it with --detach, and use `gpuexec exec -it JOB.N`."
        raise Invalid(
            "-i and -t are for one instance of a single command, with no retries", remedy, EXIT_USAGE
        )
    filled = templates.with_params(job)
    entrypoint = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint or ()
    argv = [*filter(None, entrypoint), *(argv_of(filled.command) if filled.command else ())]
    return replace(job, command=_IDLE, entrypoint=""), argv or argv_of(_SHELL)
