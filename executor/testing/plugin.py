"""The pytest plugin. Until a test asks for one of its fixtures, it imports nothing more of gpuexec."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

if TYPE_CHECKING:
    from executor.testing.cluster import MesosCluster
    from executor.testing.host import GpuHost


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpuexec").addoption(
        "--require-gpu-host",
        action="store_true",
        help="fail, rather than skip, where gpu_host or mesos_cluster cannot run",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu_scenario(**keys): the simulated host that gpu_host boots")
    config.addinivalue_line(
        "markers", "default_allocation: the master makes offers at Mesos's default interval"
    )


def _give_up(request: pytest.FixtureRequest, why: object) -> NoReturn:
    message = f"{request.fixturename} cannot run here: {why}"
    if request.config.getoption("--require-gpu-host"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


@pytest.fixture(scope="session")
def _gpuexec_folder() -> Iterator[Path]:
    """A folder that is on a real disk and open to every user, which pytest's own need not be."""
    with tempfile.TemporaryDirectory(prefix="gpuexec-tests-", dir="/var/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def gpu_host(request: pytest.FixtureRequest) -> "Iterator[GpuHost]":
    """A simulated GPU host for this test alone, as the marker `gpu_scenario` describes it."""
    if sys.platform != "linux":
        _give_up(request, "it needs Linux")
    from executor.testing.host import GpuHost, Unavailable

    scenario = {}
    for marker in reversed(list(request.node.iter_markers("gpu_scenario"))):
        if marker.args:
            raise TypeError("gpu_scenario takes only keywords, as in gpu_scenario(gpus=4)")
        scenario.update(marker.kwargs)
    with ExitStack() as stack:
        shared = request.getfixturevalue("_gpuexec_folder")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=shared)))
        folder.chmod(0o755)
        try:
            host = GpuHost(folder, scenario, for_mesos="mesos_cluster" in request.fixturenames)
        except Unavailable as error:
            _give_up(request, error)
        yield stack.enter_context(host)


@pytest.fixture
def mesos_cluster(request: pytest.FixtureRequest, gpu_host: "GpuHost") -> "MesosCluster":
    """A real Mesos master and GPU agent on this test's `gpu_host`."""
    from executor.testing.cluster import MesosCluster
    from executor.testing.host import Unavailable

    is_marked = request.node.get_closest_marker("default_allocation") is not None
    try:
        return MesosCluster(gpu_host, default_allocation=is_marked)
    except Unavailable as error:
        _give_up(request, error)
