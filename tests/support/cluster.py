"""The test kit's Mesos, with a second agent and a framework that writes each kind of TaskInfo by hand."""

import base64
import json
import queue
import uuid
from contextlib import suppress

from executor.scheduler.pools.mesos.resources import OfferedResources
from executor.simulator.mesos.daemons import AGENT as AGENT
from executor.simulator.mesos.daemons import MASTER
from executor.testing import MesosCluster, RecordingFramework
from executor.testing.cluster import MesosDaemons
from support import eventually
from support.host import BIN

ZOOKEEPER = "zk://127.0.0.1:2181/mesos"


class Daemons(MesosDaemons):
    """What a Cluster and a Fleet share."""

    def wait_until_no_framework(self, address=MASTER):
        """A user's own scheduler tears its framework down when it exits, a moment after its last job."""
        eventually(lambda: not self.listed("frameworks", address), "the scheduler to leave")


class Cluster(Daemons, MesosCluster):
    def _prepare_host(self):
        """Nothing of gpuexec is on this agent's PATH, and no command is told of the master."""


class Fleet(Daemons):
    """Two agents with two GPUs each, `a` at 127.0.0.2 and `b` at 127.0.0.3, on a host that has four."""

    def __init__(self, host, images, address=MASTER, **options):
        super().__init__(host, images, **options)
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
        self.wait_for_agent(name, self.agents[name])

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


class Framework(RecordingFramework):
    """Writes its TaskInfo by hand, as a third party would."""

    def __init__(self, cluster, *, checkpoint=True, capabilities=("TASK_KILLING_STATE",)):
        self.cluster, kinds = cluster, [{"type": name} for name in ("GPU_RESOURCES", *capabilities)]
        super().__init__(cluster.host, checkpoint=checkpoint, capabilities=kinds)

    def give_up_offers(self):
        self.call("SUPPRESS")
        with suppress(queue.Empty):
            while offer := self._offers.get(timeout=0.3):
                self.call("DECLINE", {"offer_ids": [offer.id]})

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
        offer = self.offer(gpus=gpus, cpus=1, mem=mem + 128)
        task_id = f"task-{uuid.uuid4().hex[:8]}"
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
            "agent_id": offer["agent_id"],
            "resources": scalars(cpus=0.5, mem=mem, gpus=gpus, disk=disk)
            + OfferedResources(offer["resources"]).take({"ports": ports}),
            "data": base64.b64encode(job if isinstance(job, bytes) else json.dumps(job).encode()).decode(),
            "executor": {
                "executor_id": {"value": task_id},
                "command": {"value": executor_command or f"exec {program}"},
                "resources": scalars(cpus=0.1, mem=128),
                "container": container,
            },
        }
        return super().launch(offer, info | fields)

    def launch_info(self, build, needs):
        """`build` makes the TaskInfo from an offer, which it gets as JSON, and an id."""
        offer = self.offer(**needs)
        return super().launch(offer, json.loads(json.dumps(build(offer, f"task-{uuid.uuid4().hex[:8]}"))))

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

    def launch_group(self, *members, gpus=0):
        """Each member is a TaskInfo's own fields, and gets `gpus` GPUs."""
        offer, group = self.offer(gpus=gpus * len(members), cpus=2), f"group-{uuid.uuid4().hex[:8]}"
        tasks, infos = [], []
        for number, fields in enumerate(members):
            tasks.append(task := self.record(f"{group}-{number}", group))
            ids = {
                "name": task.id,
                "task_id": {"value": task.id},
                "agent_id": offer["agent_id"],
            }
            infos.append(ids | {"resources": scalars(cpus=0.5, mem=128, gpus=gpus)} | fields)
        executor = {
            "type": "CUSTOM",
            "executor_id": {"value": group},
            "framework_id": {"value": self.id},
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
        self.accept(offer, launch)
        return tasks
