"""The test kit, as someone who has only the package uses it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import assert_refused, need
from support.host import BIN

from executor import api

MANUAL = Path(__file__).parents[2] / "docs/test-kit.md"
SIMULATE = BIN / "gpuexec", "simulate", "--mesos"


def pytest_in(folder, text, *flags, before=(), **options):
    (folder / "test_theirs.py").write_text(text)
    command = *before, sys.executable, "-m", "pytest", "-qrs", "-p", "no:cacheprovider", *flags
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, **options).stdout


def test_the_manuals_tests_pass(folder):
    examples = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    said = pytest_in(folder, "\n".join(examples), "--strict-markers", "-Werror")
    assert "2 passed" in said and len(examples[0].splitlines()) <= 20, said


def test_a_marker_gives_the_master_mesoss_default_allocation_interval(folder):
    text = """import pytest
@pytest.mark.default_allocation
def test(mesos_cluster):
    assert {"name": "allocation_interval", "value": "1secs"} in mesos_cluster.ask("GET_FLAGS")["flags"]"""
    assert "1 passed" in (said := pytest_in(folder, text, "--strict-markers")), said


def test_a_run_that_does_not_use_it_imports_only_the_plugin(folder):
    text = "import sys\ndef test(): print(sorted(m for m in sys.modules if m.startswith(('executor', 'isolators'))))"
    assert "['executor', 'executor.testing', 'executor.testing.plugin']" in pytest_in(folder, text, "-s")


def test_where_it_cannot_run_tests_skip_and_say_why(folder):
    text, no_namespaces = "def test(mesos_cluster): pass", ("setpriv", "--bounding-set=-sys_admin")
    said = pytest_in(folder, text, before=no_namespaces)
    assert "1 skipped" in said and re.search("gpu_host cannot run here: .*must be privileged", said), said
    said = pytest_in(folder, text, "--require-gpu-host", before=("unshare", "--map-user=1000"))
    assert "1 error" in said and "it needs root" in said, said


def test_a_wrong_scenario_is_an_error_and_no_skip(folder):
    said = pytest_in(folder, "import pytest\n@pytest.mark.gpu_scenario(gpu=1)\ndef test(gpu_host): pass")
    assert "1 error" in said and "did you mean `gpus`" in said


def launch(framework, name, **deployment):
    offer, job = framework.offer(gpus=1), api.load_job({"command": "sleep 600", "gpus": 1})
    (task := framework.launch(offer, api.task_info(job, offer, name, **deployment))).until("TASK_RUNNING")
    return task


@pytest.mark.gpu_scenario(gpus=1)
def test_a_task_outlives_restarts_and_a_fault_that_nobody_hears_is_an_error(gpu_host, mesos_cluster):
    with pytest.raises(AssertionError, match="nobody would hear it"):
        gpu_host.xid(0, 79, wait=0.1)
    gpu_host.xid(0, 13, unheard=True)
    task = launch(framework := mesos_cluster.framework(), "first")
    mesos_cluster.restart_agent()
    mesos_cluster.restart_master()
    gpu_host.ecc_error(0)
    assert task.until("TASK_FAILED").label("cause") == "gpu_fault"
    with pytest.raises(AssertionError, match=r"no offer had \{'gpus': 2\}"):
        framework.offer(0.3, gpus=2)


@pytest.mark.parametrize("fault", ["xid", "lose_gpu", "hang_gpu"])
@pytest.mark.gpu_scenario(gpus=1)
def test_a_fault_reaches_an_executor_in_its_own_root_filesystem(gpu_host, mesos_cluster, agent_images, fault):
    gpu_host.configure('gpu = {nvml_timeout = "3s", health.sample_interval = "100ms"}')
    gpu_host.image()
    if fault == "xid":
        os.link(agent_images / "gpuexec.tar", gpu_host.folder / "images/gpuexec.tar")
    framework = mesos_cluster.framework()
    task = launch(framework, "own", executor_image=mesos_cluster.executor_image(), taskfs="small")
    getattr(gpu_host, fault)(0, *[79] * (fault == "xid"))
    assert task.until("TASK_FAILED").label("cause") == "gpu_fault"


def test_the_driver_can_be_upgraded(gpu_host):
    gpu_host.upgrade_driver("570.86.15")
    assert "version mismatch" in gpu_host.run("nvidia-smi").stdout
    gpu_host.reload_driver()
    assert "570.86.15" in gpu_host.run("nvidia-smi", check=True).stdout


def test_submit_needs_no_master_beside_the_simulators(workspace):
    script = "gpuexec submit --config /dev/null --executor-command gpuexec-executor --gpus 1 -- nvidia-smi -L; exit 3"
    result = subprocess.run([*SIMULATE, "--", "sh", "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("Simulated A100")) == (3, 1), result.stderr


def test_a_master_that_is_there_already_is_not_joined(host):
    with host.network(), socket.create_server(("127.0.0.1", 5050)):
        result = host.call(Path(__file__).parents[2] / "scripts/mesos-lab/cluster", "work", "true")
    assert_refused(result, "cannot listen at 127.0.0.1:5050", code=1)


def test_with_no_mesos_on_path_one_is_installed_once(folder):
    need(os.uname().machine == "x86_64", "x86-64")
    env = os.environ | {"PATH": "/usr/bin:/bin", "XDG_CACHE_HOME": str(folder)}
    command = *SIMULATE, "--", "gpuexec", "submit", "--gpus", "1", "--", "true"
    said = [subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr for _ in "12"]
    assert [f"installing Apache Mesos 1.11 in {folder}" in text for text in said] == [True, False]
