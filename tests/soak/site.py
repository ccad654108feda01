"""Where the soak runs: a simulated host with a small disk, a master, two agents and the team's scheduler.

That scheduler runs every user's jobs on the GPUs that the agents leave, which `run` uses too, and sends root's
jobs to Mesos. Each other user reaches Mesos through a scheduler of their own.
"""

import asyncio
import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from support import DRIVER, eventually, images
from support.cluster import Daemons
from support.host import BIN, STATE, Host
from support.services import Registry

from executor.scheduler.whereabouts import TEAMS_SOCKET
from soak.plan import USERS

GPUS = 15
"""Each has 40 GiB. Agent `a` offers the last in shares."""
DISK = "/run/small-disk"
HUNG_SECONDS = 600
"""Far above any limit that a command here has, so that a busy machine breaks no rule."""

AGENTS = {"a": ("127.0.0.2", "0,1,2,3", "crun"), "b": ("127.0.0.3", "4,5,6,7", "runc")}
_CONFIG = """history = 1000000
runtime.program = "{runtime}"
gpu.leasable = [8, 9, 10, 11, 12, 13]
gpu.health.sample_interval = "500ms"
policy.host_paths = ["{folder}"]
"""
_POLL_SECONDS = 0.05
_TRIES = 20


def config_for(runtime):
    """It is in the folder that an executor in its own root filesystem is given."""
    return f"/etc/gpuexec/{runtime}.toml"


