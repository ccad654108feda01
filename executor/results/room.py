"""Refuses a new task while the state folder's disk is nearly full, so that running ones can finish."""

import os

from isolators.base.units import Size
from isolators.errors import Failure, one_line

_SHARE = 0.1
_ENOUGH_BYTES, _ENOUGH_FILES = 2 << 30, 20_000
_MOST_NAMED = 5


def shortage(state_dir: str) -> str | None:
    disk = os.statvfs(state_dir)
    free, size = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    if free < min(size * _SHARE, _ENOUGH_BYTES):
        return f"{Size(free)} of {Size(size)} is free"
    if disk.f_favail < min(disk.f_files * _SHARE, _ENOUGH_FILES):
        return f"it has room for {disk.f_favail} more files"
    return None


def _largest_holders(state_dir: str) -> str:
    from executor.results.retention import ended_tasks
    from executor.results.tally import Tally

    holders = [
        (each.kept.size, f"task {each.task.id}" + (f" {one_line(each.task.name)}" if each.task.name else ""))
        for each in ended_tasks(state_dir)
    ]
    stores = {"images": "images", "volumes": "named volumes", "drivers": "drivers", "tasks": "running tasks"}
    stores["jobs"] = "submitted jobs"
    holders += ((Tally().add(f"{state_dir}/{folder}").size, name) for folder, name in stores.items())
    largest = sorted(holders, reverse=True)[:_MOST_NAMED]
    return ", ".join(f"{name} ({Size(size)})" for size, name in largest if size)


def check_room(state_dir: str, *, names_holders: bool = True) -> None:
    """`names_holders` must be False where the error goes to a user who may not see the others' tasks."""
    if (lack := shortage(state_dir)) and not names_holders:
        raise Failure(f"the disk of {state_dir} is nearly full: {lack}", "Have the operator free some.")
    if lack:
        holders = _largest_holders(state_dir)
        raise Failure(
            f"the disk of {state_dir} is nearly full: {lack}"
            + (f". The most is held by {holders}" if holders else ", and gpuexec holds none of the rest"),
            "Free some with `gpuexec rm TASK`, `gpuexec prune`, `gpuexec image gc` or `gpuexec volume rm`, "
            "or set GPUEXEC_STATE_DIR to a folder on a larger disk.",
        )
