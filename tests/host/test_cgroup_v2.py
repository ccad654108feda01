"""Runs the tests that depend on cgroups again, in a QEMU guest that has only cgroup v2."""

import shlex
import sys

import pytest
from support import qemu

TESTS = [
    *(
        f"tests/host/test_limits.py::test_{name}"
        for name in (
            "memory",
            "swap",
            "cpu_quota_and_shares",
            "pids",
            "cpus_near_the_gpu",
            "only_the_granted_gpu_opens",
        )
    ),
    "tests/host/test_run.py::test_the_guard_ends_a_task_whose_supervisor_is_killed",
]
DEVICES_ALONE = ["tests/host/test_limits.py::test_only_the_granted_gpu_opens[crun]"]
DRIVERS_LIMIT = [
    "tests/host/test_gpu_shares.py::test_a_driver_that_has_limits_refuses_the_allocation_itself_on_cgroup_v2"
]
UNDER_CLUSTERD = [
    f"tests/host/under_clusterd.py::test_{name}"
    for name in ("the_hardened_profile_and_the_gpu_of_a_destroyed_executor", "the_training_profile")
]
# Plugins that these tests do not use take long to load under emulation.
PYTEST_FLAGS = shlex.split(
    "-q --disable-plugin-autoload -p pytest_timeout -p no:cacheprovider --tb=short --timeout=1500 --color=no -k 'not docker'"
)
# systemd hands a service only these two controllers, and the simulator must get the others itself.
AS_A_PLAIN_SERVICE = (
    "(cd /sys/fs/cgroup; mkdir -p system.slice/tests.service; echo +memory +pids > cgroup.subtree_control; "
    "echo +memory +pids > system.slice/cgroup.subtree_control; echo $$ > system.slice/tests.service/cgroup.procs)"
)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("tests", "count"),
    [
        pytest.param(DEVICES_ALONE, 1, id="devices"),
        pytest.param(TESTS, 2 * len(TESTS), id="limits"),
        pytest.param(DRIVERS_LIMIT, 1, id="share"),
        pytest.param(UNDER_CLUSTERD, len(UNDER_CLUSTERD), id="clusterd"),
    ],
)
def test_on_pure_cgroup_v2(folder, tests, count):
    pytest_line = shlex.join([sys.executable, "-m", "pytest", *PYTEST_FLAGS, *tests])
    script = f"cat /proc/self/cgroup; {AS_A_PLAIN_SERVICE}; {pytest_line}; echo status=$?"
    output = qemu.run_on_our_files(folder, script)
    assert "0::/\n" in output and ":devices:" not in output.partition("0::/")[0], output
    assert f"{count} passed" in output and "status=0" in output, output
