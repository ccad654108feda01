"""`gpuexec-runtime` under a real dockerd, a real swarm and Compose, and called as engines call it."""

import json
import shutil
import subprocess
import sys

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images, need
from support.engines import CHECKOUT, RECIPES, SHUFFLED, holders
from support.services import Dockerd

from executor.simulator.scenario import uuid_of

SEES = "echo /dev/nvidia? $(env -i /bin/probe load libcuda.so.1) $(probe cuda)"
ACCEPT_IDS = (CHECKOUT / "configs/engines.toml").read_text()
CUDA_IMAGE = {"Env": ["PATH=/bin:/usr/bin:/sbin", "NVIDIA_VISIBLE_DEVICES=all"]}


def seen(*minors, driver=DRIVER):
    nodes = " ".join(f"/dev/nvidia{minor}" for minor in minors)
    return f"{nodes} {LIB64}/libcuda.so.1 {driver} error=0 devices={len(minors)}\n"


class Docker:
    def __init__(self, host, base_layer):
        self.host, self.daemon = host, Dockerd(host, host.output("gpuexec", "gpus", "--docker-config"))
        archive = images.docker_archive(host.folder / "cuda.tar", [base_layer], CUDA_IMAGE)
        self.daemon("tag", self.daemon("load", "-qi", archive).split()[-1], "cuda")

    def run(self, script, *flags):
        client = "/usr/bin/docker", "-H", "unix:///run/docker.sock"
        return self.host.call(*client, "run", "--rm", "--network=none", *flags, "cuda", "sh", "-c", script)


@pytest.fixture(scope="module")
def _docker(boot_for_module, base_layer):
    return Docker(boot_for_module(gpus=SHUFFLED), base_layer)


@pytest.fixture
def docker(_docker):
    _docker.host.configure(ACCEPT_IDS)
    yield _docker
    eventually(lambda: not list(_docker.host.path("/var/lib/gpuexec/leases").glob("*")), "the leases to end")


@pytest.mark.slow
def test_a_swarm_service_gets_its_gpu_alone_before_and_after_a_driver_change(boot, base_layer):
    host = boot(gpus=SHUFFLED)
    docker = Docker(host, base_layer).daemon
    docker("swarm", "init", "--advertise-addr=127.0.0.1", "--listen-addr=127.0.0.1")
    # A host with only a loopback can have no overlay network.
    no_overlay = {"version": "3.8", "networks": {"default": {"external": True, "name": "host"}}}
    files = "-c", RECIPES / "stack.yaml", "-c", images.put(host.folder, "net.json", json.dumps(no_overlay))
    for driver in (DRIVER, "570.86.10"):
        if driver != DRIVER:
            host.sh(f"gpuexec-sim upgrade {driver}; gpuexec-sim reload --uvm-major 507")
        docker("stack", "deploy", "--resolve-image=never", *files, "gpu", env={"IMAGE": "cuda"})
        container = eventually(lambda: docker("ps", "-q").strip(), "the service")
        uuid = docker("exec", container, "sh", "-c", "echo $DOCKER_RESOURCE_GPU").strip()
        index = [uuid_of(n) for n in range(3)].index(uuid)
        minor = SHUFFLED[index]["minor"]
        assert docker("exec", container, "sh", "-c", SEES) == seen(minor, driver=driver)
        other = f"mknod /dev/other c 195 {(minor + 1) % 3}; probe open /dev/other"
        assert docker("exec", container, "sh", "-c", other) == "/dev/other denied\n"
        assert uuid in eventually(lambda c=container: docker("logs", c), "nvidia-smi")
        assert holders(host) == [f"the container '{container}'" if n == index else None for n in range(3)]
        docker("stack", "rm", "gpu")
        eventually(lambda: not docker("ps", "-q"), "the service to end")
        assert holders(host) == [None] * 3


def test_compose(docker):
    need(shutil.which("docker-compose"), "Compose")
    output = docker.host.output(
        *("docker-compose", "-f", RECIPES / "compose.yaml", "-f"),
        images.put(docker.host.folder, "net.yaml", "services: {train: {network_mode: none}}"),
        *("run", "--rm", "-T", "train"),
        env={"IMAGE": "cuda", "GPUS": "1", "DOCKER_HOST": "unix:///run/docker.sock"},
    )
    assert uuid_of(1) in output and output.count("UUID") == 1


def test_each_kind_of_grant_needs_its_switch_and_swarms_wins(docker):
    ids, swarm = "-eNVIDIA_VISIBLE_DEVICES=0,2", f"-eDOCKER_RESOURCE_NVIDIA-GPU={uuid_of(1)}"
    assert docker.run(SEES, ids, "--user=1000", "--read-only").stdout == seen(1, 2)
    assert docker.run("echo /dev/nvidia* /usr/local/*").stdout == "/dev/nvidia* /usr/local/*\n"
    docker.host.configure(f"{ACCEPT_IDS}accept_all = true")
    assert docker.run(SEES).stdout == seen(0, 1, 2)
    assert docker.run(SEES, ids, swarm).stdout == seen(0)
    docker.host.configure("")
    assert "Set wrapper.accept_ids = true" in docker.run(SEES, ids).stderr


