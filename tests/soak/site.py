"""Where the soak runs: a simulated host with a small disk, a master and two agents, and GPUs left for `run`."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

from support import DRIVER, eventually, images
from support.cluster import Daemons
from support.host import STATE, Host

GPUS = 14
DISK = "/run/small-disk"

_AGENTS = {"a": ("127.0.0.2", "0,1,2,3", "crun"), "b": ("127.0.0.3", "4,5,6,7", "runc")}
_CONFIG = """history = 1000000
runtime.program = "{runtime}"
gpu.leasable = [8, 9, 10, 11, 12, 13]
gpu.health.sample_interval = "500ms"
"""
_POLL_SECONDS = 0.05
_TRIES = 20


async def until(check, seconds):
    """Returns the check's first true result, or its last one."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (result := check()) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return result


class Site:
    def __init__(self, folder):
        self.folder, self.witness = folder, folder / "witness"
        self.driver = DRIVER
        self._make_files()
        self.host = Host(folder, "--cgroup-v1", gpus=GPUS)
        self.host.env["TMPDIR"] = f"{DISK}/tmp"
        self._mesos, self.daemons, self._starts = Daemons(self.host, folder / "images"), {}, 0

    def _make_files(self):
        for name in ("witness", "images", "logs"):
            (self.folder / name).mkdir()
        (self.witness / "ledger").touch()
        source = Path(__file__).with_name("witness.c")
        subprocess.run(["gcc", "-w", source, "-o", self.witness / "witness"], check=True)
        layer = images.tar_of_folder(images.make_rootfs(self.folder / "rootfs"))
        images.docker_archive(self.folder / "image.tar", [layer])
        images.legacy_archive(self.folder / "images/driverless.tar", [layer])
        for runtime in ("crun", "runc"):
            (self.folder / f"{runtime}.toml").write_text(_CONFIG.format(runtime=runtime))

    def start(self):
        # The state folder and the sandboxes are on the small disk. An agent's checkpoints are not,
        # because Mesos aborts when it cannot write one.
        self.host.sh(f"""mkdir {DISK}; mount -t tmpfs -o size=128m small-disk {DISK}; cd {DISK}
            mkdir state tmp; mount --bind state {STATE}
            for name in {" ".join(_AGENTS)}; do
              mkdir $name {self.folder}/$name-meta; ln -s {self.folder}/$name-meta $name/meta
            done""")
        self._start_daemon("master")
        for count, name in enumerate(_AGENTS, 1):
            self._start_daemon(name)
            eventually(lambda n=count: len(self._mesos.listed("agents")) == n, f"agent {name}", 60)

    def _start_daemon(self, name):
        self._starts += 1
        log = f"logs/{name}-{self._starts}"
        if name == "master":
            # With no ZooKeeper, an agent looks for its master again only when the pings stop.
            pings = {"agent_ping_timeout": "2secs", "max_agent_ping_timeouts": 3}
            self.daemons[name] = self._mesos.spawn_master(log, work_dir=self.folder / name, **pings)
            return
        ip, gpus, runtime = _AGENTS[name]
        variables = {"GPUEXEC_CONFIG": f"{self.folder}/{runtime}.toml", "TMPDIR": self.host.env["TMPDIR"]}
        self.daemons[name] = self._mesos.spawn_agent(
            log,
            ip=ip,
            hostname=f"agent-{name}",
            work_dir=f"{DISK}/{name}",
            runtime_dir=f"/run/mesos-{name}",
            cgroups_root=f"mesos-{name}",
            docker_store_dir=self.folder / f"{name}-store",
            nvidia_gpu_devices=gpus,
            resources="gpus:4;cpus:16;mem:32768;disk:10000",
            executor_environment_variables=json.dumps(variables),
        )

    async def keep_daemons_up(self):
        """As a service manager would. An agent also dies by itself, if it starts while NVML is broken."""
        while True:
            await asyncio.sleep(1)
            for name, process in self.daemons.items():
                if process.poll() is not None:
                    self._start_daemon(name)

    def agent_logs(self):
        return [path for name in _AGENTS for path in self.folder.glob(f"logs/{name}-*.log")]

    def note(self, *words):
        """Tasks write to the ledger too, so the order of its lines is the order of events."""
        fd = os.open(self.witness / "ledger", os.O_WRONLY | os.O_APPEND)
        os.write(fd, f"{' '.join(words)}\n".encode())
        os.close(fd)

    async def call(self, log, *argv, seconds=300, **options):
        """Returns the exit code, or None if the command had to be killed for taking too long."""
        with open(self.folder / f"logs/{log}.log", "a") as file:
            process = self.host.spawn(*argv, stdout=file, stderr=file, **options)
        if await until(lambda: process.poll() is not None, seconds):
            return process.returncode
        listing = self.host.call("ps", "-eo", "pid,ppid,stat,wchan:20,args").stdout
        (self.folder / f"logs/{log}.hung").write_text(listing)
        process.kill(), process.wait()
        return None

    async def operate(self, *argv):
        """Another fault may be in the way, as a full disk is of the compiler that makes a driver."""
        for _ in range(_TRIES):
            if await self.call("operator", *argv) == 0:
                return
            await asyncio.sleep(1)
        raise AssertionError(f"{argv} keeps failing; see logs/operator.log")
