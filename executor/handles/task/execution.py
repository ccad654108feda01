"""Runs a further command in a running task, by asking its supervisor, and stays with it until it exits."""

import os
import signal
import socket
from contextlib import suppress

from executor.handles.contract import Command
from executor.state import records
from executor.supervisor import control
from executor.supervisor.local_run import ENDING_SIGNALS, OTHER_SIGNALS
from executor.supervisor.streams import Streams
from isolators.base.loop import Loop, Timer
from isolators.base.users import resolve_user
from isolators.errors import ASK_DOCTOR, EXIT_USAGE, EXITS_OF_A_BAD_COMMAND, Failure, Invalid


def _request(command: Command, folder: str) -> control.Execute:
    """Makes the message for the supervisor. The user is looked up in this process, because reading the
    task's files could keep the supervisor waiting."""
    argv, env, workdir = command.argv, command.env, command.workdir
    if not (command.user or workdir):
        return control.Execute(argv, env)
    root, task = control.open_files(folder)
    with root:
        user = resolve_user(root, command.user) if command.user else None
        if workdir and not (workdir.startswith("/") and root.is_folder(workdir)):
            raise Invalid(f"the task has no folder {workdir}", "Give the full path of one that it has.")
    if user and task.has_one_user:
        if user.uid != task.uid:
            raise Invalid(
                f"without root a task has one user, and this one's is {task.uid}",
                "Leave out --user: that user owns all of the image's files.",
            )
        user = None
    home = {"HOME": user.home} if user and user.uid != task.uid else {}
    return control.Execute(argv, home | env, user, workdir)


class _Relay:
    """Carries streams and signals between this process and one command in a task."""

    def __init__(self, connection: socket.socket, task_id: str, command: Command, is_confined: bool) -> None:
        self._connection, self._task_id, self._command = connection, task_id, command
        self._is_confined = is_confined
        self._loop = Loop()
        self._streams = Streams(self._loop)
        # The command dies with its task, and the connection then closes with no answer.
        self._done = control.Done(128 + signal.SIGKILL)
        self._was_signalled = False
        self._answer_deadline: Timer | None = None

    def _stdio(self) -> list[int]:
        """Returns the command's ends of its streams, or none if the supervisor is to make a terminal."""
        if self._command.tty:
            return []
        streams = self._streams
        if self._command.interactive:
            stdin = streams.input(as_pipe=self._is_confined)
        elif self._is_confined:
            stdin, writer = os.pipe()
            os.close(writer)
        else:
            stdin = os.open(os.devnull, os.O_RDONLY)
        return [stdin, *streams.outputs(True, [None] * (1 if streams.are_one_file else 2))[0]]

    def _on_message(self) -> None:
        message, fds = control.receive(self._connection, control.Terminal | control.Done | control.TaskUsage)
        if isinstance(message, control.Terminal):
            self._streams.attach_terminal(fds[0], None, with_input=self._command.interactive)
        elif isinstance(message, control.TaskUsage):
            assert self._answer_deadline
            self._answer_deadline.cancel()
            self._answer_deadline = None
        else:
            self._done = message or self._done
            self._loop.stop()

    def _give_up(self) -> None:
        raise control.NoAnswer(self._task_id, "; it will end the command if it resumes")

    def _on_signal(self, number: int) -> None:
        self._was_signalled |= number in ENDING_SIGNALS
        if number == signal.SIGWINCH:
            self._streams.resize_terminal()
            return
        with suppress(ConnectionError):
            # The command may ignore a signal, but the supervisor must show that it has passed it on.
            if self._answer_deadline is None:
                self._answer_deadline = self._loop.after(control.ANSWER_SECONDS, self._give_up)
                control.send(self._connection, control.AskUsage())
            control.send(self._connection, control.Signal(number))

    def run(self, request: control.Execute) -> control.Done:
        stdio = self._stdio()
        control.send(self._connection, request, stdio)
        for fd in stdio:
            os.close(fd)
        self._loop.watch(self._connection.fileno(), self._on_message)
        try:
            with self._loop.handling_signals((*ENDING_SIGNALS, *OTHER_SIGNALS), self._on_signal):
                self._loop.run()
        finally:
            self._streams.drain()
            self._streams.close(is_patient=not self._was_signalled)
        return self._done


def _run(
    connection: socket.socket, task_id: str, command: Command, request: control.Execute, *, is_confined: bool
) -> int:
    # The supervisor must answer first. A command left in a suspended one's queue would run much later.
    try:
        control.send(connection, control.AskUsage())
        control.receive(connection, control.TaskUsage)
    except TimeoutError:
        raise control.NoAnswer(task_id) from None
    done = _Relay(connection, task_id, command, is_confined).run(request)
    if done.error:
        remedy = "Check the command." if done.exit_code in EXITS_OF_A_BAD_COMMAND else ASK_DOCTOR
        raise Failure(f"cannot run {command.argv[0]!r}: {done.error}", remedy, exit_code=done.exit_code)
    return done.exit_code


def execute(state_dir: str, task_id: str, command: Command) -> int:
    """Runs the command in a task of this host, with the task's limits and GPUs, and returns its exit code."""
    folder = records.folder_of(state_dir, task_id)
    request = _request(command, folder)
    with control.connect(folder) as connection:
        return _run(connection, task_id, command, request, is_confined=False)


def execute_confined(connection: socket.socket, task_id: str, command: Command) -> int:
    """Does the same on a connection that the team's scheduler has made, and so only as the task's user."""
    if command.user:
        raise Invalid("only root may name another user", "Leave out --user.", EXIT_USAGE)
    request = control.Execute(command.argv, command.env, cwd=command.workdir)
    # A descriptor does not bring its timeout along.
    connection.settimeout(control.ANSWER_SECONDS)
    return _run(connection, task_id, command, request, is_confined=True)
