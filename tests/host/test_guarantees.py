"""What must hold whatever a plugin, a task or another local user does, and whatever a folder is called."""

import os
import subprocess

import pytest
from support import assert_refused
from support.host import STATE
from support.images import link, put

PLUGINS = """
from isolators.edits import Edits, Mount

class Mounter:
    def __init__(self, settings):
        self.settings = settings

    def prepare(self, container):
        mounts = [Mount(path, "/etc") for path in self.settings.get("mounts", ())]
        return Edits(mounts=mounts, files=dict.fromkeys(self.settings.get("files", ()), b""), env={"SEEN": "yes"})
"""


@pytest.fixture
def plugins(folder):
    names = "filesystem", "resources", "security", "gpu", "other"
    put(folder, "mounter.py", PLUGINS)
    put(folder, "p-1.dist-info/METADATA", "Name: p\nVersion: 1")
    points = "".join(f"{name} = mounter:Mounter\n" for name in names)
    put(folder, "p-1.dist-info/entry_points.txt", f"[gpuexec.isolators]\n{points}")
    return {"PYTHONPATH": str(folder)}


def test_a_plugin_with_a_built_in_name_switches_nothing_off(host, rootfs, plugins):
    host.configure(
        "".join(f"[isolators.{name}]\n" for name in ("filesystem", "resources", "security", "gpu"))
    )
    script = "echo $SEEN; touch /x || ulimit -n; grep Seccomp: /proc/self/status; nvidia-smi -L | wc -l"
    flags = "--read-only", "--ulimit", "nofile=99", "--gpus", "1"
    assert host.says(rootfs, script, *flags, env=plugins) == ["yes", "99", "Seccomp:\t2", "1"]


@pytest.mark.parametrize(
    "wish",
    [
        'mounts = ["/data/x/"]',
        'mounts = ["//data/./y/../x"]',
        'mounts = ["/alias/x"]',
        'files = ["/etc//hosts"]',
    ],
)
def test_one_place_is_one_place_however_it_is_spelled(host, own_rootfs, folder, plugins, wish):
    put(own_rootfs, "data/file"), link(own_rootfs, "alias", "data")
    host.configure(f"[isolators.other]\n{wish}")
    result = host.run(own_rootfs, ":", "-v", f"{folder}:/data/x", env=plugins)
    assert_refused(result, "the filesystem and other isolators ask for different things")


FILL = "head -c 3000000 /dev/zero"


@pytest.mark.parametrize(
    "script",
    [
        f"exec 3>/f; rm /f; {FILL} >&3",
        f"exec 3>$MESOS_SANDBOX/f; rm $MESOS_SANDBOX/f; {FILL} >&3",
        "cp /bin/busybox /sleep; head -c 1500000 /dev/zero >>/sleep; /sleep 1000 & sleep 0.2; rm /sleep; head -c 300000 /dev/zero >/g",
        FILL,
    ],
    ids=["root", "sandbox", "mapped", "output"],
)
def test_disk_counts_what_has_no_name_and_the_output(host, runtime, rootfs, script):
    size = os.path.getsize(rootfs / "bin/busybox") + 1_700_000 if "busybox" in script else 2 << 20
    host.configure(runtime + 'resources.disk_interval = "50ms"')
    result = host.run(rootfs, f"{script}; sleep 30", "--disk", str(size), stdout=subprocess.DEVNULL)
    assert (result.returncode, "its disk limit is" in result.stderr) == (137, True)


def test_disk_leaves_out_volumes_and_memory(host, rootfs, folder):
    host.configure('resources.disk_interval = "50ms"')
    script = f"exec 3>/v/f 4>/dev/shm/f; rm /v/f /dev/shm/f; {FILL} >&3; {FILL} >&4; sleep 1; echo alive"
    assert host.says(rootfs, script, "--disk", "1m", "-v", f"{folder}:/v") == ["alive"]


def test_a_tmpfs_at_dev_shm_has_the_shm_size(host, rootfs):
    host.configure('resources.shm_size = "2m"')
    assert host.says(rootfs, "df -k /dev/shm", "--tmpfs", "/dev/shm/")[-1].split()[1] == "2048"


def test_another_users_locks_hold_up_nothing(boot, rootfs):
    host = boot()
    host.says(rootfs, ":", "--gpus", "1")
    folders = [STATE, *(f"{STATE}/{name}" for name in ("tasks", "leases", "drivers"))]
    host.output("chmod", "755", *folders)
    locks = [word for folder in folders for word in ("flock", folder)]
    holder = host.as_user(65534).spawn(*locks, "sh", "-c", "echo; read _", stdin=subprocess.PIPE)
    assert holder.stdout.readline()
    result = host.run(rootfs, "echo ran", "--gpus", "1")
    assert (result.stdout, result.stderr) == ("ran\n", "")
    host.output("gpuexec", "driver", "gc")
    holder.communicate("\n")


def test_a_folder_whose_name_is_not_text_is_refused_by_name(host, rootfs, folder):
    (odd := folder / os.fsdecode(b"caf\xe9")).mkdir()
    for result in (
        host.run(None, ":", cwd=odd),
        host.run("./image", ":", cwd=odd),
        host.run(rootfs, ":", "-v", "./data:/data", cwd=odd),
        host.run(rootfs, ":", env={"GPUEXEC_STATE_DIR": str(odd)}),
    ):
        assert_refused(result, "caf\\xe9", "is not UTF-8 text")


def test_a_state_folder_may_have_any_text_for_a_name(host, runtime, rootfs, folder):
    env = {"GPUEXEC_STATE_DIR": f"{folder}/a:b,c d=é\\"}
    (elsewhere := folder / "elsewhere").mkdir()
    assert len(host.says(rootfs, "nvidia-smi -L", "--gpus", "1", env=env, cwd=elsewhere)) == 1
    assert not list(elsewhere.iterdir())


def test_a_dry_run_needs_no_free_gpu(host, rootfs):
    holder = host.start(rootfs, "--gpus", "1")
    assert "/dev/nvidia1" in host.run(rootfs, ":", "--dry-run", "--gpus", "1").stdout
    result = host.run(rootfs, ":", "--dry-run", "--gpus", "2", "--wait", "1h")
    assert result.returncode == 0 and "/dev/nvidia0" in result.stdout and "too few GPUs" in result.stderr
    holder.communicate("\n")
