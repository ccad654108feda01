import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
from hypothesis import settings
from support import images, need
from support.cluster import Cluster, Fleet, Framework
from support.host import BIN, Host
from support.services import Dockerd
from support.short_run import is_in_short_run

from isolators.base import storage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Under nohup every command would inherit an ignored SIGHUP, which some tests send.
signal.signal(signal.SIGHUP, signal.SIG_DFL)

LAB = Path(__file__).parents[1] / ".lab/mesos/bin"
os.environ["PATH"] += f":{LAB}:/usr/sbin:/sbin"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test, and not only the short run's")
    parser.addoption("--hosts", action="store_true", help="run tests/hosts, which no other run has, alone")


def pytest_ignore_collect(collection_path, config):
    if collection_path.parent == Path(__file__).parent and collection_path.is_dir():
        return (collection_path.name == "hosts") != config.getoption("--hosts") or None
    return None


def pytest_collection_modifyitems(config, items):
    # A test that is asked for by its path or its name runs, whichever run it belongs to.
    is_asked_for = config.args_source == config.ArgsSource.ARGS
    if not (
        config.getoption("--full") or config.getoption("--hosts") or config.getoption("-k") or is_asked_for
    ):
        config.hook.pytest_deselected(items=[item for item in items if not is_in_short_run(item)])
        items[:] = filter(is_in_short_run, items)
    # A task with no image is never Docker's.
    items[:] = [i for i in items if (_chosen(i, "runtime"), _chosen(i, "either_root")) != ("docker", "host")]
    for item in items:
        if item.path.parent.name != "unit":
            item.add_marker("root")
        if item.path.parent.name == "mesos":
            item.add_marker("mesos")


@pytest.fixture(scope="session")
def workspace():
    """On a real disk and open to every user, which pytest's own folder need not be."""
    need(os.geteuid() == 0, "root")
    with ExitStack() as stack:
        # Tasks leave folders that are deeper than Python recurses.
        stack.callback(storage.remove_tree, name := tempfile.mkdtemp(prefix="gpuexec-tests-", dir="/var/tmp"))
        os.chmod(name, 0o755)
        (builds := Path(name, "builds")).mkdir()
        shutil.copy(Path(__file__).parent / "support/remembering_cc", builds / "cc")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", str(builds), prepend=":")
            yield Path(name)


def _new_folder(workspace):
    (folder := Path(tempfile.mkdtemp(dir=workspace))).chmod(0o755)
    return folder


@pytest.fixture
def folder(workspace):
    return _new_folder(workspace)


@pytest.fixture(scope="session")
def rootfs(workspace):
    need(shutil.which("busybox") and shutil.which("gcc"), "busybox and gcc")
    return images.make_rootfs(workspace / "rootfs")


@pytest.fixture
def own_rootfs(rootfs, folder):
    """A copy that the test may change."""
    return Path(shutil.copytree(rootfs, folder / "rootfs", symlinks=True))


@pytest.fixture(scope="session")
def base_layer(rootfs):
    return images.tar_of_folder(rootfs)


@pytest.fixture(scope="session")
def markers():
    from executor.simulator.compiler import Markers

    return Markers()


def _booter(workspace):
    with ExitStack() as stack:

        def boot(*flags, **scenario):
            need(shutil.which("crun") and shutil.which("runc"), "crun and runc")
            host = Host(_new_folder(workspace), *flags, **scenario)
            stack.callback(host.close)
            return host

        yield boot


@pytest.fixture
def boot(workspace):
    """Boots simulated hosts for one test; the keywords are a scenario's."""
    yield from _booter(workspace)


@pytest.fixture(scope="module")
def boot_for_module(workspace):
    yield from _booter(workspace)


@pytest.fixture(scope="module")
def _shared_host(boot_for_module):
    return boot_for_module()


@pytest.fixture(scope="module")
def shared_dockerd(_shared_host, rootfs):
    daemon = Dockerd(_shared_host)
    # Its first container leaves a mount of the host's network namespace.
    _shared_host.says(rootfs, ":", "--backend", "docker")
    return daemon


