"""The bundles on a real agent: the single file inside a job's own image, and one config for every deployment."""

import os
import shutil
import signal
import subprocess

import pytest
from support import eventually, images, need
from support.cluster import docker_image
from support.host import BIN, STATE
from support.packaging import CHECKOUT

SMI = "Running from /usr/local/nvidia/bin/nvidia-smi"
FILE = "/opt/fetched/gpuexec-executor"
# A cp stands in for the fetcher. The rest is Marathon's line.
MARATHON = f"cp {FILE} . && chmod ug+rx './gpuexec-executor' && exec './gpuexec-executor'"
PLUGIN = """import greeting
from isolators.edits import Edits
class Greeter:
    def __init__(self, settings): pass
    def prepare(self, container): return Edits(env={"GREETING": greeting.TEXT})
"""


@pytest.fixture(scope="module")
def bundles(workspace, agent_images):
    """Built beside an editable plugin, which has a dependency. Returns the single file."""
    site, source = workspace / "plugin-site", workspace / "plugin-source"
    files = {
        "greeter-1.dist-info/METADATA": "Name: greeter\nVersion: 1\nRequires-Dist: gpuexec\nRequires-Dist: greeting>=1\nRequires-Dist: absent; extra == 'dev'",
        "greeter-1.dist-info/entry_points.txt": "[gpuexec.isolators]\ngreeter = greeter.main:Greeter",
        "greeter-1.dist-info/direct_url.json": '{"dir_info": {"editable": true}}',
        "greeter-1.dist-info/RECORD": "greeter.pth,,",
        "greeter.pth": str(source),
        "greeting-1.dist-info/METADATA": "Name: greeting\nVersion: 1",
        "greeting-1.dist-info/RECORD": "greeting.py,,",
        "greeting.py": "TEXT = 'hello'",
    }
    for path, content in files.items():
        images.put(site, path, content)
    images.put(source, "greeter/__init__.py"), images.put(source, "greeter/main.py", PLUGIN)
    single_file, env = workspace / "fetched/gpuexec-executor", os.environ | {"PYTHONPATH": f"{site}:{source}"}
    single_file.parent.mkdir()
    for kind, path in (("executor", single_file), ("image", agent_images / "with-plugin.tar")):
        subprocess.run([BIN / "gpuexec", "bundle", kind, "-o", path], env=env, check=True)
    shutil.rmtree(site), shutil.rmtree(source)
    return single_file


@pytest.fixture(scope="module")
def job_image(workspace, agent_images):
    """Makes an image of busybox and a libc: musl, or an older or newer glibc than this machine's."""

    def make(libc, asks_for_driver=True):
        name = libc if asks_for_driver else f"{libc}-plain"
        if not (archive := agent_images / f"{name}.tar").exists():
            root = images.make_rootfs(workspace / f"image-{name}", "musl-gcc")
            if libc != "musl":
                need((glibc := CHECKOUT / f".lab/glibc-{libc}").exists(), f"the {libc} glibc")
                unused = shutil.ignore_patterns("share", "gconv")
                shutil.copytree(glibc, root, symlinks=True, dirs_exist_ok=True, ignore=unused)
                if (root / "usr/lib64").exists():
                    images.link(root, "/lib64", "usr/lib64")
            config = {"Env": ["PATH=/bin", *["NVIDIA_VISIBLE_DEVICES=all"] * asks_for_driver]}
            images.legacy_archive(archive, [images.tar_of_folder(root)], config)
        return name

    return make


def volume(host_path, container_path=None, mode="RO"):
    return {"host_path": str(host_path), "container_path": container_path or str(host_path), "mode": mode}


@pytest.fixture
def launch(framework, bundles):
    def launch(image, job, *volumes, command=MARATHON, taskfs="driverless"):
        volumes = [volume(bundles.parent, os.path.dirname(FILE)), *volumes]
        return framework.launch(
            job, gpus=1, taskfs=taskfs, own_rootfs=image, volumes=volumes, executor_command=command
        )

    return launch


def config_volume(folder, text):
    return volume(images.put(folder, "etc/config.toml", text, 0o644).parent, "/etc/gpuexec")


@pytest.mark.parametrize(
    ("libc", "runtime"),
    [
        ("musl", "crun"),
        pytest.param("musl", "runc", marks=pytest.mark.slow),
        ("older", "runc"),
        pytest.param("newer", "crun", marks=pytest.mark.slow),
    ],
)
def test_the_single_file_runs_a_gpu_task_inside_an_image(cluster, launch, job_image, folder, libc, runtime):
    config = config_volume(folder, f'runtime.program = "{runtime}"')
    # nvidia-smi is a glibc program, so where the image has none the task has an image of its own.
    task = launch(
        job_image(libc),
        {"command": "nvidia-smi; env"},
        config,
        taskfs="driverless" if libc == "musl" else None,
    )
    task.until("TASK_FINISHED")
    assert SMI in task.read("stdout") and "/.gpuexec" not in task.read("stdout")
    assert f"libexec/gpuexec/{runtime}" in task.read("gpuexec.log")
    cluster.wait_until_idle()
    assert not list(task.sandbox.glob(".gpuexec/executor-*"))


