"""A real Mesos master and agent inside a simulated host, and a bare framework to drive them."""

import base64
import json
import queue
import re
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

import msgspec

from executor.framework import transport
from executor.framework.access import Access, Destination
from executor.framework.client import Master
from executor.framework.resources import OfferedResources, capacity
from executor.mesos.wire import TERMINAL_STATES
from isolators.errors import Failure
from support import eventually
from support.host import BIN

MASTER = "127.0.0.1:5050"
AGENT = "127.0.0.1:5051"
ZOOKEEPER = "zk://127.0.0.1:2181/mesos"


class Daemons:
    """Starts masters and agents. Each has a name, which is that of its work folder and its log."""

    def __init__(self, host, images):
        self.host, self.folder, self._images = host, host.folder, images
        self.has_memory_cgroup = host.path("/sys/fs/cgroup/memory").exists()
        self.access = Access(Destination(master=MASTER))

    def _daemon(self, role, name, flags):
        flags = {"work_dir": self.folder / name, "hostname": "localhost"} | flags
        # A killed agent leaves a temporary folder for each image that it has mounted.
        env = {"TMPDIR": self.host.env.get("TMPDIR", str(self.folder))}
        with open(self.folder / f"{name}.log", "w") as log:
            words = (f"--{key}={value}" for key, value in flags.items())
            return self.host.spawn(f"mesos-{role}", *words, env=env, stdout=log, stderr=subprocess.STDOUT)

    def spawn_master(self, name, **flags):
        return self._daemon("master", name, {"allocation_interval": "50ms"} | flags)

    def spawn_agent(self, name, **flags):
        limits = ",cgroups/cpu,cgroups/mem" if self.has_memory_cgroup else ""
        usual = {
            "master": MASTER,
            "systemd_enable_support": "false",
            "registration_backoff_factor": "10ms",
            "resources": "cpus:8;mem:8192;disk:10000",
            "isolation": f"filesystem/linux,docker/runtime,cgroups/devices,gpu/nvidia{limits}",
            "image_providers": "docker",
            "docker_registry": self._images,
            "docker_store_dir": self.folder / f"{name}-store",
        }
        return self._daemon("agent", name, usual | flags)

    def ask(self, kind, address=MASTER, **body):
        """An operator's call; None if nothing answers."""
        with suppress(Failure), self.host.network():
            call = {"type": kind, **({kind.lower(): body} if body else {})}
            return transport.ask(address, self.access, call, dict).get(kind.lower(), {})

    def listed(self, what, address=MASTER):
        return (self.ask(f"GET_{what.upper()}", address) or {}).get(what, [])


class Cluster(Daemons):
    """One master and one agent."""

    def __init__(self, host, images):
        super().__init__(host, images)
        self.master = self.spawn_master("master")
        self.start_agent()

    def start_agent(self):
        self.agent = self.spawn_agent("agent")
        eventually(self._agent_is_up, "the agent to register")

    def _agent_is_up(self):
        assert self.agent.poll() is None, (self.folder / "agent.log").read_text()[-3000:]
        return self.listed("agents")

    def submit(self, *argv, **options):
        return self.host.gpuexec("submit", "--master", MASTER, *argv, **options)

    def wait_until_idle(self):
        eventually(lambda: not self.listed("containers", AGENT), "the agent's containers to end")


class Fleet(Daemons):
    """Two agents with two GPUs each, `a` at 127.0.0.2 and `b` at 127.0.0.3, on a host that has four."""

    def __init__(self, host, images, address=MASTER):
        super().__init__(host, images)
        self.address, self.agents = address, {}

    def start_agent(self, name, **flags):
        first = {"a": 0, "b": 2}[name]
        own = {
            "master": self.address,
            "ip": f"127.0.0.{2 + first // 2}",
            "hostname": f"agent-{name}",
            "runtime_dir": f"/run/mesos-{name}",
            "cgroups_root": f"mesos-{name}",
            "nvidia_gpu_devices": f"{first},{first + 1}",
            "resources": f"gpus:2;cpus:8;mem:8192;disk:10000;ports:[3{first}000-3{first}999]",
        }
        self.agents[name] = self.spawn_agent(name, **own | flags)
        # One at a time, because two new agents on one host race to build Mesos's driver volume.
        eventually(lambda: self._has_registered(name), f"agent {name}", 60)

    def _has_registered(self, name):
        assert self.agents[name].poll() is None, (self.folder / f"{name}.log").read_text()[-3000:]
        return re.search(r"[Rr]egistered with master", (self.folder / f"{name}.log").read_text())

    def start(self, *argv, **options):
        return self.host.spawn("gpuexec", "submit", "--master", self.address, *argv, **options)

    def submit(self, *argv, **options):
        return self.host.gpuexec("submit", "--master", self.address, *argv, **options)

    def states(self, job_id):
        return [instance["state"] for instance in self.host.json("ps", job_id)]


