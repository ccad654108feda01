"""Imports, while a supervisor has no task, what the usual GPU task would import before its command runs."""

from collections.abc import Callable

from isolators.base import process

_STEPS = (
    *("backend", "policy", "image", "command", "root", "user", "sandbox", "environment", "volumes"),
    *("output", "gpus", "edits", "mount_points", "start", "note_writes"),
)
_SUPERVISOR = "control", "handover", "quick_moves", "running", "watchers", "gpu_watch"
_MODULES = (
    "executor.documents.toml_text",
    "executor.backends.oci.backend",
    "executor.launch.launcher",
    *(f"executor.launch.steps.{name}" for name in _STEPS),
    "executor.images.resolve",
    *(f"executor.launch.{name}" for name in ("gpu_setup", "volume_folders", "pins", "own_rights")),
    "isolators.leasing.shared_leases",
    *(f"executor.supervisor.{name}" for name in _SUPERVISOR),
    "executor.results.list_writer",
    "executor.results.retention",
    "executor.state.accounts",
)


def read_ahead(until: Callable[[], bool]) -> None:
    """Stops early once `until` says that the task has come, since two processes then share the rest."""
    with process.starting_up():
        for name in _MODULES:
            if until():
                return
            __import__(name)