def test_a_container_and_a_task_never_share_a_gpu(docker, rootfs):
    host, first = docker.host, "-eNVIDIA_VISIBLE_DEVICES=0"
    host.configure(f"{ACCEPT_IDS}share = true")
    name = docker.daemon("run", "-d", "--rm", "--network=none", first, "cuda", "sleep", "999")[:12]
    assert_refused(host.run(rootfs, ":", "--gpus", "device=0"), f"held by the container '{name}'")
    assert docker.run(SEES, first).stdout == seen(2)
    host.configure(ACCEPT_IDS)
    assert f"held by the container '{name}'" in docker.run(SEES, first).stderr
    docker.daemon("kill", name)
    task = host.start(rootfs, "--gpus", "device=0", "--wait", "60s")
    host.configure(f"{ACCEPT_IDS}share = true")
    assert "held by `gpuexec run`" in docker.run(SEES, first).stderr
    task.communicate("\n")


def test_a_restarted_container_keeps_a_working_loader_and_loses_an_old_volume(docker, folder):
    flags = "--network=none", "-eNVIDIA_VISIBLE_DEVICES=1", f"-v{folder}:/usr/local/nvidia:ro"
    script = f"ldconfig && {SEES} && grep -c nvidia /etc/ld.so.conf"
    name = docker.daemon("create", *flags, "cuda", "sh", "-c", script).strip()
    assert [docker.daemon("start", "-a", name) for _ in range(2)] == [seen(0) + "1\n"] * 2


def test_nvidia_docker_1s_flags_get_the_current_driver_and_no_other_gpu(docker, folder):
    old = "-eNVIDIA_VISIBLE_DEVICES=1", "--device=/dev/nvidiactl", f"-v{folder}:/usr/local/nvidia:ro"
    assert docker.run(SEES, *old, "--device=/dev/nvidia0", "-eDOCKER_RESOURCE_GPU_MEM=16000").stdout == seen(
        0
    )
    assert "also asks for /dev/nvidia2" in docker.run(SEES, *old, "--device=/dev/nvidia2").stderr
    privileged = "--device=/dev/nvidia2", "--device-cgroup-rule=a *:* rwm"
    assert docker.run("probe load libcuda.so.1", *old, *privileged).stdout.endswith(f"{DRIVER}\n")


@pytest.fixture
def bundle(host, own_rootfs, folder):
    """Makes the bundle that `runc spec` suggests, around a script."""

    def make(script, *env):
        subprocess.run(["runc", "spec"], cwd=folder, check=True)
        spec = json.loads((path := folder / "config.json").read_text())
        spec["process"] |= {"terminal": False, "args": ["/bin/sh", "-c", script], "env": env}
        path.write_text(json.dumps(spec))
        return path

    return make


def test_a_container_that_asks_for_nothing_is_unchanged_and_imports_nothing(host, bundle, folder):
    before = (spec := bundle("grep SigIgn /proc/self/status; exit 7")).read_bytes()
    wrapped = host.call("gpuexec-runtime", "run", "-b", folder, "plain")
    assert (wrapped.returncode, wrapped.stdout) == (7, host.call("runc", "run", "-b", folder, "plain").stdout)
    assert spec.read_bytes() == before
    script = "import sys; had = set(sys.modules); import executor.integrations.runtime; print(*set(sys.modules) - had)"
    assert all(name.startswith("executor") for name in host.output(sys.executable, "-c", script).split())


def test_a_bare_bundle_with_no_path(host, bundle, folder):
    bundle(SEES, f"DOCKER_RESOURCE_CARD={uuid_of(1)}", "DOCKER_RESOURCE_FPGA=0")
    assert host.output("gpuexec-runtime", "run", "bare", cwd=folder) == seen(1)


def test_a_lease_ends_with_a_container_that_nobody_deletes(host, bundle, folder):
    bundle("exec sleep 999", "DOCKER_RESOURCE_GPU=1").chmod(0o600)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    assert (
        host.call("gpuexec-runtime", "run", "--detach", f"--bundle={folder}", "lost", **quiet).returncode == 0
    )
    assert holders(host) == ["the container 'lost'", None]
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600
    host.output("runc", "kill", "lost", "KILL")
    eventually(lambda: holders(host) == [None, None], "the lease to end")
    host.output("gpuexec-runtime", "delete", "lost")


@pytest.mark.parametrize(
    ("flags", "env", "phrase"),
    [
        ((), ["DOCKER_RESOURCE_GPU=GPU-gone\x1b"], "'GPU-gone\\x1b', which is not one GPU of this host"),
        ((), ["DOCKER_RESOURCE_GPU=1", "NVIDIA_REQUIRE_CUDA=cuda>=99.0"], "Upgrade the driver"),
        (("--gpuexec-config", "/absent.toml"), ["NVIDIA_VISIBLE_DEVICES=all"], "/absent.toml"),
        (("--gpuexec-runtime=absent",), [], "looked for absent"),
        (("--gpuexec-rutnime=crun",), [], "--gpuexec-rutnime is unknown"),
    ],
)
def test_a_refusal_reaches_the_engines_log(host, bundle, folder, flags, env, phrase):
    bundle("echo ran", *env)
    logging = "--log", folder / "log", "--log-format", "json"
    assert_refused(host.call("gpuexec-runtime", *flags, *logging, "run", "x", cwd=folder), phrase, code=1)
    assert phrase in json.loads((folder / "log").read_text())["msg"]


def test_a_spec_that_is_torn(host, bundle, folder):
    (spec := bundle(":", "DOCKER_RESOURCE_GPU=1")).write_bytes(spec.read_bytes()[:-9])
    assert_refused(host.call("gpuexec-runtime", "create", "x", cwd=folder), "is not an OCI spec", code=1)
