"""What a task inherits from its executor: the variables, volumes and files that its framework declared.

Marathon, Chronos, Singularity and Cook put these on the ExecutorInfo, and expect the command to have them, as
it would under Mesos's command executor. What is there for the executor's own sake is never passed on.
"""

import os
from collections.abc import Collection, Iterable, Mapping

from executor.job.request import PRIVATE_FOLDER
from executor.mesos import wire
from executor.state.history import LOG_FILE
from isolators.base import storage
from isolators.base.paths import is_within
from isolators.base.volumes import Volume
from isolators.errors import Invalid

_OUR_VARIABLES = ("GPUEXEC_", "LIBPROCESS_", "MESOS_EXECUTOR_AUTHENTICATION_TOKEN", "MESOS_SANDBOX")
# What the agent and its shell have added to an image's own variables.
_THE_AGENTS_VARIABLES = ("MESOS_", "PWD", "OLDPWD", "SHLVL")
_OUR_FILES = ("stdout", "stderr", LOG_FILE, PRIVATE_FOLDER)
_TASKS_FOLDER = "sandbox"


def without_ours(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not name.startswith(_OUR_VARIABLES)}


def declared_variables(executor: wire.ExecutorInfo, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that the framework declared for the executor, less gpuexec's own.

    The agent has resolved those that are secrets, so their values come from the executor's environment."""
    return without_ours(
        {v.name: environ.get(v.name, "") if v.secret else v.value for v in executor.variables}
    )


def image_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the ENV of the executor's image, for a task that runs in that image."""
    # The single-file executor has renamed variables such as LD_PRELOAD, to keep them out of its own Python.
    kept = without_ours({name.removeprefix("GPUEXEC_ORIGINAL_"): environ[name] for name in environ}).items()
    return {name: value for name, value in kept if not name.startswith(_THE_AGENTS_VARIABLES)}


def volumes_for_task(
    volumes: Iterable[wire.MesosVolume], task_sandbox: str, *, has_image: bool
) -> tuple[Volume, ...]:
    """Returns the task's mounts for the volumes that Mesos has mounted for the executor.

    A task with no image needs none for the absolute paths, which it sees already."""
    return tuple(
        Volume(
            v.container_path, os.path.normpath(os.path.join(task_sandbox, v.container_path)), v.mode == "RO"
        )
        for v in volumes
        if not v.is_taskfs and (has_image or not v.container_path.startswith("/"))
    )


class FetchedFiles:
    """What Mesos has put in the sandbox, less the executor's own files."""

    def __init__(self, sandbox: str, own_files: Collection[str], mount_points: Collection[str]) -> None:
        self._sandbox = os.path.realpath(sandbox)
        self._ours = {os.path.realpath(os.path.join(sandbox, path)) for path in (*_OUR_FILES, *own_files)}
        self._mounts = {os.path.normpath(os.path.join(self._sandbox, path)) for path in mount_points}

    def path_of(self, name: str) -> str:
        """Returns the real path of a file that a flag names, and raises Invalid unless it is the task's.

        The executor is root, so it must read none of the agent's files for a task."""
        path = os.path.realpath(os.path.join(self._sandbox, name))
        if not is_within(path, self._sandbox) or any(is_within(path, ours) for ours in self._ours):
            raise Invalid(
                f"{name} is not one of the task's files, and an executor reads none of its host's",
                "Have Mesos fetch it into the sandbox, and give its path there.",
            )
        return path

    def _move(self, folder: str, target: str) -> None:
        staying = self._ours | self._mounts
        for name in os.listdir(folder):
            if (path := f"{folder}/{name}") in staying:
                continue
            if any(is_within(inner, path) for inner in staying):
                os.mkdir(f"{target}/{name}")
                self._move(path, f"{target}/{name}")
                continue
            os.rename(path, f"{target}/{name}")
            if path != (tasks := f"{self._sandbox}/{_TASKS_FOLDER}"):
                moved = f"{tasks}/{os.path.relpath(path, self._sandbox)}"
                os.symlink(os.path.relpath(moved, folder), path)

    def hand_over(self) -> None:
        """Moves the fetched files into the task's sandbox, where the task may change or remove them.

        A link stays in the place of each, for whatever knows the old path, such as `--image ./app.tar`."""
        # The files go by way of another folder, because one of them may itself be called `sandbox`.
        os.mkdir(staging := storage.make_folder(f"{self._sandbox}/{PRIVATE_FOLDER}") + "/fetched")
        self._move(self._sandbox, staging)
        os.rename(staging, f"{self._sandbox}/{_TASKS_FOLDER}")