def docker_image(name):
    return {"type": "DOCKER", "docker": {"name": name}}


def scalars(**amounts):
    return [{"name": k, "type": "SCALAR", "scalar": {"value": v}} for k, v in amounts.items() if v]


class Launched:
    def __init__(self, framework, task_id):
        self._framework, self.id, self.executor_id = framework, task_id, task_id
        self.updates = []
        self.accepted = self.heard = time.perf_counter()

    @property
    def states(self):
        return [update.state for update in self.updates]

    def until(self, *states):
        """Returns the first update in one of these states, or else the terminal one."""
        wanted = {*states, *TERMINAL_STATES}
        found = eventually(
            lambda: [u for u in self.updates if u.state in wanted], f"{states or 'the end'}", 60
        )[0]
        assert not states or found.state in states, f"{found.state}: {found.message}\n{self.read('stderr')}"
        return found

    @property
    def sandbox(self):
        pattern = f"agent/slaves/*/frameworks/*/executors/{self.executor_id}/runs/latest"
        return next(self._framework.cluster.folder.glob(pattern), Path("/nonexistent")).resolve()

    def read(self, name):
        return (self.sandbox / name).read_text() if (self.sandbox / name).exists() else ""

    def wait_for_output(self, text):
        eventually(lambda: text in self.read("stdout"), f"{text!r} on stdout")

    def kill(self, grace=None):
        policy = {} if grace is None else {"kill_policy": {"grace_period": {"nanoseconds": int(grace * 1e9)}}}
        self._framework.call("KILL", {"task_id": {"value": self.id}, **policy})