@pytest.mark.slow
def test_an_image_that_gets_no_driver_is_told_both_cures(cluster, launch, job_image):
    image = job_image("musl", asks_for_driver=False)
    message = launch(image, {"command": ["nvidia-smi"]}).until("TASK_FAILED").message
    assert "ENV NVIDIA_VISIBLE_DEVICES=all" in message and "gpuexec driver build" in message
    cluster.host.output("gpuexec", "driver", "build")
    task = launch(image, {"command": ["nvidia-smi"]}, volume(STATE, mode="RW"))
    task.until("TASK_FINISHED")
    assert SMI in task.read("stdout") and f"{STATE}/executors/" in task.read("gpuexec.log")


def test_a_read_only_image_keeps_its_environment_and_its_guard_works(cluster, launch, job_image):
    command = f"mount -o remount,bind,ro / && export PATH=/job/bin:/bin LD_PRELOAD=/job/malloc.so LD_LIBRARY_PATH=/job/lib home=mine && {MARATHON.replace(' exec ', ' ')}; until [ -e done ]; do sleep 0.1; done"
    task = launch(job_image("musl"), {"command": "sleep 100"}, command=command)
    task.until("TASK_RUNNING")
    [pid] = [
        p
        for p, line in cluster.host.processes().items()
        if "executor.cli.single_file" in line and is_top(cluster, p)
    ]
    variables = cluster.host.path(f"/proc/{pid}/environ").read_text().split("\0")
    assert {
        "PATH=/job/bin:/bin",
        "GPUEXEC_ORIGINAL_LD_PRELOAD=/job/malloc.so",
        "LD_LIBRARY_PATH=/job/lib",
        "home=mine",
    } <= set(variables)
    assert not [each for each in variables if "/.gpuexec" in each and not each.startswith("_=")]
    assert not cluster.host.path(f"/proc/{pid}/root{STATE}").exists()
    assert list(task.sandbox.glob(".gpuexec/state/leases/*.json"))
    cluster.host.sh(f"kill -{signal.SIGKILL} {pid}")
    eventually(
        lambda: not list(task.sandbox.glob(".gpuexec/state/leases/*.json")), "the guard to free the GPU"
    )
    (task.sandbox / "done").touch()


def is_top(cluster, pid):
    parent = cluster.host.path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
    return "executor.cli.single_file" not in cluster.host.processes()[int(parent)]


@pytest.mark.parametrize("kind", ["image", "single-file"])
@pytest.mark.slow
def test_the_hosts_config_and_plugins_work_in_a_bundle(launch, job_image, folder, kind):
    config = f'[runtime]\nprogram = "{shutil.which("runc")}"\ninit = "tini-static"\n[isolators.greeter]'
    image, command = (
        ("with-plugin", "exec gpuexec-executor") if kind == "image" else (job_image("older"), MARATHON)
    )
    job = {"command": "echo $GREETING; $(tr '\\0' '\\n' </proc/1/cmdline | head -1) --version"}
    task = launch(image, job, config_volume(folder, config), command=command)
    task.until("TASK_FINISHED")
    assert "hello\ntini version" in task.read("stdout") and "gpuexec/runc" in task.read("gpuexec.log")


def test_a_runtime_that_the_bundle_lacks(launch, folder):
    config = config_volume(folder, 'runtime.program = "/opt/youki"')
    task = launch("with-plugin", {"command": "true"}, config, command="exec gpuexec-executor")
    assert "/opt/youki). This bundle holds catatonit, crun" in task.until("TASK_FAILED").message


@pytest.mark.slow
def test_marathons_app_runs_in_the_image_that_it_put_on_the_executor(
    framework, bundles, agent_images, base_layer, folder
):
    config = {"Env": ["PATH=/bin:/app", "FROM=image", "BOTH=image"], "WorkingDir": "/etc"}
    images.legacy_archive(agent_images / "app.tar", [base_layer], config)
    x = f"/mnt/mesos/sandbox/{bundles.name}"
    task = framework.launch_as_sent(
        f"chmod ug+rx '{x}' && exec '{x}' probe cuda; echo $FROM $BOTH $PWD $(ls -A $MESOS_SANDBOX /host) $PATH",
        variables={"BOTH": "app"},
        container={
            "mesos": {"image": docker_image("app")},
            "volumes": [volume("/", "/host", "RW")],
        },
        uris=[{"value": str(bundles)}, {"value": str(images.put(folder, "fetched"))}],
        gpus=1,
    )
    task.until("TASK_FINISHED")
    seen = "/etc /host: /mnt/mesos/sandbox: fetched /usr/local/nvidia/bin:/bin:/app"
    assert task.read("stdout").endswith(f"error=0 devices=1\nimage app {seen}\n")
