import shutil

import pytest
from support import need, plain_tasks
from support.plain_tasks import PlainCluster, PlainFramework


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
