"""A real Mesos master and GPU agent inside a simulated host."""

import http.client
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from executor.scheduler.pools.mesos.api import transport
from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.store.records import Destination
from executor.simulator.mesos import daemons, lab
from executor.simulator.mesos.daemons import AGENT, MASTER
from executor.testing.framework import RecordingFramework
from executor.testing.host import GpuHost, Unavailable, Word
from executor.testing.waiting import eventually
from isolators.errors import Failure


class MesosDaemons:
    """Starts Mesos masters and agents. Each has a name, which also names its work folder and its log."""

    def __init__(
        self, host: GpuHost, images: Path | None = None, *, default_allocation: bool = False
    ) -> None:
        """Agents take their images from the folder `images`, or by default those that `host.image` wrote.

        With `default_allocation`, masters make offers once a second, as Mesos does by default."""
        self._interval = daemons.DEFAULT_ALLOCATION if default_allocation else daemons.QUICK_ALLOCATION
        self.host, self.folder, self._images = host, host.folder, images or host.folder / "images"
        self.has_memory_cgroup = host.path("/sys/fs/cgroup/memory").exists()
        self.access = Access(Destination(master=MASTER))
        try:
            host.env["PATH"] += f":{lab.find_or_install()}"
        except Failure as failure:
            raise Unavailable(str(failure)) from failure

    def log(self, name: str) -> Path:
        """Returns the path of a daemon's log, such as that of `master` or `agent`."""
        return self.folder / f"{name}.log"

    def _spawn(self, command: list[str], name: str) -> "subprocess.Popen[str]":
        # A killed agent leaves a temporary folder for each image that it has mounted.
        env = {"TMPDIR": str(self.folder), "LIBPROCESS_IP": "127.0.0.1"}
        with self.log(name).open("w") as log:
            return self.host.spawn(*command, env=env, stdout=log, stderr=subprocess.STDOUT)

    def spawn_master(self, name: str, **flags: object) -> "subprocess.Popen[str]":
        flags = {"allocation_interval": self._interval, **flags}
        return self._spawn(daemons.master_command(self.folder, name, flags), name)

    def spawn_agent(self, name: str, **flags: object) -> "subprocess.Popen[str]":
        flags = {"docker_registry": self._images, **flags}
        return self._spawn(daemons.agent_command(self.folder, name, flags, self.has_memory_cgroup), name)

    def wait_for_agent(self, name: str, agent: "subprocess.Popen[str]") -> None:
        daemons.wait_until(lambda: daemons.has_registered(self.log(name)), {self.log(name): agent})

    def ask(self, kind: str, address: str = MASTER, **body: object) -> dict[str, Any] | None:
        """Makes a call of the operator API, such as GET_TASKS. Returns None if it fails or is refused."""
        with suppress(Failure), self.host.network():
            call = {"type": kind, **({kind.lower(): body} if body else {})}
            return dict(transport.ask(address, self.access, call, dict).get(kind.lower(), {}))
        return None

    def listed(self, what: str, address: str = MASTER) -> list[dict[str, Any]]:
        """Returns the master's `agents`, `frameworks` or `tasks`."""
        return list((self.ask(f"GET_{what.upper()}", address) or {}).get(what, []))


class MesosCluster(MesosDaemons):
    """One master, and one agent that has all the host's GPUs. Both end when the host is closed."""

    address = MASTER
    """The master's HOST:PORT, on the simulated host's loopback."""

    def __init__(
        self, host: GpuHost, images: Path | None = None, *, default_allocation: bool = False
    ) -> None:
        super().__init__(host, images, default_allocation=default_allocation)
        if not host.path("/sys/fs/cgroup/devices").exists():
            raise ValueError(
                "Mesos needs cgroup v1: name mesos_cluster in the test's arguments, or set for_mesos"
            )
        self._frameworks: list[RecordingFramework] = []
        self._agent_flags: dict[str, object] = {}
        self._prepare_host()
        self.master = self.spawn_master("master")
        self.start_agent()

    def _prepare_host(self) -> None:
        self._images.mkdir(exist_ok=True)
        self.host.env["GPUEXEC_MASTER"] = MASTER
        GpuHost.run(self.host, *daemons.link_command(), check=True)

    def start_agent(self, **flags: object) -> None:
        """Starts the agent, and waits until it has registered.

        The keywords are Mesos's own flags, and stay in force for later starts."""
        self._agent_flags |= flags
        self.agent = self.spawn_agent("agent", **self._agent_flags)
        self.wait_for_agent("agent", self.agent)

    def kill_agent(self) -> None:
        """Kills the agent as a crash would. The tasks of a framework that checkpoints go on running."""
        self.agent.kill()
        self.agent.wait()

    def restart_agent(self, **flags: object) -> None:
        """Kills the agent, starts it again with these further flags, and waits until it has registered."""
        self.kill_agent()
        self.start_agent(**flags)

    def restart_master(self) -> None:
        """Kills the master, starts a new one, and waits until the agent and each `framework()` are back."""
        self.master.kill()
        self.master.wait()
        self.master = self.spawn_master("master")
        master = {self.log("master"): self.master}
        daemons.wait_until(lambda: self.ask("GET_AGENTS") is not None, master)
        if self.agent.poll() is None:
            self._tell_agent_to_register()
            daemons.wait_until(lambda: self.listed("agents"), master)
        for framework in self._frameworks:
            framework.subscribe()

    def _tell_agent_to_register(self) -> None:
        """Sends the agent the ping by which a master says that the agent is not connected.

        With no ZooKeeper to tell it of a new master, an agent would find out only after 75 s of missed
        pings."""
        with self.host.network(), closing(http.client.HTTPConnection(AGENT, timeout=30)) as connection:
            path, not_connected = "/slave(1)/mesos.internal.PingSlaveMessage", b"\x08\x00"
            connection.request("POST", path, not_connected, {"Libprocess-From": f"master@{MASTER}"})
            connection.getresponse()

    def framework(self, **info: object) -> RecordingFramework:
        """Subscribes a new RecordingFramework. The keywords are fields of its FrameworkInfo."""
        framework = RecordingFramework(self.host, **info)
        self._frameworks.append(framework)
        return framework

    def executor_image(self) -> str:
        """Gives the agent the executor's own image, which takes some seconds, and returns its name."""
        if not (path := self._images / "gpuexec.tar").exists():
            GpuHost.run(self.host, "gpuexec", "bundle", "image", "-o", path, check=True, timeout=300)
        return path.stem

    def submit(self, *argv: Word, **options: Any) -> "subprocess.CompletedProcess[str]":
        """Runs `gpuexec submit` on this cluster. The options are those of `GpuHost.run`."""
        return GpuHost.run(self.host, "gpuexec", "submit", "--master", MASTER, *argv, **options)

    def wait_until_idle(self) -> None:
        eventually(lambda: not self.listed("containers", AGENT), "the agent's containers to end")
