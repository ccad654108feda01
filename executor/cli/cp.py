"""`gpuexec cp`: copies from the sandbox of a submitted job, or from a task of this host."""

import argparse
import os
import stat
import sys
from collections.abc import Iterator

from executor.cli import sandbox_copy
from executor.cli.jobs import find_job, instances_of
from executor.cli.references import names_a_job
from executor.cli.sandbox_copy import LeftOut, LocalSandbox, RemoteSandbox, Sandbox, TaskFiles
from executor.config import state_folder
from executor.framework.agent_files import AgentFiles
from executor.framework.observe import Observer
from executor.state import records
from executor.state.history import History
from executor.supervisor import control
from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.edits import plain_path
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid, one_line, step
from isolators.filesystem import SANDBOX_PATH


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="ID:PATH",
        help="a job, JOB.INSTANCE[.ATTEMPT] or a task; a path in its sandbox, or any in a running task",
    )
    parser.add_argument("-L", "--follow-link", action="store_true", help="outside the sandbox too")
    parser.add_argument("target", metavar="DEST", help="a file or a folder, or - for standard output")


def _in_sandbox(path: str) -> str:
    relative = os.path.relpath(os.path.join(SANDBOX_PATH, path), SANDBOX_PATH)
    if relative.split("/")[0] == "..":
        remedy = f"Have the task write under {SANDBOX_PATH}, which is its $MESOS_SANDBOX."
        raise Invalid(f"{path} is not in the task's sandbox", remedy, EXIT_USAGE)
    return relative


def _sandboxes(name: str) -> Iterator[tuple[int | None, Sandbox]]:
    """Each comes with its instance's number where the job has several."""
    if not names_a_job(name):
        task = History(state_folder()).find(name)
        with step("open the task's sandbox"):
            root = Root(f"{task.folder}/sandbox")
        with root:
            yield None, LocalSandbox(root)
        return
    record, number, _ = found = find_job(name, any_attempt=True)
    observer, is_one = Observer(record), number is not None or record.job.instances == 1
    if not (launched := [i for i in instances_of(found, observer) if i.agent]):
        raise Failure(f"{name} has not been launched", "`gpuexec ps` shows its state.")
    for instance in launched:
        yield (
            None if is_one else instance.number,
            RemoteSandbox(AgentFiles(record, instance, observer.access)),
        )


def _copy(sandbox: Sandbox, path: str, target: str, *, contents_only: bool) -> None:
    mode = sandbox_copy.mode_of(sandbox, path)
    if target == "-":
        if not stat.S_ISREG(mode):
            raise Invalid(f"{path} is not a file", "Copy it to a folder.", EXIT_USAGE)
        sys.stdout.buffer.writelines(sandbox.chunks(path))
        return
    with step(f"copy to {target}"):
        if target.endswith("/"):
            os.makedirs(target, exist_ok=True)
        if os.path.isdir(target) and not contents_only:
            target = os.path.join(target, os.path.basename(path))
        if os.path.exists(target) and not (os.path.isfile(target) or os.path.isdir(target)):
            raise Invalid(f"{target} is not a file or a folder", "Use - for standard output.", EXIT_USAGE)
        for left_out in sandbox_copy.copy(sandbox, path, mode, os.path.realpath(target)):
            log.warning("left out: %s", one_line(left_out))


def _copy_from_running(name: str, path: str, args: argparse.Namespace) -> None:
    if (task := History(state_folder()).find(name)).ended:
        remedy = "Copy while it runs, or have it write to a volume."
        raise Failure(f"{path} is not in the task's sandbox, and went when the task ended", remedy)
    root, _ = control.open_files(records.folder_of(state_folder(), task.id))
    with root:
        files, plain = TaskFiles(root, follows_links=args.follow_link), plain_path(path)
        try:
            _copy(files, plain, args.target, contents_only=plain == "/" or path.endswith("/."))
        except LeftOut as reason:
            raise Invalid(str(reason), "Name another path.", EXIT_USAGE) from reason


def main(args: argparse.Namespace) -> int:
    name, colon, given = args.source.partition(":")
    if not (name and colon):
        raise Invalid(f"{args.source!r} is not ID:PATH", "To send a file to a task, use --file.", EXIT_USAGE)
    if given.startswith("/") and not (is_within(plain_path(given), SANDBOX_PATH) or names_a_job(name)):
        _copy_from_running(name, given, args)
        return 0
    path, code = _in_sandbox(given), 0
    for number, sandbox in _sandboxes(name):
        target = args.target if number is None or args.target == "-" else f"{args.target}/{number}/"
        try:
            _copy(sandbox, path, target, contents_only=path == "." or given.endswith("/."))
        except Failure as failure:
            if number is None:
                raise
            log.error("instance %d: %s", number, failure)
            code = EXIT_LAUNCH_FAILED
    return code
