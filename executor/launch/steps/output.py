"""Makes $GPUEXEC_OUTPUT, the folder in the sandbox where the task puts its results."""

import os
from contextlib import suppress

from executor import cleanup
from executor.job.keys.program import OUTPUT_FOLDER
from executor.launch.steps import Launch
from isolators.base.rootfs import Root
from isolators.errors import step

UNDONE_BY = (cleanup.keep_files,)
"""The folder is part of the sandbox."""


def run(launch: Launch) -> None:
    sandbox, owner = launch.record.sandbox, launch.owner
    # If the job has carried a file of that name, or Mesos has fetched one, the file stays in its place.
    with step("make the task's folders"), suppress(NotADirectoryError), Root(sandbox) as root:
        root.make_folder(OUTPUT_FOLDER)
        with root.locate(OUTPUT_FOLDER, follow=False) as at:
            os.chown(at.name, owner.uid, owner.gid, dir_fd=at.folder_fd, follow_symlinks=False)
        source = None if launch.request.sandbox_path else f"{sandbox}/{OUTPUT_FOLDER}"
        launch.give_folder("GPUEXEC_OUTPUT", OUTPUT_FOLDER, source)
