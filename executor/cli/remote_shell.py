"""`gpuexec exec JOB.N` and `submit -it`: a command in a task on its agent, through the user's own ssh."""

import re
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from msgspec.structs import replace

from executor.config import state_folder
from executor.config.submit import SubmitSettings
from executor.framework.instance import Instance, State, task_id_of
from executor.framework.observe import Observer
from executor.framework.record import JobRecord
from executor.job import templates
from executor.job.keys.program import argv_of
from executor.job.model import Job
from executor.state.history import History
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid

_SSH_FAILED = 255
_LOGOUT_SECONDS = 2.0
# An agent's tasks are root's.
_AS_ROOT = ("sh", "-c", '[ "$(id -u)" = 0 ] || set -- sudo "$@"; exec "$@"', "sh", "gpuexec")
# Keeps a line of its input in a private file in memory until that input ends. The file loses its name before
# it is written, so nothing is left however the connection ends.
_HOLD = (
    'file=$(mktemp -p /dev/shm) && exec 3>"$file" && rm "$file" && head -n 1 >&3 '
    '&& echo "gpuexec-held /proc/$$/fd/3" && read -r end'
)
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


def _start_ssh(
    settings: SubmitSettings, options: Sequence[str], host: str, remote: str, stream: int | None = None
) -> "subprocess.Popen[bytes]":
    """`stream` is for ssh's standard input and output, which by default are ours."""
    try:
        return subprocess.Popen([*settings.ssh, *options, "--", host, remote], stdin=stream, stdout=stream)
    except OSError as error:
        remedy = "Install OpenSSH's client, or set submit.ssh in the config."
        raise Failure(f"cannot run {settings.ssh[0]}: {error.strerror}", remedy) from error


@contextmanager
def _held_on(host: str, env: Mapping[str, str], settings: SubmitSettings) -> Iterator[str]:
    """Gives the path of a file on the agent that holds the variables, as JSON, until the block ends.

    Every user of either machine can read a command line. sshd and sudo drop variables, and the command's own
    input may be a terminal, which echoes. So the variables go as the input of a connection of their own."""
    line = msgspec.json.encode(env) + b"\n"
    holder = _start_ssh(settings, ["-T"], host, shlex.join(["sh", "-c", _HOLD]), subprocess.PIPE)
    assert holder.stdin and holder.stdout
    try:
        with suppress(BrokenPipeError):
            holder.stdin.write(line)
            holder.stdin.flush()
        # A login script may print something first.
        answers = (re.search(rb"gpuexec-held (/proc/[0-9]+/fd/3)$", said) for said in holder.stdout)
        if not (answer := next(filter(None, answers), None)):
            remedy = f"Make `ssh {host} mktemp -p /dev/shm` work, or set submit.ssh in the config."
            raise Failure(f"cannot send the variables to {host}", remedy, exit_code=_SSH_FAILED)
        yield answer[1].decode()
    finally:
        with suppress(BrokenPipeError):
            holder.stdin.close()
        try:
            holder.wait(_LOGOUT_SECONDS)
        except subprocess.TimeoutExpired:
            holder.kill()
            holder.wait()
        holder.stdout.close()


def execute(
    record: JobRecord,
    instance: Instance,
    flags: Sequence[str],
    argv: Sequence[str],
    settings: SubmitSettings,
    env: Mapping[str, str] | None = None,
) -> int:
    """`flags` are those of `gpuexec exec`, and `env` its variables. Returns the command's exit code."""
    assert instance.agent
    # The agent has chosen its name, and ssh would take some characters for more than that.
    is_plain = instance.agent.hostname.replace("-", "").replace(".", "").replace("_", "").isalnum()
    host = instance.agent.hostname if is_plain else instance.agent.host.strip("[]")
    options = ["-tt" if "--tty" in flags else "-T", *["-n"] * ("--interactive" not in flags)]
    with ExitStack() as stack:
        if env:
            flags = [*flags, f"--env-json={stack.enter_context(_held_on(host, env, settings))}"]
        words = ["exec", *flags, task_id_of(record.id, instance), "--", *argv]
        remote = f"{settings.agent_gpuexec or shlex.join(_AS_ROOT)} {shlex.join(words)}"
        return _exit_code_of(_start_ssh(settings, options, host, remote), host)


def _exit_code_of(ssh: "subprocess.Popen[bytes]", host: str) -> int:
    """Waits for ssh, and ends it if this process is told to end."""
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
