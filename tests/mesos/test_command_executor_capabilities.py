"""A plain command under the linux/capabilities isolator, with gpuexec and with Mesos's own executor."""

import pytest
from support import images
from support.plain_tasks import MESOS_EXECUTOR, in_both_roots, output

CHOWN, NET_RAW = 1 << 0, 1 << 13
KNOWN_TO_MESOS = 38


@pytest.fixture(scope="module", autouse=True)
def _isolator(plain_cluster):
    """Mesos 1.11 refuses this isolator on Linux 5.8 and later, which have capabilities that it does not
    know. So the simulated host reports the number that an older kernel has."""
    older = images.put(plain_cluster.folder, "cap_last_cap", f"{KNOWN_TO_MESOS - 1}\n", 0o444)
    plain_cluster.host.output("mount", "--bind", older, "/proc/sys/kernel/cap_last_cap")
    plain_cluster.restart_agent(isolation=f"{plain_cluster.isolation},linux/capabilities")


@pytest.fixture
def _way_to_run_it(image):
    if image is None and not MESOS_EXECUTOR.exists():
        pytest.skip(
            "gpuexec lacks CAP_SYS_ADMIN here and hands the task to Mesos's own executor, which is not built"
        )


pytestmark = pytest.mark.usefixtures("_way_to_run_it")


def start(framework, image, **sets):
    linux = {f"{kind}_capabilities": {"capabilities": names} for kind, names in sets.items()}
    command = "grep -E '^Cap(Eff|Bnd)' /proc/self/status"
    return framework.start(command, image, container={"linux_info": linux})


def effective_and_bounding(task):
    """Leaves out the later capabilities, which Mesos cannot drop."""
    return tuple(int(line.split()[1], 16) % (1 << KNOWN_TO_MESOS) for line in output(task))


@in_both_roots
def test_root_has_only_the_capabilities_that_the_task_lists(plain, image):
    listed, none = start(plain, image, effective=["NET_RAW"]), start(plain, image, effective=[])
    assert effective_and_bounding(listed) == (NET_RAW, NET_RAW)
    assert effective_and_bounding(none) == (0, 0)


@in_both_roots
def test_root_has_all_of_the_tasks_bounding_capabilities(plain, image):
    alone = start(plain, image, bounding=["CHOWN"])
    wider = start(plain, image, effective=["NET_RAW"], bounding=["NET_RAW", "CHOWN"])
    assert effective_and_bounding(alone) == (CHOWN, CHOWN)
    assert effective_and_bounding(wider) == (NET_RAW | CHOWN, NET_RAW | CHOWN)
