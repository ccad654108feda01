"""The list of launch steps: it is complete, each step names its undoing, and an unused step costs nothing."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from executor import cleanup, documents
from executor.config import Config
from executor.job.model import Job
from executor.job.request import TaskRequest
from executor.launch import steps
from executor.launch.launcher import plan

UNDOINGS = {cleanup.end_container, cleanup.free_gpus, cleanup.keep_files, cleanup.remove_folders}
FILES = [module.name for module in pkgutil.iter_modules(steps.__path__)]


def planned(job=None, **request):
    job = documents.convert({"command": ["true"]} | (job or {}), Job, "the job")
    return plan(TaskRequest(id="t", job=job, holder="t", state_dir="/state", **request), Config())


def used(job=None, **request):
    return [name for name, is_used in planned(job, **request).items() if is_used]


def test_every_file_of_a_step_is_in_the_list():
    assert sorted(planned() | planned(only_fetches=True)) == sorted(FILES)


@pytest.mark.parametrize("name", FILES)
def test_a_step_is_undone_only_by_what_every_clean_up_runs(name):
    assert set(importlib.import_module(f"{steps.__name__}.{name}").UNDONE_BY) <= UNDOINGS


def test_a_dry_run_takes_the_same_steps_until_the_container_would_start():
    job = {"resume": "/shared", "network": "private"}
    real, dry = used(job, has_output=True), used(job, has_output=True, dry_run=True)
    assert dry == [*real[: real.index("start")], "dry_run"]


def test_a_task_holds_no_gpu_while_it_waits_for_its_resume_folder_or_is_refused_a_network():
    order = used({"resume": "/shared", "network": "private"})
    assert max(order.index("resume"), order.index("network")) < order.index("gpus")


def test_the_steps_of_a_plain_task_import_nothing_that_only_other_tasks_need():
    modules = ", ".join(f"{steps.__name__}.{name}" for name in used(has_output=True))
    script = f"import sys, executor.launch.launcher, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    others = ("gpu_setup", "policy", "pins", "plugins", "resume", "routers", "volume_folders")
    assert not set(loaded.split()) & {
        "isolators.gpu.isolator",
        *(f"executor.launch.{name}" for name in others),
    }