def _chosen(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


@pytest.fixture
def host(request, _shared_host):
    """Two GPUs. It is shared within a file, so each test must leave it as it was."""
    if _chosen(request.node, "runtime") == "docker":
        request.getfixturevalue("shared_dockerd")
    before = _shared_host.snapshot()
    yield _shared_host
    _shared_host.configure("")
    _shared_host.wait_until_like(before)


@pytest.fixture(params=["crun", "runc", "docker"])
def runtime(request, host):
    """Runs the test on each OCI runtime, and on Docker. Returns the config that chooses it."""
    key = "backend" if request.param == "docker" else "program"
    host.configure(config := f'runtime.{key} = "{request.param}"\n')
    return config


@pytest.fixture(scope="session")
def agent_images(workspace, base_layer):
    (registry := workspace / "agent-images").mkdir()
    images.legacy_archive(registry / "driverless.tar", [base_layer])
    images.legacy_archive(registry / "with-data.tar", [base_layer, images.tar_of(images.entry("data"))])
    subprocess.run([BIN / "gpuexec", "bundle", "image", "-o", registry / "gpuexec.tar"], check=True)
    return registry


def _wants_default_allocation(request):
    return request.node.get_closest_marker("default_allocation") is not None


def _start_cluster(boot, agent_images, default_allocation, **scenario):
    need(shutil.which("mesos-agent"), "Mesos")
    return Cluster(boot("--cgroup-v1", **scenario), agent_images, default_allocation=default_allocation)


@pytest.fixture
def new_cluster(request, boot, agent_images):
    return partial(_start_cluster, boot, agent_images, _wants_default_allocation(request))


# Indices and minors differ, as they do on real hosts.
_CLUSTER_GPUS = [{"minor": 2}, {"minor": 0}, {"minor": 1}]


@pytest.fixture(scope="module")
def _shared_cluster(boot_for_module, agent_images):
    return _start_cluster(boot_for_module, agent_images, False, gpus=_CLUSTER_GPUS)


@pytest.fixture(scope="module")
def _default_allocation_cluster(boot_for_module, agent_images):
    return _start_cluster(boot_for_module, agent_images, True, gpus=_CLUSTER_GPUS)


@pytest.fixture
def cluster(request):
    name = "_default_allocation_cluster" if _wants_default_allocation(request) else "_shared_cluster"
    yield (cluster := request.getfixturevalue(name))
    cluster.host.configure("")
    cluster.wait_until_idle()


@pytest.fixture
def framework(cluster):
    yield (framework := Framework(cluster))
    framework.close()


def _start_fleet(boot, agent_images, **options):
    need(shutil.which("mesos-agent"), "Mesos")
    return Fleet(boot("--cgroup-v1", gpus=4), agent_images, **options)


@pytest.fixture
def new_fleet(request, boot, agent_images):
    """With nothing started yet."""
    return partial(_start_fleet, boot, agent_images, default_allocation=_wants_default_allocation(request))


def _running_fleet(boot, agent_images, **options):
    (fleet := _start_fleet(boot, agent_images, **options)).spawn_master("master")
    attributes = fleet.host.output("gpuexec", "gpus", "--mesos-attributes").strip()
    fleet.start_agent("a", attributes=f"{attributes};rack:r1")
    fleet.start_agent("b", attributes="rack:r2")
    return fleet


@pytest.fixture(scope="module")
def _shared_fleet(boot_for_module, agent_images):
    return _running_fleet(boot_for_module, agent_images)


@pytest.fixture(scope="module")
def _default_allocation_fleet(boot_for_module, agent_images):
    return _running_fleet(boot_for_module, agent_images, default_allocation=True)


@pytest.fixture
def fleet(request):
    name = "_default_allocation_fleet" if _wants_default_allocation(request) else "_shared_fleet"
    yield (fleet := request.getfixturevalue(name))
    fleet.wait_until_no_framework()