async def until(check, seconds, pause=_POLL_SECONDS):
    """Returns the check's first true result, or its last one."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (result := check()) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(pause)
    return result


class Site:
    """`tasks` sizes the disk, which keeps every task's logs and files. `filesystems` are those that the plan needs."""

    def __init__(self, folder, tasks, filesystems):
        self._disk_kib, self._filesystems = (128 << 10) + 160 * tasks, filesystems
        self.registry = self.registry_image = None
        self.readers_to_stall = 0
        self.held_up = []
        """A line for each command that was held up by what should not have mattered to it."""
        self.rebooted_tasks = set()
        self.folder, self.witness = folder, folder / "witness"
        self.driver = DRIVER
        self._make_files()
        self.host = Host(folder, "--cgroup-v1", gpus=GPUS)
        self.host.env["TMPDIR"] = f"{DISK}/tmp"
        self._mesos, self.daemons, self._starts = Daemons(self.host, folder / "images"), {}, 0

    def _make_files(self):
        for name in ("witness", "images", "logs"):
            (self.folder / name).mkdir()
        for name in (
            "ledger",
            *(f"gpu{minor}{part}" for minor in range(GPUS) for part in ("", "-0", "-1", "-2", "-3")),
        ):
            (self.witness / name).touch(), (self.witness / name).chmod(0o666)
        source = Path(__file__).with_name("witness.c")
        subprocess.run(["gcc", "-w", source, "-o", self.witness / "witness"], check=True)
        self._layer = layer = images.tar_of_folder(images.make_rootfs(self.folder / "rootfs"))
        images.docker_archive(self.folder / "image.tar", [layer])
        images.legacy_archive(self.folder / "images/driverless.tar", [layer])
        if "own-rootfs" in self._filesystems:
            bundle = [BIN / "gpuexec", "bundle", "image", "-o", self.folder / "images/gpuexec.tar"]
            subprocess.run(bundle, check=True, capture_output=True)

    def start(self):
        self.host.configure("")
        for runtime in ("crun", "runc"):
            self.host.path(config_for(runtime)).write_text(
                _CONFIG.format(runtime=runtime, folder=self.folder)
            )
        if "registry" in self._filesystems:
            self.registry = Registry(self.host, 5000)
            self.registry_image = self.registry.push_layers("soak:1", [self._layer])
        # The state folder and the sandboxes are on the small disk. An agent's checkpoints are not,
        # because Mesos aborts when it cannot write one, and nor are its images.
        self.host.sh(f"""mkdir {DISK}; mount -t tmpfs -o size={self._disk_kib}k small-disk {DISK}; cd {DISK}
            mkdir state tmp; mount --bind state {STATE}
            for name in {" ".join(AGENTS)}; do
              mkdir $name {self.folder}/$name-meta; ln -s {self.folder}/$name-meta $name/meta
              mkdir $name/provisioner {self.folder}/$name-roots
              mount --bind {self.folder}/$name-roots $name/provisioner
            done""")
        *_, flag = shlex.split(self.host.output("gpuexec", "gpus", "--mesos-shares=14"))
        self._allowed_devices = flag.partition("=")[2]
        self.users = {uid: self.host.as_user(uid) if uid else self.host for uid in USERS}
        self._start_daemon("master")
        self.first_processes, self.first_cgroups = set(self.host.processes()), self.host.cgroups()
        for count, name in enumerate(AGENTS, 1):
            self._start_daemon(name)
            eventually(lambda n=count: len(self._mesos.listed("agents")) == n, f"agent {name}", 60)
        self._start_daemon("scheduler")
        eventually(self.host.path(TEAMS_SOCKET).exists, "the team's scheduler")

    def _start_daemon(self, name):
        self._starts += 1
        log = f"logs/{name}-{self._starts}"
        if name == "master":
            # With no ZooKeeper, an agent looks for its master again only when the pings stop.
            pings = {"agent_ping_timeout": "2secs", "max_agent_ping_timeouts": 3}
            self.daemons[name] = self._mesos.spawn_master(log, work_dir=self.folder / name, **pings)
            return
        if name == "scheduler":
            with open(self.folder / f"{log}.log", "w") as file:
                argv = "gpuexec", "scheduler", "--config", config_for("crun")
                self.daemons[name] = self.host.spawn(*argv, stdout=file, stderr=file)
            return
        ip, gpus, runtime = AGENTS[name]
        variables = {"GPUEXEC_CONFIG": config_for(runtime), "TMPDIR": self.host.env["TMPDIR"]}
        self.daemons[name] = self._mesos.spawn_agent(
            log,
            ip=ip,
            hostname=f"agent-{name}",
            work_dir=f"{DISK}/{name}",
            runtime_dir=f"/run/mesos-{name}",
            cgroups_root=f"mesos-{name}",
            docker_store_dir=self.folder / f"{name}-store",
            nvidia_gpu_devices=gpus,
            resources="gpus:4;cpus:16;mem:32768;disk:10000" + ";gpumem_14:40960" * (name == "a"),
            **({"allowed_devices": self._allowed_devices} if name == "a" else {}),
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
        return [path for name in AGENTS for path in self.folder.glob(f"logs/{name}-*.log")]

    def scheduler_logs(self):
        own = self.folder.glob("home-*/**/gpuexec/scheduler/log")
        return {str(p): p.read_text(errors="replace") for p in (*self.folder.glob("logs/scheduler-*"), *own)}

    def note(self, *words):
        """Tasks write to the ledger too, so the order of its lines is the order of events."""
        fd = os.open(self.witness / "ledger", os.O_WRONLY | os.O_APPEND)
        os.write(fd, f"{' '.join(words)}\n".encode())
        os.close(fd)

    async def call(self, log, *argv, uid=0, seconds=HUNG_SECONDS, **options):
        """Returns the exit code, or None if the command had to be killed for taking too long."""
        with open(self.folder / f"logs/{log}.log", "a") as file:
            process = self.users[uid].spawn(*argv, stdout=file, stderr=file, **options)
        return await self.wait_for(process, log, seconds)

    async def ask(self, uid, *argv):
        """Returns the answer of a command with --json, or None if the command fails."""
        with tempfile.TemporaryFile() as answer, open(self.folder / "logs/operator.log", "a") as errors:
            process = self.users[uid].spawn("gpuexec", *argv, "--json", stdout=answer, stderr=errors)
            await self.wait_for(process, "operator")
            answer.seek(0)
            return json.loads(answer.read() or "null")

    async def jobs_of(self, uid):
        return {job["name"]: job for job in await self.ask(uid, "ps", "--jobs", "--all") or ()}

    async def wait_for(self, process, log, seconds=HUNG_SECONDS):
        if await until(lambda: process.poll() is not None, seconds):
            return process.returncode
        self.note_hang(process, log)
        process.kill(), process.wait()
        return None

    def note_hang(self, process, log):
        self.held_up.append(f"{log}: `{' '.join(process.args[:2])}` hung; see logs/{log}.hung")
        listing = self.host.call("ps", "-eo", "pid,ppid,stat,wchan:20,args").stdout
        (self.folder / f"logs/{log}.hung").write_text(listing)

    async def operate(self, *argv):
        """Another fault may be in the way, as a full disk is of the compiler that makes a driver."""
        for _ in range(_TRIES):
            if await self.call("operator", *argv) == 0:
                return
            await asyncio.sleep(1)
        raise AssertionError(f"{argv} keeps failing; see logs/operator.log")
