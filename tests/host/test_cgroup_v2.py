"""Runs the tests that depend on cgroups again, in a QEMU guest that has only cgroup v2."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import qemu

CHECKOUT = Path(__file__).parents[2]
KERNEL = CHECKOUT / ".lab/kernel"
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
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
INIT = """mkdir /host
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc; mount -t sysfs sysfs /host/sys; mount -t devtmpfs dev /host/dev
mount -t cgroup2 -o nsdelegate cgroup2 /host/sys/fs/cgroup
for folder in run tmp var/tmp; do mount -t tmpfs tmpfs /host/$folder; done
mkdir -p /host/dev/pts {keep}; mount -t devpts devpts /host/dev/pts
{rebind}
exec switch_root /host /bin/sh -c {script}
"""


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
    script = f"export PATH={shlex.quote(os.environ['PATH'])}; cd {CHECKOUT}; cat /proc/self/cgroup; {AS_A_PLAIN_SERVICE}; {pytest_line}; echo status=$?; busybox poweroff -f"
    # A checkout under /tmp would be covered by the guest's own.
    rebind = f"mkdir /all; mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose again /all; mount --bind /all{CHECKOUT} /host{CHECKOUT}"
    init = INIT.format(script=shlex.quote(script), keep=f"/host{CHECKOUT}", rebind=rebind)
    command = qemu.command(folder, KERNEL, MODULES, init, {"host": "/", "again": "/"})
    output = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    ).stdout
    assert "0::/\n" in output and ":devices:" not in output.partition("0::/")[0], output
    assert f"{count} passed" in output and "status=0" in output, output
