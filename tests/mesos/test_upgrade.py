"""Tasks outlive an upgrade of the package that supervises them, and the moment when there is none."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support import eventually
from support.cluster import MASTER
from support.host import BIN
from support.images import put
from support.packaging import PINNED, copy_source
from support.services import ZooKeeper

from executor import __version__

pytestmark = pytest.mark.timeout(600)

NEWER = f"{__version__}.post1"


@pytest.fixture(scope="module")
def wheels(workspace):
    """Of this version and a newer one, with their dependencies."""
    source, wheels = copy_source(workspace / "upgrade-source"), workspace / "upgrade-wheels"
    subprocess.run([BIN / "pip", "-q", "wheel", PINNED, "-w", wheels, source], check=True)
    (init := source / "executor/__init__.py").write_text(init.read_text().replace(__version__, NEWER))
    subprocess.run([BIN / "pip", "-q", "wheel", "--no-deps", "-w", wheels, source], check=True)
    return wheels


class Installation:
    def __init__(self, host, wheels, rootfs):
        self._host, self._wheels, self._rootfs, self._venv = host, wheels, rootfs, host.folder / "venv"
        self.gpuexec, self.out = self._venv / "bin/gpuexec", host.folder / "out"
        self.out.mkdir()
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self._venv], check=True)
        self.install(f"gpuexec=={__version__}")
        self._zookeeper = ZooKeeper(host)
        host.configure(
            f'resources.disk_interval = "200ms"\nannouncer.ensemble = "{self._zookeeper.address}"\n'
        )

    def install(self, *what):
        offline = "--no-index", "--find-links", self._wheels, "--no-compile"
        subprocess.run([BIN / "pip", "--python", self._venv, "-q", "install", *offline, *what], check=True)

    @contextmanager
    def absent(self):
        """With its dependencies, which an upgrade may replace too. Any import of them now fails."""
        [packages] = self._venv.glob("lib/*/site-packages")
        packages.rename(away := packages.with_name("away"))
        yield
        away.rename(packages)

    def start(self, name, *verb):
        """The task's main process waits for `tell`."""
        out = f"/out/{name}"
        job = {
            "name": name,
            "image": str(self._rootfs),
            "gpus": 1,
            "memory": "256m",
            "disk": "8m",
            "ports": ["http"],
            "volumes": [f"{self.out}:/out"],
            "processes": [
                {"name": "server", "command": "httpd -f -h /etc -p 127.0.0.1:$PORT_HTTP", "ephemeral": True},
                {"name": "tick", "command": f"echo >> {out}.ticks", "daemon": True, "ephemeral": True, "min_duration": 0.5},
                {"name": "main", "command": f"until [ -e {out}.go ]; do sleep 0.2; done; . {out}.go"},
                {"name": "last", "command": f"touch {out}.final", "final": True},
            ],
            "health_check": {"port": "http", "http": "/group", "interval": 1, "failures": 1, "grace": 10},
            "lifecycle": [{"port": "http", "path": "/quit", "wait": 0}],
            "announce": {"path": name},
        }  # fmt: skip
        return self._host.spawn(self.gpuexec, *verb, put(self._host.folder, f"{name}.json", json.dumps(job)))

    def tell(self, name, script):
        put(self.out, "next", script).rename(self.out / f"{name}.go")

    def wait_until_supervised(self, *names):
        """Each is announced, and its daemon is started once more."""

        def ticks(name):
            return path.stat().st_size if (path := self.out / f"{name}.ticks").exists() else 0

        with self._zookeeper.client() as client:
            for name, before in {name: ticks(name) for name in names}.items():
                eventually(lambda n=name, b=before: ticks(n) > b, f"{name} to go on", 90)
                path = f"/aurora/{name}"
                eventually(lambda p=path: client.exists(p) and client.get_children(p), f"{name} to join", 60)


def assert_ends(task, code, phrase=""):
    stderr = task.communicate(timeout=90)[1]
    assert task.returncode == code and phrase in stderr and "bug" not in stderr, stderr


@pytest.mark.parametrize(
    "verb",
    [["run"], ["submit", "--master", MASTER]],
    ids=["run", "submit"],
)
def test_running_tasks_outlive_an_upgrade(new_cluster, wheels, rootfs, verb):
    host = new_cluster(gpus=6).host
    installed = Installation(host, wheels, rootfs)
    before = host.snapshot()
    names = "done", "sick", "greedy", "killed", "crashed", "survivor"
    tasks = {name: installed.start(name, *verb) for name in names}
    installed.wait_until_supervised(*names)

    with installed.absent():
        installed.wait_until_supervised(*names)
        installed.tell("done", "true")
        installed.tell("sick", "rm /etc/group; sleep 1000")
        installed.tell("greedy", "dd if=/dev/zero of=big bs=1M count=16; sleep 1000")
        assert_ends(tasks["done"], 0)
        assert_ends(tasks["sick"], 1, "failed its health check: GET /group gave 404")
        assert_ends(tasks["greedy"], 137, "its disk limit is")

    installed.install("--upgrade", "gpuexec")
    assert NEWER in host.output(installed.gpuexec, "--version")
    installed.wait_until_supervised(*names[3:])
    listed = {task["name"]: task for task in json.loads(host.output(installed.gpuexec, "ps", "--json"))}
    assert set(listed) == set(names[3:]) and all(task["state"] == "running" for task in listed.values())
    assert host.output(installed.gpuexec, "exec", "survivor", "probe", "cuda") == "error=0 devices=1\n"
    host.output(installed.gpuexec, "kill", "killed")
    assert_ends(tasks["killed"], 143)
    # The old guard cleans up with the new code. The supervisor is its parent.
    crashed = f" {listed['crashed']['id']} "
    [guard] = [
        pid for pid, line in host.processes().items() if "gpuexec-guard" in line and line.endswith(crashed)
    ]
    host.sh(f"kill -9 $(cut -d' ' -f4 /proc/{guard}/stat)")
    assert_ends(tasks["crashed"], -9 if verb == ["run"] else 125)
    installed.tell("survivor", "probe cuda")
    assert_ends(tasks["survivor"], 0)

    finalized = {name.removesuffix(".final") for name in os.listdir(installed.out) if name.endswith(".final")}
    assert finalized == set(names) - {"crashed"}
    if verb != ["run"]:
        # The agent kills the guard with the container, so the next command cleans up.
        eventually(lambda: not json.loads(host.output(installed.gpuexec, "ps", "--json")))
    host.wait_until_like(before)


def test_a_task_that_starts_while_there_is_no_package_is_watched_and_announced(boot, wheels, rootfs):
    installed = Installation(host := boot(gpus=1), wheels, rootfs)
    holder = host.start(rootfs, "--gpus=1")
    task = installed.start("queued", "run", "--wait=5m")
    assert "waiting" in task.stderr.readline()
    # That was the launcher. The supervisor lists the task once it is ready too.
    eventually(lambda: any(entry["name"] == "queued" for entry in host.json("ps")), "the task to be listed")
    with installed.absent():
        holder.communicate("\n")
        installed.wait_until_supervised("queued")
        host.output("gpuexec-sim", "lose", 0)
        assert_ends(task, 125, "the hardware was at fault")
