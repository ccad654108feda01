"""Chooses the tests that `scripts/test` runs without --full. They must take under six minutes on two cores."""

_WHOLE_FOLDERS = {"unit", "release"}
# These have the main job in each deployment, and the features that most changes touch.
_FILES = {
    "host": "accounting cdi config docker_backend handover images observer project queue_on_one_box queue_trust "
    "resuming rootless run stopping supervision wrapper",
    "mesos": "command_executor executor frameworks launcher_dir odd_results own_rights own_rootfs queue results "
    "single_file submit task_processing walkthrough",
}


def is_in_short_run(item):
    """A test in one of those folders or files is in the short run, unless it is marked `slow`."""
    folder, name = item.path.parent.name, item.path.stem.removeprefix("test_")
    is_chosen = folder in _WHOLE_FOLDERS or name in _FILES.get(folder, "").split()
    return is_chosen and not item.get_closest_marker("slow")