class Framework:
    """Writes its TaskInfo by hand, as a third party would."""

    def __init__(self, cluster, *, checkpoint=True, capabilities=("TASK_KILLING_STATE",)):
        self.cluster = cluster
        self._master, self._offers, self._tasks = Master(Destination(master=MASTER)), queue.Queue(), {}
        kinds = [{"type": name} for name in ("GPU_RESOURCES", *capabilities)]
        info = {"user": "root", "name": "test", "checkpoint": checkpoint, "capabilities": kinds}
        with cluster.host.network():
            threading.Thread(target=self._listen, args=[info], daemon=True).start()
        eventually(lambda: self._master.framework_id, "the subscription")

    def _listen(self, info):
        with suppress(Failure):
            for event in self._master.events(info):
                for offer in event.offers.offers if event.offers else ():
                    self._offers.put(offer)
                if event.update:
                    status = event.update.status
                    task = self._tasks[status.task_id.value]
                    task.heard, updates = time.perf_counter(), task.updates
                    if not status.uuid or all(status.uuid != earlier.uuid for earlier in updates):
                        updates.append(status)
                    if status.uuid:
                        ids = {"agent_id": status.agent_id, "task_id": status.task_id, "uuid": status.uuid}
                        self._master.call("ACKNOWLEDGE", ids)

    def call(self, kind, body=None):
        with self.cluster.host.network():
            self._master.call(kind, body)

    def close(self):
        with suppress(Failure):
            self.call("TEARDOWN")

    def give_up_offers(self):
        self.call("SUPPRESS")
        with suppress(queue.Empty):
            while offer := self._offers.get(timeout=0.3):
                self.call("DECLINE", {"offer_ids": [offer.id]})

    def _offer(self, needs):
        while not capacity(OfferedResources((offer := self._offers.get(timeout=60)).resources).free, needs):
            self.call("DECLINE", {"offer_ids": [offer.id], "filters": {"refuse_seconds": 0}})
        return offer

    def launch(
        self,
        job,
        *,
        gpus=0,
        mem=128,
        disk=0,
        ports=0,
        taskfs=None,
        own_rootfs=False,
        volumes=(),
        executor_command=None,
        **fields,
    ):
        offer = self._offer({"gpus": gpus, "cpus": 1, "mem": mem + 128})
        task_id = f"task-{uuid.uuid4().hex[:8]}"
        task = self._tasks[task_id] = Launched(self, task_id)
        container = {"type": "MESOS", "volumes": list(volumes)}
        if taskfs:
            container["volumes"].append(
                {"container_path": "taskfs", "mode": "RO", "image": docker_image(taskfs)}
            )
        if own_rootfs:
            container["mesos"] = {"image": docker_image("gpuexec" if own_rootfs is True else own_rootfs)}
        program = "gpuexec-executor" if own_rootfs else BIN / "gpuexec-executor"

        info = {
            "name": "test",
            "task_id": {"value": task_id},
            "agent_id": msgspec.to_builtins(offer.agent_id),
            "resources": scalars(cpus=0.5, mem=mem, gpus=gpus, disk=disk)
            + OfferedResources(offer.resources).take({"ports": ports}),
            "data": base64.b64encode(job if isinstance(job, bytes) else json.dumps(job).encode()).decode(),
            "executor": {
                "executor_id": {"value": task_id},
                "command": {"value": executor_command or f"exec {program}"},
                "resources": scalars(cpus=0.1, mem=128),
                "container": container,
            },
        }
        launch = {"type": "LAUNCH", "launch": {"task_infos": [info | fields]}}
        self._accept(offer, launch)
        return task

    def launch_info(self, build, needs):
        """`build` makes the TaskInfo from an offer, which it gets as JSON, and an id."""
        offer, task_id = self._offer(needs), f"task-{uuid.uuid4().hex[:8]}"
        task = self._tasks[task_id] = Launched(self, task_id)
        info = json.loads(json.dumps(build(json.loads(msgspec.json.encode(offer)), task_id)))
        self._accept(offer, {"type": "LAUNCH", "launch": {"task_infos": [info]}})
        return task

    def launch_as_sent(self, command, data=None, *, variables=(), container=None, gpus=0, task=(), **more):
        """As a framework that knows nothing of gpuexec does it. `more` goes in the executor's CommandInfo."""

        def build(offer, task_id):
            environment = [
                {"name": name, **(value if isinstance(value, dict) else {"value": value})}
                for name, value in dict(variables).items()
            ]
            executor = {
                "executor_id": {"value": task_id},
                "command": {"value": command, "environment": {"variables": environment}, **more},
                **({"container": {"type": "MESOS", **container}} if container else {}),
            }
            info = {
                "name": "test",
                "task_id": {"value": task_id},
                "agent_id": offer["agent_id"],
                "resources": scalars(cpus=0.5, mem=384, gpus=gpus),
                "executor": executor,
            }
            if data is not None:
                text = data if isinstance(data, str) else json.dumps(data)
                info["data"] = base64.b64encode(text.encode()).decode()
            return info | dict(task)

        return self.launch_info(build, {"gpus": gpus, "cpus": 1, "mem": 512})

    def _accept(self, offer, operation):
        self.call(
            "ACCEPT", {"offer_ids": [offer.id], "operations": [operation], "filters": {"refuse_seconds": 0}}
        )

    def launch_group(self, *members, gpus=0):
        """Each member is a TaskInfo's own fields, and gets `gpus` GPUs."""
        offer, group = self._offer({"gpus": gpus * len(members), "cpus": 2}), f"group-{uuid.uuid4().hex[:8]}"
        tasks, infos = [], []
        for number, fields in enumerate(members):
            tasks.append(task := Launched(self, f"{group}-{number}"))
            task.executor_id, self._tasks[task.id] = group, task
            ids = {
                "name": task.id,
                "task_id": {"value": task.id},
                "agent_id": msgspec.to_builtins(offer.agent_id),
            }
            infos.append(ids | {"resources": scalars(cpus=0.5, mem=128, gpus=gpus)} | fields)
        executor = {
            "type": "CUSTOM",
            "executor_id": {"value": group},
            "framework_id": {"value": self._master.framework_id},
            "command": {"value": f"exec {BIN}/gpuexec-executor"},
            "resources": scalars(cpus=0.1, mem=128, disk=10),
            "container": {
                "type": "MESOS",
                "volumes": [{"container_path": "taskfs", "mode": "RO", "image": docker_image("driverless")}],
            },
        }
        launch = {
            "type": "LAUNCH_GROUP",
            "launch_group": {"executor": executor, "task_group": {"tasks": infos}},
        }
        self._accept(offer, launch)
        return tasks
