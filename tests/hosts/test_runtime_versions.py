"""The runtime contract on each version of crun and runc: every test that takes the `runtime` fixture, and
the launch without root."""

import re
import subprocess
from pathlib import Path

import pytest
from support import need
from support.debian13 import CHECKOUT, LAB

VERSIONS = {
    "crun-bullseye": "runtimes/bullseye/usr/bin/crun",
    "crun-bookworm": "runtimes/bookworm/usr/bin/crun",
    "crun-trixie": "debian13/root/usr/bin/crun",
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
# On cgroup v2 these start no container unless they may lock all memory, which a machine can forbid even to root.
NEED_MEMLOCK = ("/bullseye/usr/bin/crun", "/bookworm/usr/bin/crun")


@pytest.fixture(params=VERSIONS)
def program(request):
    need((LAB / VERSIONS[request.param]).exists(), request.param)
    return f"/srv/lab/{VERSIONS[request.param]}"


def may_lock_all_memory():
    return subprocess.run(["prlimit", "--memlock=unlimited", "true"], capture_output=True).returncode == 0


def test_the_contract(debian13, program):
    name = program.rpartition("/")[2]
    contract = f"""{name} --version | head -1
        CI=1 .venv/bin/pytest -q -p no:cacheprovider --tb=short {FILES} -k '{name} and not ({NEED_CONTROLLERS})'"""
    if program.endswith(NEED_MEMLOCK) and not may_lock_all_memory():
        script = f"export PATH={LAB / Path(program).parent.relative_to('/srv/lab')}:$PATH; {contract}"
        result = subprocess.run(["bash", "-ec", script], cwd=CHECKOUT, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout
        output = result.stdout
    else:
        output = debian13.sh(f"""{SIDS_LIBRARIES}; trap 'rm /usr/local/sbin/{name}' EXIT
            ln -s {program} /usr/local/sbin; cd /srv/gpuexec; {contract}""")
    print(output)
    assert int(re.search(r"(\d+) passed", output)[1]) >= 40


def test_limits_on_cgroup_v2(debian13_vm, program):
    files = "cat memory.max memory.swap.max cpu.max pids.max"
    output = debian13_vm.sh(f"""[ -e /usr/local/lib/libblake3.so.0 ] || {{ {SIDS_LIBRARIES}; }}
        echo 'runtime.program = "{program}"' > runtime.toml
        gpuexec run --config runtime.toml -m 64m --cpus 1.5 --pids-limit 50 -w /sys/fs/cgroup -- {files}""")
    assert output.splitlines() == [str(64 << 20), "0", "150000 100000", "52"]
