"""Tasks that have a command and no executor, and a cluster whose agent runs them with a chosen one."""

import json
import shutil
import uuid
from pathlib import Path

import pytest

from executor.mesos.wire import TERMINAL_STATES
from executor.testing import RecordingFramework
from support import eventually, images
from support.cluster import Cluster, docker_image, scalars

MESOS_EXECUTOR = Path(__file__).parents[2] / ".lab/mesos-executor"
EXECUTORS = ["gpuexec", *[pytest.param("mesos", marks=pytest.mark.slow)] * MESOS_EXECUTOR.exists()]

ROLE = "team"
NOBODY = 65534
HOST_GROUP = 4242
"""The user `nobody` is in this group on the host, and in no image."""
# The indices and the minors differ, as they do on real hosts.
MINORS = (3, 0, 1, 2, 7, 4, 5, 6)

# Mesos's own executor has a driver only in an image that sets NVIDIA_VISIBLE_DEVICES.
_ENV = ["NVIDIA_VISIBLE_DEVICES=all", "PATH=/bin", "IMAGE=image", "IMAGE_AGENT=image", "IMAGE_TASK=image"]
_CONFIGS = {
    "plain": {},
    "entry": {"Entrypoint": ["/bin/echo", "entry"], "Cmd": ["cmd"]},
    "cmd": {"Cmd": ["/bin/echo", "cmd"]},
    "settled": {"WorkingDir": "/tmp", "User": "alice"},
}
_ISOLATORS = "filesystem/linux,docker/runtime,cgroups/devices,gpu/nvidia,posix/rlimits,volume/secret"

in_both_roots = pytest.mark.parametrize("image", [None, "plain"], ids=["host", "image"])


def write_images(folder, base_layer):
    folder.mkdir()
    for name, config in _CONFIGS.items():
        layers = [base_layer, images.tar_of(images.entry("in-image", name))]
        images.legacy_archive(folder / f"{name}.tar", layers, {"Env": _ENV, **config})
    return folder


class PlainCluster(Cluster):
    """Its agent's command executor is gpuexec's or Mesos's own, as `executor` says."""

    def __init__(self, host, images, executor):
        self.executor = executor
        super().__init__(host, images)

    @property
    def isolation(self):
        return f"{_ISOLATORS},volume/sandbox_path" + ",cgroups/cpu,cgroups/mem" * self.has_memory_cgroup

    def _prepare_host(self):
        # With no image, the agent starts the executor as the task's user, who must be able to read it.
        self.host.as_user(NOBODY)
        self.host.sh(f"echo crew:x:{HOST_GROUP}:nobody >>/etc/group")
        self.launcher_dir = MESOS_EXECUTOR
        if self.executor == "gpuexec":
            self.launcher_dir = self.folder / "launcher"
            mesos = MESOS_EXECUTOR if MESOS_EXECUTOR.exists() else Path(shutil.which("mesos-agent")).parent
            self.host.output("gpuexec", "bundle", "launcher-dir", "--from", mesos, "-o", self.launcher_dir)

    def spawn_master(self, name, **flags):
        return super().spawn_master(name, **{"filter_gpu_resources": "false", **flags})

    def spawn_agent(self, name, **flags):
        own = {
            "launcher_dir": self.launcher_dir,
            "isolation": self.isolation,
            # On its default, older protocol, Mesos's own executor never hears the kill policy of a KILL.
            "http_command_executor": json.dumps(self.executor == "mesos"),
            "resources": f"cpus:16;mem:8192;disk:10000;disk({ROLE}):1000",
            "executor_environment_variables": json.dumps(
                dict.fromkeys(("AGENT", "IMAGE_AGENT", "AGENT_TASK"), "agent")
            ),
        }
        return super().spawn_agent(name, **own | flags)

    def record_of(self, task_id):
        """Returns what `gpuexec ps` knows of a task, which is None unless gpuexec ran it."""
        return next((e for e in self.host.json("ps", "--all") if e["mesos_task_id"] == task_id), None)


class PlainFramework(RecordingFramework):
    def __init__(self, cluster, capabilities=("TASK_KILLING_STATE",), **info):
        self.cluster, kinds = cluster, [{"type": name} for name in ("GPU_RESOURCES", *capabilities)]
        super().__init__(cluster.host, role=ROLE, capabilities=kinds, **info)

    def start(self, command, image=None, *, gpus=1, container=None, disks=(), creates=(), **fields):
        """`command` is a CommandInfo or a shell line, and `fields` go in the TaskInfo. The task gets the
        persistent volumes in `disks`, after those in `creates` have been made."""
        offer = self.offer(gpus=gpus, cpus=1, mem=512)
        while len(disks) > len(creates) and not _has_volumes(offer, disks):
            self.call("DECLINE", {"offer_ids": [offer["id"]], "filters": {"refuse_seconds": 0}})
            offer = self.offer(gpus=gpus, cpus=1, mem=512)
        task = self.record(f"task-{uuid.uuid4().hex[:8]}")
        info = {
            "name": "test",
            "task_id": {"value": task.id},
            "agent_id": offer["agent_id"],
            "resources": [*scalars(cpus=1, mem=256, gpus=gpus), *disks],
            "command": {"value": command} if isinstance(command, str) else command,
            **fields,
        }
        if image and self.cluster.executor == "mesos":
            # Mesos's own executor starts checks before the task is in its image, and they then see the host.
            for name in {"check", "health_check"} & set(info):
                info[name] = info[name] | {"delay_seconds": info[name]["delay_seconds"] + 2}
        if image or container:
            root = {"mesos": {"image": docker_image(image)}} if image else {}
            info["container"] = {"type": "MESOS", **root, **(container or {})}
        create = [{"type": "CREATE", "create": {"volumes": creates}}] if creates else []
        self.accept(offer, *create, {"type": "LAUNCH", "launch": {"task_infos": [info]}})
        return task


def _has_volumes(offer, disks):
    offered = [each.get("disk", {}).get("persistence", {}).get("id") for each in offer["resources"]]
    return all(disk["disk"]["persistence"]["id"] in offered for disk in disks)


def environment(**values):
    """A value that is a dict holds the variable's other fields."""
    fields = {name: v if isinstance(v, dict) else {"value": v} for name, v in values.items()}
    return {"variables": [{"name": name, **rest} for name, rest in fields.items()]}


def duration(seconds):
    return {"nanoseconds": int(seconds * 1e9)}


def output(task):
    """Waits for the task to finish, and returns the lines of its stdout."""
    task.until("TASK_FINISHED")
    return task.read("stdout").splitlines()


def asking(**questions):
    """Makes a script that prints the answer of each shell command, for `answers` to read."""
    return "\n".join(f'echo "{name}=$({command})"' for name, command in questions.items())


def answers(task):
    return dict(line.split("=", 1) for line in output(task))


def heard(task, matches):
    """Waits for the first update that matches. The test fails if the task ends without one."""
    found = eventually(
        lambda: next((u for u in task.updates if matches(u) or u.state in TERMINAL_STATES), None), "an update"
    )
    assert matches(found), (task.updates, task.read("stderr"))
    return found
