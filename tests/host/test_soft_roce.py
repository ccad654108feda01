"""Real RDMA programs in tasks, over Linux's soft RoCE in a QEMU guest. The GPUs there are simulated."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import images, need, qemu
from support.host import opening_gpuexec_to_users

pytestmark = pytest.mark.timeout(3600)

MODULES = ("dummy", "crc32_generic", "rdma_rxe", "rdma_ucm", "ib_umad")
PROGRAMS = ("ibv_devinfo", "ib_write_bw")
# The guest has two devices. Its limit on locked memory starts at the kernel's 8 MiB.
TWO_DEVICES = """ip link set lo up
for n in 0 1; do
  ip link add net$n type dummy; ip address add 192.0.2.1$n/32 dev net$n; ip link set net$n up
  rdma link add rxe$n type rxe netdev net$n
done
cp -a /dev/infiniband /var/tmp"""
LISTS = "echo $GPUEXEC_RDMA; echo $(ibv_devinfo | grep -e hca_id -e state: | cut -f2-); echo /dev/infiniband/* /sys/class/infiniband*/*"
# Each side registers twice the size of a message, which is more than that limit.
WRITES = "ib_write_bw -F -s 8388608 -n 5"
LISTENS = "until grep -qi ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 1; done"
DOCKERD = """dockerd --iptables=false --bridge=none --data-root=/var/tmp/docker > dockerd.log 2>&1 &
trap "kill $!; wait" EXIT; until docker version > /dev/null 2>&1; do kill -0 $!; sleep 1; done"""
SCHEDULER = """echo "policy.host_paths = ['$PWD']" > team.toml; gpuexec scheduler --config team.toml > scheduler.log 2>&1 &
trap "kill $!; wait" EXIT; until grep -q listening scheduler.log; do kill -0 $!; sleep 1; done"""
AS_A_USER = "mkdir -pm 777 /var/tmp/home; HOME=/var/tmp/home setpriv --reuid=4321 --regid=4321 --clear-groups"
WAYS = {
    "crun": "gpuexec run --image rdma.tar",
    "runc": "gpuexec run --image rdma.tar --config runc.toml",
    "docker": f"{DOCKERD}; gpuexec run --image rdma.tar --backend docker",
    "no-image": "gpuexec run",
    "no-root": f"{AS_A_USER} gpuexec run --image rdma.tar",
    "team": f"{SCHEDULER}; {AS_A_USER} gpuexec submit --image rdma.tar",
}
SCRIPTS = {
    **{way: f"{start} --rdma rxe1 -- sh -c '{LISTS}'" for way, start in WAYS.items()},
    "default": f"gpuexec run --image rdma.tar --gpus 1 -- sh -c '{LISTS}'",
    "writes": f"""run="gpuexec run --image rdma.tar --user alice --gpus 1"
$run -- {WRITES} -d rxe0 > /dev/null & {LISTENS}; $run -- {WRITES} -d rxe0 127.0.0.1; wait $!""",
    "connects": f"""run="gpuexec run --image rdma.tar --user alice --rdma rxe1"
$run -- sh -c '{WRITES} -R -d rxe1 > /dev/null & for _ in $(seq 30); do sleep 1; {WRITES} -R -d rxe1 192.0.2.11 && exit; done; exit 1'""",
    "check": "gpuexec gpus check --report report.json || :",
    "check-with-little-memory": """echo 'resources.rlimits = {memlock = "8m"}' > little.toml
gpuexec gpus check --config little.toml --report little.json || :""",
}


def _write_image(path, base_layer):
    programs = [shutil.which(name) for name in PROGRAMS]
    providers = [*Path("/usr/lib").glob("*/libibverbs/librxe-*.so")]
    need(all(programs) and providers and shutil.which("rdma"), "ibverbs-utils, perftest and iproute2")
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs, *providers], text=True))
    root = path.with_suffix("")
    for name in {*programs, *providers, *libraries, "/etc/libibverbs.d/rxe.driver"}:
        images.put(root, str(name), Path(name).read_bytes())
    images.docker_archive(path, [base_layer, images.tar_of_folder(root)], {"Env": ["PATH=/bin:/usr/bin"]})


@pytest.fixture(scope="module")
def guest(workspace, base_layer):
    """Boots the guest once to run every script, and returns the folder that has what each has written."""
    (folder := Path(tempfile.mkdtemp(dir=workspace))).chmod(0o755)
    _write_image(folder / "rdma.tar", base_layer)
    images.put(folder, "runc.toml", 'runtime.program = "runc"', 0o644)
    for name, script in SCRIPTS.items():
        images.put(folder, f"{name}.sh", script)
    each = f"for name in {' '.join(SCRIPTS)}; do sh -e $name.sh > $name.out 2> $name.err; echo $? > $name.code; done"
    lines = "cp -a /var/tmp/infiniband /dev", *map(shlex.join, opening_gpuexec_to_users()), each
    images.put(folder, "all.sh", "\n".join(lines))
    script = f"{TWO_DEVICES}; cd {folder}; gpuexec simulate -- sh all.sh"
    console = qemu.run_on_our_files(folder, script, MODULES)
    assert all((folder / f"{name}.code").exists() for name in SCRIPTS), console
    return folder


def said(guest, name):
    """Returns the output of a script that has succeeded."""
    code, out, err = ((guest / f"{name}.{ending}").read_text() for ending in ("code", "out", "err"))
    assert code == "0\n", out + err
    return out


@pytest.mark.parametrize("way", WAYS)
def test_a_task_finds_its_own_device_and_no_other(guest, way):
    assert said(guest, way).splitlines() == [
        "rxe1",
        "rxe1 state: PORT_ACTIVE (4)",
        "/dev/infiniband/rdma_cm /dev/infiniband/uverbs1 /sys/class/infiniband/rxe1 /sys/class/infiniband_mad/abi_version "
        "/sys/class/infiniband_verbs/abi_version /sys/class/infiniband_verbs/uverbs1",
    ]


def test_a_gpu_task_gets_devices_by_default(guest):
    names, devices, files = said(guest, "default").splitlines()
    assert (names, devices.count("PORT_ACTIVE")) == ("rxe0,rxe1", 2)
    assert "umad" not in files and (guest / "default.err").read_text() == ""


@pytest.mark.parametrize("name", ["writes", "connects"])
def test_a_user_who_is_not_root_writes_more_than_the_usual_limit_could_lock(guest, name):
    assert re.search(r"(?m)^ 8388608 +5 ", said(guest, name))


def test_only_a_task_whose_limit_cannot_be_raised_is_warned(guest):
    warned = [way for way in WAYS if "may lock only 8 MiB" in (guest / f"{way}.err").read_text()]
    assert warned == ["no-root"]


def rdma_checks(guest, report):
    return [check for check in json.loads((guest / report).read_text())["checks"] if "RDMA" in check["name"]]


def test_the_check_of_a_host_tries_rdma(guest):
    assert [(check["passed"], check["output"]) for check in rdma_checks(guest, "report.json")] == [
        (True, "opened rxe0, rxe1"),
        (True, "rxe0 registered 64 MiB\nrxe1 registered 64 MiB"),
    ]
    _, registers = rdma_checks(guest, "little.json")
    assert not registers["passed"] and "ibv_reg_mr failed: Cannot allocate memory" in registers["output"]
