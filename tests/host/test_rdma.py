"""Which RDMA devices a task gets on a simulated host. test_soft_roce.py has a real driver and real programs."""

import json

import pytest
from support import assert_refused
from support.rdma import SEES, adapter, add_adapters, unplug
from support.team import Team

# The last GPU has no device under its own PCIe root.
GPUS = [{}, {"pcie_switch": 1}, {"numa_node": 1}, {"numa_node": 1, "pcie_switch": 1}]
ADAPTERS = (
    adapter("mlx5_0", is_beside_the_gpu=False),
    adapter("mlx5_1"),
    adapter("mlx5_2", pcie_switch=1),
    adapter("mlx5_10", numa_node=1, link="Ethernet"),
)
EVERY_NODE = "rdma_cm uverbs0 uverbs1 uverbs2 uverbs3"


@pytest.fixture(scope="module")
def _shared_host(boot_for_module):
    return add_adapters(boot_for_module(gpus=GPUS), *ADAPTERS)


@pytest.fixture
def own_host(boot):
    return add_adapters(boot(gpus=GPUS), *ADAPTERS)


def warnings(result):
    """Returns what a task that has succeeded was told, apart from the limit that this machine may impose."""
    assert result.returncode == 0, result.stderr
    return "\n".join(line for line in result.stderr.splitlines() if "may lock only" not in line)


def findings(host):
    found = (each for each in host.json("doctor")["findings"] if each["check"] == "rdma")
    return [f"{each['status']}: {each['detail']}" for each in found if "may lock only" not in each["detail"]]


@pytest.mark.parametrize("either_root", ["image", "host"])
def test_a_gpu_task_can_open_its_devices_and_no_others(host, rootfs, runtime, either_root):
    script = f"{SEES}; mknod /dev/other c 231 192; {rootfs if either_root == 'host' else ''}/bin/probe open /dev/infiniband/uverbs2 /dev/other"
    result = host.run(
        rootfs if either_root == "image" else None, script, "--gpus=device=1", "--cap-add=MKNOD"
    )
    assert result.stdout.splitlines() == [
        "mlx5_2 / rdma_cm uverbs2",
        "/dev/infiniband/uverbs2 allowed",
        "/dev/other denied",
    ]
    assert not warnings(result)


@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        ("--gpus=device=0", "mlx5_1,mlx5_0 / rdma_cm uverbs0 uverbs1"),
        ("--gpus=device=3", "mlx5_10 / rdma_cm uverbs3"),
        ("--gpus=device=1,2", "mlx5_2,mlx5_10 / rdma_cm uverbs2 uverbs3"),
        ("--gpus=device=2 --rdma=all", f"mlx5_10,mlx5_0,mlx5_1,mlx5_2 / {EVERY_NODE}"),
        ("--gpus=device=1 --rdma=mlx5_10,mlx5_2,mlx5_10", "mlx5_2,mlx5_10 / rdma_cm uverbs2 uverbs3"),
        ("--gpus=all --rdma=none", "/"),
        ("--gpus=all --network=none", "/"),
        ("--gpus=0", "/"),
        ("--rdma=all", f"mlx5_0,mlx5_1,mlx5_2,mlx5_10 / {EVERY_NODE}"),
        ("--gpus=device=0 --device=/dev/infiniband/uverbs3", "mlx5_10 / uverbs3"),
        ("--gpus=device=2 -e NVIDIA_MOFED=enabled", f"mlx5_10,mlx5_0,mlx5_1,mlx5_2 / {EVERY_NODE}"),
    ],
)
def test_the_devices_that_each_request_brings(host, rootfs, flags, seen):
    result = host.run(rootfs, SEES, *flags.split())
    assert (result.stdout, warnings(result)) == (f"{seen}\n", "")


def test_a_volume_of_the_hosts_nodes_opens_only_the_tasks_own(host, rootfs, runtime):
    script = "cd /dev/infiniband; probe open uverbs2 uverbs0"
    said = host.says(rootfs, script, "--gpus=device=1", "-v", "/dev/infiniband:/dev/infiniband")
    assert said == ["uverbs2 allowed", "uverbs0 denied"]


