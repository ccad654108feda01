"""The runtime contract on each version of crun and runc: every test that takes the `runtime` fixture, and
the launch without root."""

import re

import pytest
from support import need
from support.debian13 import LAB

VERSIONS = {
    "crun-bullseye": "runtimes/bullseye/usr/bin/crun",
    "crun-bookworm": "runtimes/bookworm/usr/bin/crun",
    "crun-trixie": "debian13/root/usr/bin/crun",
    "crun-conda": "runtimes/conda-crun/bin/crun",
    "crun-sid": "runtimes/sid/usr/bin/crun",
    "runc-bookworm": "runtimes/bookworm/usr/sbin/runc",
    "runc-trixie": "debian13/root/usr/sbin/runc",
    "runc-sid": "runtimes/sid/usr/sbin/runc",
    "runc-conda": "runtimes/conda-runc/bin/runc",
}
FILES = " ".join(f"tests/host/test_{name}.py" for name in ("run", "runtimes", "limits", "rootless"))
# A container has no controller that the machine keeps on v1, so QEMU has the test of these.
NEED_CONTROLLERS = "memory or swap or cpu or pids or outlives"
SIDS_LIBRARIES = "cp -u /srv/lab/runtimes/sid/usr/lib/*/lib*.so.* /usr/local/lib; ldconfig"


@pytest.fixture(params=VERSIONS)
def program(request):
    need((LAB / VERSIONS[request.param]).exists(), request.param)
    return f"/srv/lab/{VERSIONS[request.param]}"


def test_the_contract(debian13, program):
    name = program.rpartition("/")[2]
    output = debian13.sh(f"""{SIDS_LIBRARIES}; trap 'rm /usr/local/sbin/{name}' EXIT
        ln -s {program} /usr/local/sbin; {name} --version | head -1; cd /srv/gpuexec
        CI=1 .venv/bin/pytest -q -p no:cacheprovider --tb=short {FILES} -k '{name} and not ({NEED_CONTROLLERS})'""")
    print(output)
    assert int(re.search(r"(\d+) passed", output)[1]) >= 40


def test_limits_on_cgroup_v2(debian13_vm, program):
    files = "cat memory.max memory.swap.max cpu.max pids.max"
    output = debian13_vm.sh(f"""[ -e /usr/local/lib/libblake3.so.0 ] || {{ {SIDS_LIBRARIES}; }}
        echo 'runtime.program = "{program}"' > runtime.toml
        gpuexec run --config runtime.toml -m 64m --cpus 1.5 --pids-limit 50 -w /sys/fs/cgroup -- {files}""")
    assert output.splitlines() == [str(64 << 20), "0", "150000 100000", "52"]
