"""The flags that an agent gives its command executor. They say what its isolators have decided."""

from collections.abc import Sequence
from typing import Any

import msgspec

from executor.mesos import wire
from isolators.errors import Failure

_JSON = ("task_command", "task_environment", "effective_capabilities", "bounding_capabilities")
# `task_launch_info` has only the mounts of the task's cgroups, which gpuexec gives every task anyway.
_NOT_NEEDED = ("launcher_dir", "task_launch_info")


class Flags(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The agent's flags for one task.

    A task with no image gets only `tty_slave_path`, since its executor already has its user and its
    capabilities."""

    rootfs: str | None = None
    sandbox_directory: str | None = None
    working_directory: str | None = None
    user: str | None = None
    task_supplementary_groups: tuple[int, ...] = ()
    task_command: wire.CommandInfo | None = None
    """The command to run in place of the TaskInfo's, where the image's entry point has a part in it."""
    task_environment: wire.Environment | None = None
    effective_capabilities: wire.CapabilityInfo | None = None
    bounding_capabilities: wire.CapabilityInfo | None = None
    tty_slave_path: str | None = None


def _value(name: str, text: str) -> Any:
    if name in _JSON:
        return msgspec.json.decode(text)
    return text.split(",") if name == "task_supplementary_groups" else text


def read_flags(words: Sequence[str]) -> Flags:
    """Reads the agent's flags. An unknown flag is refused, because it may be meant to confine the task."""
    pairs = (word.removeprefix("--").partition("=")[::2] for word in words)
    try:
        given = {name: _value(name, text) for name, text in pairs if name not in _NOT_NEEDED}
        return msgspec.convert(given, Flags, strict=False)
    except msgspec.DecodeError as error:
        raise Failure(
            f"gpuexec cannot read the flags that this agent gives its command executor: {error}",
            "It knows those of Mesos 1.11. Upgrade gpuexec, or take --launcher_dir off the agent.",
        ) from error