def test_a_config_that_lists_the_folder_still_gives_all_of_it(host, rootfs):
    host.configure('filesystem.devices = ["/dev/infiniband"]')
    [seen] = host.says(rootfs, SEES, "--gpus=device=2")
    assert seen == "mlx5_10,mlx5_0,mlx5_1,mlx5_2 / issm0 rdma_cm umad0 uverbs0 uverbs1 uverbs2 uverbs3"


def test_the_operator_chooses_what_is_offered(host, rootfs):
    host.configure('filesystem.rdma = ["mlx5_[12]"]')
    assert host.says(rootfs, SEES, "--gpus=device=2") == ["mlx5_1,mlx5_2 / rdma_cm uverbs1 uverbs2"]
    assert host.says(rootfs, SEES, "--rdma=mlx5_0") == ["mlx5_0 / rdma_cm uverbs0"]
    assert findings(host) == ["ok: a GPU task gets the nearest of mlx5_1, mlx5_2"]
    host.configure("filesystem.rdma = []")
    result = host.run(rootfs, SEES, "--gpus=all")
    assert (result.stdout, result.stderr) == ("/\n", "")
    assert_refused(host.run(rootfs, ":", "--rdma=all"), "no RDMA device within the config's filesystem.rdma")
    host.configure('filesystem.rdma = ["mlx4_*"]')
    assert findings(host)[0].startswith("warning: filesystem.rdma fits none of mlx5_0, ")


@pytest.mark.parametrize(
    ("flags", "phrase", "code"),
    [
        ("--rdma=mlx5_7", "no RDMA device mlx5_7; it has mlx5_0, mlx5_1, mlx5_2, mlx5_10", 125),
        ("--rdma=all --network=none", "whose network is none can have no RDMA device", 125),
        ("--rdma=mlx5_0,mlx5_10 --network=private", "mlx5_10 needs the host's network", 125),
        *(
            (f"--rdma={value}", "or names like mlx5_0", 2)
            for value in ("", "mlx5_0,", "all,mlx5_0", "mlx5_0:1", "/dev/infiniband")
        ),
    ],
)
def test_what_cannot_be_had_is_refused(host, rootfs, flags, phrase, code):
    assert_refused(host.run(rootfs, "echo started", *flags.split()), phrase, code=code)


def test_a_refusal_does_not_wait_for_a_gpu(host, rootfs):
    holder = host.start(rootfs, "--gpus=all")
    assert_refused(host.run(rootfs, ":", "--gpus=1", "--wait=1h", "--rdma=mlx5_7"), "no RDMA device mlx5_7")
    holder.communicate("\n")


def test_a_private_network_has_infiniband_but_no_roce(host, rootfs):
    result = host.run(rootfs, SEES, "--gpus=device=2", "--network=private")
    assert result.stdout == "mlx5_0,mlx5_1,mlx5_2 / rdma_cm uverbs0 uverbs1 uverbs2\n"
    assert "further from its GPUs: mlx5_10 needs the host's network" in warnings(result)


def test_a_port_that_is_down_is_passed_over(own_host, rootfs):
    unplug(host := own_host, "mlx5_1")
    result = host.run(rootfs, SEES, "--gpus=device=0")
    assert (result.stdout, warnings(result)) == ("mlx5_0 / rdma_cm uverbs0\n", "")
    unplug(host, "mlx5_0")
    result = host.run(rootfs, SEES, "--gpus=device=0")
    assert result.stdout == "mlx5_2 / rdma_cm uverbs2\n"
    assert "further from its GPUs: each of mlx5_0, mlx5_1 has no active port" in warnings(result)
    result = host.run(rootfs, SEES, "--rdma=mlx5_0")
    assert result.stdout == "mlx5_0 / rdma_cm uverbs0\n" and "mlx5_0 has no active port" in warnings(result)
    unplug(host, "mlx5_2", "mlx5_10")
    result = host.run(rootfs, SEES, "--gpus=device=0")
    assert result.stdout == "/\n" and "gets no RDMA device, so NCCL will use TCP" in warnings(result)
    assert findings(host)[0].startswith("warning: no port of mlx5_0, mlx5_1, mlx5_2, mlx5_10 is active")


