"""Runs a command in a task on another machine through the user's own ssh, for `exec JOB.N` and `submit
-it`."""

import os
import re
import shlex
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from executor.config.submit import SubmitSettings
from executor.handles.contract import Command
from executor.scheduler.client.ssh import Address, start_ssh
from executor.scheduler.policy.instance import Instance
from isolators.base import log
from isolators.errors import Failure

SSH_FAILED = 255
_LOGOUT_SECONDS = 2.0
# Only root can reach an agent's tasks, so any other login goes through sudo.
_AS_ROOT = ("sh", "-c", '[ "$(id -u)" = 0 ] || set -- sudo "$@"; exec "$@"', "sh", "gpuexec")
# This script keeps a line of its input in a private file in memory until that input ends. The file loses its
# name before it is written, so nothing is left however the connection ends.
_HOLD = (
    'file=$(mktemp -p /dev/shm) && exec 3>"$file" && rm "$file" && head -n 1 >&3 '
    '&& echo "gpuexec-held /proc/$$/fd/3" && read -r end'
)


@contextmanager
def _held_on(
    host: str, options: Sequence[str], env: Mapping[str, str], settings: SubmitSettings
) -> Iterator[str]:
    """Gives the path of a file on the host that holds the variables, as JSON, until the block ends.

    Every user of either machine can read a command line. sshd and sudo drop variables, and the command's own
    input may be a terminal, which echoes. So the variables go as the input of a connection of their own."""
    line = msgspec.json.encode(env) + b"\n"
    holder = start_ssh(settings, ["-T", *options], host, shlex.join(["sh", "-c", _HOLD]), subprocess.PIPE)
    assert holder.stdin and holder.stdout
    try:
        with suppress(BrokenPipeError):
            holder.stdin.write(line)
            holder.stdin.flush()
        # A login script may print something first.
        answers = (re.search(rb"gpuexec-held (/proc/[0-9]+/fd/3)$", said) for said in holder.stdout)
        if not (answer := next(filter(None, answers), None)):
            remedy = f"Make `ssh {host} mktemp -p /dev/shm` work, or set submit.ssh in the config."
            raise Failure(f"cannot send the variables to {host}", remedy, exit_code=SSH_FAILED)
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


def _flags(command: Command) -> list[str]:
    """Returns the flags with which `gpuexec exec` on the agent runs the same command, less its variables."""
    flags = []
    if command.interactive:
        flags.append("--interactive")
    if command.tty:
        flags.append("--tty")
    if command.user:
        flags.append(f"--user={command.user}")
    if command.workdir:
        flags.append(f"--workdir={command.workdir}")
    return flags


def _execute(address: Address, task_id: str, command: Command, settings: SubmitSettings, *more: str) -> int:
    """Runs `gpuexec exec` on another machine, with `more` flags, and returns the command's exit code."""
    host, flags = address.destination, [*more, *_flags(command)]
    # A terminal of ssh's would hide the end of a file or a pipe. gpuexec gives the command its own anyway.
    is_piped = command.interactive and not os.isatty(0)
    options = [
        "-tt" if command.tty and not is_piped else "-T",
        *address.options,
        *([] if command.interactive else ["-n"]),
    ]
    with ExitStack() as stack:
        if command.env:
            flags.append(
                f"--env-json={stack.enter_context(_held_on(host, address.options, command.env, settings))}"
            )
        remote = f"{address.program} {shlex.join(['exec', *flags, task_id, '--', *command.argv])}"
        return _exit_code_of(start_ssh(settings, options, host, remote), host)


def on_agent(task_id: str, instance: Instance, command: Command, settings: SubmitSettings) -> int:
    assert instance.agent
    # The agent chooses its own hostname, and ssh gives some characters a meaning. An odd name is not used.
    is_plain = instance.agent.hostname.replace("-", "").replace(".", "").replace("_", "").isalnum()
    host = instance.agent.hostname if is_plain else instance.agent.host.strip("[]")
    return _execute(
        Address(host, [], settings.agent_gpuexec or shlex.join(_AS_ROOT)), task_id, command, settings
    )


def through_scheduler(address: str, task_id: str, command: Command, settings: SubmitSettings) -> int:
    """Has the scheduler's machine run the command, as the user would after logging in there."""
    return _execute(
        Address.parse(address), task_id.rpartition(".")[0], command, settings, "--scheduler=local"
    )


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
    if code == SSH_FAILED:
        log.warning("if ssh has failed, make `ssh %s` work, or set submit.ssh in the config", host)
    return code if code >= 0 else 128 - code
