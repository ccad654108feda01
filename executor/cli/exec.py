"""`gpuexec exec`: a command inside a running task, with its user, limits and GPUs."""

import argparse
import os
import signal
from contextlib import suppress

from executor.config import load_config, state_folder
from executor.documents import env_file
from executor.handles.lookup import names_a_job
from executor.job.flags import variables
from executor.state import records
from executor.state.history import History
from executor.supervisor import control
from executor.supervisor.local_run import ENDING_SIGNALS, OTHER_SIGNALS
from executor.supervisor.streams import Streams
from isolators.base.loop import Loop, Timer
from isolators.base.users import resolve_user
from isolators.errors import ASK_DOCTOR, EXIT_USAGE, EXITS_OF_A_BAD_COMMAND, Failure, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] TASK [--] COMMAND..."
    parser.add_argument("-i", "--interactive", action="store_true", help="pass standard input on")
    parser.add_argument("-t", "--tty", action="store_true", help="give it a terminal")
    parser.add_argument("-e", "--env", action="append", default=[], metavar="K=V")
    parser.add_argument("--env-file", action="append", default=[], metavar="FILE")
    parser.add_argument(
        "--env-json", metavar="FILE", help="variables as a JSON object, for values of any text"
    )
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="by default the task's")
    parser.add_argument("-w", "--workdir", metavar="FOLDER", help="by default the task's")
    parser.add_argument("task", metavar="TASK", help="a task of this host, or JOB.INSTANCE through your ssh")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND")


def _variables(args: argparse.Namespace) -> dict[str, str]:
    entries = [*(entry for path in args.env_file for entry in env_file.entries(path)), *args.env]
    return (env_file.from_json(args.env_json) if args.env_json else {}) | variables(entries)


def _flags(args: argparse.Namespace) -> list[str]:
    """For the same command on an agent."""
    flags = ["--interactive"] * args.interactive + ["--tty"] * args.tty
    flags += (f"--{name}={value}" for name in ("user", "workdir") if (value := getattr(args, name)))
    return flags


def _order(argv: list[str], args: argparse.Namespace, folder: str) -> control.Execute:
    """The user is looked up here, since the task's files could keep its supervisor waiting."""
    env = _variables(args)
    if not (args.user or args.workdir):
        return control.Execute(argv, env)
    root, task = control.open_files(folder)
    with root:
        user = resolve_user(root, args.user) if args.user else None
        if args.workdir and not (args.workdir.startswith("/") and root.is_folder(args.workdir)):
            raise Invalid(f"the task has no folder {args.workdir}", "Give the full path of one that it has.")
    if user and task.has_one_user:
        if user.uid != task.uid:
            raise Invalid(
                f"without root a task has one user, and this one's is {task.uid}",
                "Leave out --user: that user owns all of the image's files.",
            )
        user = None
    home = {"HOME": user.home} if user and user.uid != task.uid else {}
    return control.ExecuteAs(argv, home | env, user, args.workdir)


def main(args: argparse.Namespace) -> int:
    if not (argv := [*args.words, *["--"] * bool(args.words and args.command), *args.command]):
        raise Invalid("there is no command to run", "Give one after the task's id.", EXIT_USAGE)
    if not names_a_job(args.task):
        task_id = History(state_folder()).find(args.task).id
    else:
        from executor.cli import remote_shell
        from executor.handles.job import find_job

        record, number, _ = find_job(args.task)
        instance = remote_shell.running_instance(record, number)
        if not (task_id := remote_shell.local_task(record, instance) or ""):
            settings = load_config(args.config).submit
            return remote_shell.execute(record, instance, _flags(args), argv, settings, _variables(args))
    order = _order(argv, args, folder := records.folder_of(state_folder(), task_id))
    connection = control.connect(folder)
    # Asked first, because a command left in a suspended supervisor's queue would run at some later time.
    try:
        control.send(connection, control.AskUsage())
        control.receive(connection, control.TaskUsage)
    except TimeoutError:
        raise control.NoAnswer(task_id) from None
    loop, done, was_signalled = Loop(), control.Done(128 + signal.SIGKILL), False
    unanswered: list[Timer] = []
    streams, stdio = Streams(loop), []
    if not args.tty:
        stdin = streams.input() if args.interactive else os.open(os.devnull, os.O_RDONLY)
        stdio = [stdin, *streams.outputs(True, [None] * (1 if streams.are_one_file else 2))[0]]
    control.send(connection, order, stdio)
    for fd in stdio:
        os.close(fd)

    def hear() -> None:
        nonlocal done
        message, fds = control.receive(connection, control.Terminal | control.Done | control.TaskUsage)
        if isinstance(message, control.Terminal):
            streams.attach_terminal(fds[0], None, with_input=args.interactive)
        elif isinstance(message, control.TaskUsage):
            unanswered.pop().cancel()
        else:
            done = message or done
            loop.stop()

    def give_up() -> None:
        raise control.NoAnswer(task_id, "; it will end the command if it resumes")

    def on_signal(number: int) -> None:
        nonlocal was_signalled
        was_signalled |= number in ENDING_SIGNALS
        if number == signal.SIGWINCH:
            streams.resize_terminal()
            return
        with suppress(ConnectionError):
            # The command may ignore a signal, but the supervisor must show that it has passed it on.
            if not unanswered:
                unanswered.append(loop.after(control.ANSWER_SECONDS, give_up))
                control.send(connection, control.AskUsage())
            control.send(connection, control.Signal(number))

    loop.watch(connection.fileno(), hear)
    try:
        with loop.handling_signals((*ENDING_SIGNALS, *OTHER_SIGNALS), on_signal):
            loop.run()
    finally:
        streams.drain()
        streams.close(is_patient=not was_signalled)
    if done.error:
        remedy = "Check the command." if done.exit_code in EXITS_OF_A_BAD_COMMAND else ASK_DOCTOR
        raise Failure(f"cannot run {argv[0]!r}: {done.error}", remedy, exit_code=done.exit_code)
    return done.exit_code