def test_a_module_that_is_not_loaded_is_named(own_host, rootfs):
    own_host.sh("rm /dev/infiniband/rdma_cm")
    assert own_host.says(rootfs, SEES, "--gpus=device=1") == ["mlx5_2 / uverbs2"]
    assert "modprobe rdma_ucm" in own_host.gpuexec("doctor").stdout
    own_host.sh("rm -r /dev/infiniband /sys/class/infiniband_verbs")
    assert "modprobe ib_uverbs" in warnings(own_host.run(rootfs, ":", "--gpus=1"))
    assert "modprobe ib_uverbs" in own_host.gpuexec("doctor").stdout


def test_too_little_locked_memory_is_told(host, rootfs):
    low = "--gpus=1", "--ulimit=memlock=64k"
    assert "may lock only 64 KiB of memory" in host.run(rootfs, ":", *low).stderr
    assert host.run(rootfs, ":", *low, "--cap-add=IPC_LOCK").stderr == ""
    assert "may lock only" in host.run(rootfs, ":", *low, "--cap-add=IPC_LOCK", "--user=alice").stderr
    host.configure('resources.rlimits = {memlock = "64k"}')
    assert "Raise memlock in the config's resources.rlimits" in host.gpuexec("doctor").stdout


def test_without_root(own_host):
    user = own_host.as_user(4321)
    assert user.says(None, SEES, "--gpus=device=1") == ["mlx5_2 / rdma_cm uverbs2"]
    own_host.sh("chmod 600 /dev/infiniband/uverbs2")
    result = user.run(None, SEES, "--gpus=device=1", "--rdma=all")
    assert result.stdout == "mlx5_0,mlx5_1,mlx5_10 / rdma_cm uverbs0 uverbs1 uverbs3\n"
    assert "left out: mlx5_2 is closed to gpuexec" in warnings(result)


def test_the_teams_scheduler_lends_no_device_that_is_not_open_to_the_submitter(own_host, rootfs):
    team = Team(own_host, rootfs)
    assert team.submit(team.ann, SEES, "--gpus=device=1").stdout == "mlx5_2 / rdma_cm uverbs2\n"
    own_host.sh("chown 2002 /dev/infiniband/uverbs0; chmod 600 /dev/infiniband/uverbs0")
    assert team.submit(team.bob, SEES, "--rdma=mlx5_0").stdout == "mlx5_0 / rdma_cm uverbs0\n"
    result = team.submit(team.ann, SEES, "--rdma=mlx5_0")
    assert result.returncode and "mlx5_0 is closed to the job's submitter" in result.stderr
    result = team.submit(team.ann, SEES, "--gpus=device=2", "--network=private")
    assert "mlx5_10 needs the host's network" in result.stderr and "uverbs0" not in result.stdout
    team.configure('filesystem.rdma = ["mlx5_2"]')
    result = team.submit(team.bob, SEES, "--rdma=mlx5_0")
    assert result.returncode and "RDMA device mlx5_0 is not open to jobs" in result.stderr
    team.close()


def test_the_check_of_a_host_fails_where_a_device_does_not_open(host, folder):
    host.gpuexec("gpus", "check", "--report", path := folder / "report.json")
    [check] = (each for each in json.loads(path.read_text())["checks"] if "opens its RDMA" in each["name"])
    assert not check["passed"] and "cannot open /dev/infiniband/uverbs0" in check["output"]


def test_a_host_with_no_rdma_says_nothing_of_it_and_loads_none_of_its_code(boot, rootfs):
    host = boot()
    result = host.run(rootfs, SEES, "--gpus=1", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "/\n" and "isolators.gpu.isolator" in result.stderr
    assert "rdma" not in result.stderr.lower() and not findings(host)
    assert_refused(host.run(rootfs, ":", "--rdma=all"), "this host has no RDMA device.")
