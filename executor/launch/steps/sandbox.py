"""Makes the task's sandbox, and gives it to the task's user."""

import os

from executor import cleanup
from executor.launch.steps import Launch
from isolators.edits import User
from isolators.errors import Invalid, step

UNDONE_BY = (cleanup.keep_files,)
"""The sandbox outlasts the task. It goes when the task is forgotten, or with the Mesos sandbox."""


def _give_files(sandbox: str, owner: User) -> None:
    """Lets the task change the files that Mesos has fetched, which belong to the executor's user."""
    if owner.uid == os.geteuid():
        return
    for _, folders, files, fd in os.fwalk(sandbox):
        for name in (*folders, *files):
            os.chown(name, owner.uid, owner.gid, dir_fd=fd, follow_symlinks=False)


def run(launch: Launch) -> None:
    path, owner = launch.record.sandbox, launch.owner
    with step("make the task's sandbox"):
        if os.path.islink(path):
            raise Invalid(f"{path} is a link", "Remove it from what Mesos fetches into the sandbox.")
        os.makedirs(path, exist_ok=True)
        os.chown(path, owner.uid, owner.gid)
        if launch.job.inherit:
            _give_files(path, owner)
