import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from support.debian13 import Debian13, copy_checkout

from isolators.base.cgroups import host_cgroups

# The first half is what scripts/demo does on a new machine.
INSTALL = """cd /srv/gpuexec; bash -c 'source scripts/setup.sh; python_environment ""' scripts/demo
.venv/bin/pip -qq install -c constraints.txt pytest pytest-timeout hypothesis"""
ON_PATH = "ln -s /srv/gpuexec/.venv/bin/gpuexec /usr/local/bin"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="session")
def checkout_copy(workspace):
    (folder := workspace / "checkout").mkdir()
    return copy_checkout(folder)


def _booter(workspace, checkout):
    with ExitStack() as stack:

        def boot(**options):
            machine = Debian13(Path(tempfile.mkdtemp(dir=workspace)), checkout, **options)
            stack.callback(machine.close)
            return machine

        yield boot


@pytest.fixture
def new_debian13(workspace, checkout_copy):
    """A container of the test's own, in which gpuexec is not installed."""
    for boot in _booter(workspace, checkout_copy):
        yield boot()


@pytest.fixture(scope="session")
def _boot_for_session(workspace, checkout_copy):
    yield from _booter(workspace, checkout_copy)


@pytest.fixture(scope="session")
def debian13(_boot_for_session):
    """A container that every test shares, with gpuexec installed from the checkout."""
    (machine := _boot_for_session()).sh(f"{INSTALL}; {ON_PATH}")
    return machine


@pytest.fixture(scope="session")
def debian13_vm(_boot_for_session, debian13):
    """The same under QEMU, for what needs cgroup controllers or Debian's kernel."""
    (machine := _boot_for_session(emulated=True)).sh(ON_PATH)
    return machine


@pytest.fixture(scope="session")
def debian13_on_v1(_boot_for_session, debian13):
    """The same as a container on cgroup v1, which it can have only from the machine."""
    if host_cgroups.is_v2():
        pytest.skip("this machine has only cgroup v2")
    (machine := _boot_for_session(cgroup_v1=True)).sh(ON_PATH)
    return machine
