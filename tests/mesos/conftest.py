import shutil

import pytest
from support import need, plain_tasks
from support.cluster import MASTER, Cluster
from support.plain_tasks import PlainCluster, PlainFramework
from support.team import Team


@pytest.fixture(scope="session")
def plain_images(workspace, base_layer):
    return plain_tasks.write_images(workspace / "plain-images", base_layer)


@pytest.fixture(scope="module", params=plain_tasks.EXECUTORS)
def plain_cluster(request, boot_for_module, plain_images):
    """Runs a test with gpuexec as the agent's command executor, and with Mesos's own if that is built."""
    need(shutil.which("mesos-agent"), "Mesos")
    host = boot_for_module("--cgroup-v1", gpus=[{"minor": minor} for minor in plain_tasks.MINORS])
    return PlainCluster(host, plain_images, request.param)


@pytest.fixture
def new_plain(plain_cluster):
    """Subscribes frameworks that send plain commands. Their tasks end with the test."""
    frameworks = []

    def subscribe(**options):
        frameworks.append(PlainFramework(plain_cluster, **options))
        return frameworks[-1]

    yield subscribe
    for framework in frameworks:
        framework.close()


@pytest.fixture
def plain(new_plain):
    return new_plain()


@pytest.fixture(scope="module", params=["box", "cluster"])
def _team_site(request, boot_for_module, agent_images):
    if request.param == "box":
        return boot_for_module(gpus=4), None
    need(shutil.which("mesos-agent"), "Mesos")
    host = boot_for_module("--cgroup-v1", gpus=4)
    Cluster(host, agent_images, default_allocation=True)
    return host, MASTER


@pytest.fixture
def team(_team_site, rootfs):
    """A team's scheduler with four GPUs: on one box, and on Mesos at its default allocation interval."""
    yield (team := Team(_team_site[0], rootfs, _team_site[1]))
    team.close()
