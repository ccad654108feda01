"""Makes a container for a user who is not root, inside a user namespace that has only that user's id."""

import os
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from executor.backends.container import Container
from executor.backends.launched import Launched, Process
from executor.backends.oci.backend import OciBackend
from executor.backends.oci.spec import PING_GROUPS, HostFeatures, container_spec
from executor.backends.rootless import ending, pid_namespace
from executor.backends.runtime_files import is_crun
from executor.backends.with_cgroups import still_running
from executor.config import Config
from executor.images.model import Image
from executor.job.request import TaskRequest
from executor.state import records
from executor.state.records import TaskRecord
from isolators.base import linux, log, storage, userns
from isolators.base.cgroups.host_cgroups import TOP
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.base.users import resolve_user
from isolators.contract import ContainerConfig
from isolators.edits import Device, Edits, User
from isolators.errors import Failure, Invalid
from isolators.gpu.capabilities import COMPUTE
from isolators.gpu.devices import Nodes, node_major

_INIT_SECONDS, _LOOK_SECONDS = 5.0, 0.001


def _name_of(pid: int) -> str:
    return storage.read_text(f"/proc/{pid}/comm")


def _bind(path: str, *options: str) -> dict[str, Any]:
    return {"destination": path, "type": "bind", "source": path, "options": ["rbind", *options]}


def _node(device: Device) -> dict[str, Any]:
    source = device.host_path or device.path
    if device.access != "rw":
        raise Invalid(
            f"without root, no cgroup can limit how the task opens {source}",
            "Drop its permissions, or use sudo.",
        )
    if device.kind == "c" and node_major(source) != device.major:
        raise Failure(
            f"this host's {source} is missing or stale, and only root can make a device node",
            "Have the operator install nvidia-modprobe, or make the node at boot.",
        )
    return _bind(source, "nosuid", "noexec") | {"destination": device.path}


class RootlessBackend(OciBackend):
    """Makes containers for a user who is not root.

    They are the same as OciBackend's, but have no cgroups: the task stays in its caller's.
    """

    has_cgroups: ClassVar[bool] = False
    in_user_namespace: ClassVar[bool] = True

    @staticmethod
    def plan_cgroups(task_id: str, limited: Collection[str], *, confined: bool) -> TaskCgroups:
        return TaskCgroups.none()

    def __init__(self, request: TaskRequest, config: Config, record: TaskRecord) -> None:
        """Moves this process into the user namespace."""
        super().__init__(request, config, record)
        job = request.job
        self._caller = User(os.geteuid(), os.getegid(), home=os.path.expanduser("~"))
        self._caller_name = None if job.user else request.caller_name
        self._job_user, self._user, self._name_when_created = job.user, User(), ""
        self._is_crun = is_crun(self.command[0])
        self.command += ["--cgroup-manager=disabled"] if self._is_crun else ["--rootless=true"]
        if job.gpus:
            # nvidia-modprobe is setuid, which counts for nothing in a user namespace. A failure here is
            # reported later, when the GPUs are granted.
            with suppress(Failure):
                nodes = Nodes(config.gpu)
                nodes.create_gpu_nodes()
                nodes.for_task([], COMPUTE, job.imex_channels)
        userns.enter()

    def open_root(self, image: Image | None) -> Root:
        if image and not image.id and os.stat(image.layers[0]).st_uid != 0:
            raise Invalid(
                f"without root, the rootfs folder {image.layers[0]} must be your own",
                "Copy it, or use an image archive.",
            )
        return super().open_root(image)

    def user(self, rootfs: Root, image: Image | None, name: str | None) -> User:
        if image and self._caller_name:
            ids = f"{self._caller.uid}:{self._caller.gid}"
            user, name = replace(resolve_user(rootfs, ids), name=self._caller_name), self._caller_name
        else:
            user = resolve_user(rootfs, name or "0") if name or image else self._caller
        if not self._is_crun and (user.uid or user.gid):
            if self._job_user:
                raise Invalid(
                    f"without root, runc cannot run a task as the user {name}",
                    "Install crun, or drop --user.",
                )
            if name:
                log.warning("the task runs as root, not as %s: without root, only crun can do that", name)
            user = User(home=user.home)
        # The kernel forbids a change of groups here, so the task keeps the caller's.
        self._user = User(user.uid, user.gid, home=user.home, name=user.name)
        return self._user

    def owner(self, user: User) -> User:
        """Returns root. The launcher's user namespace has one id, which is root's there and the task's user's
        in the container."""
        return User()

    def _spec(self, root: str, edits: Edits, first: dict[str, Any]) -> dict[str, Any]:
        # Where cgroups are delegated, runc would otherwise make one that nothing removes.
        with suppress(OSError):
            linux.restrict_mount(TOP, ["ro"], recursive=True)
        host = HostFeatures(self.keepers, "", {}, False)
        spec = container_spec(root, edits, first, host)
        for key in ("cgroupsPath", "resources", "devices"):
            del spec["linux"][key]
        for mount in spec["mounts"]:
            if mount["type"] == "devpts":
                mount["options"] = [option for option in mount["options"] if not option.startswith("gid=")]
            elif mount["type"] == "sysfs":
                # Only the owner of the network namespace may mount a new one.
                mount |= _bind("/sys", "nosuid", "noexec", "nodev", "ro")
        if edits.host_ipc:
            # Only the owner of the IPC namespace may mount its queues.
            spec["mounts"] = [mount for mount in spec["mounts"] if mount["type"] != "mqueue"]
        if edits.no_network:
            spec["linux"]["sysctl"][PING_GROUPS] = f"{self._user.gid} {self._user.gid}"
        spec["mounts"] += map(_node, edits.devices)
        if self._user.uid or self._user.gid:
            # A namespace inside ours gives the one id another number.
            spec["linux"]["namespaces"].append({"type": "user"})
            for key, number in (("uid", self._user.uid), ("gid", self._user.gid)):
                spec["linux"][f"{key}Mappings"] = [{"containerID": number, "hostID": 0, "size": 1}]
        return spec

    def _init_input(self) -> int:
        return pid_namespace.make_init_lock(self._record.folder)

    def _created(self, init: int) -> None:
        ending.note_init(self._record.folder, init, holds_lock=bool(self.keepers))
        self._name_when_created = _name_of(init)

    def start(self, container: ContainerConfig, edits: Edits, process: Process, lifeline: int) -> Launched:
        """Starts the container, and waits until the init has become its own program.

        The runtime returns a moment before that. Until then crun 1.8 cannot enter the init's user namespace:
        https://github.com/containers/crun/issues/1264"""
        launched = super().start(container, edits, process, lifeline)
        deadline = time.monotonic() + _INIT_SECONDS
        while (
            self.keepers and _name_of(launched.pid) == self._name_when_created and time.monotonic() < deadline
        ):
            time.sleep(_LOOK_SECONDS)
        return launched

    @staticmethod
    def attach(loop: Loop, launched: Launched, launcher_pid: int, record: TaskRecord) -> Container:
        return _RootlessContainer(loop, launched, launcher_pid, record)

    @staticmethod
    def release(state_dir: str, record: TaskRecord, patience: float, *, is_own: bool) -> Failure | None:
        has_ended = ending.rootless_task_has_ended(records.folder_of(state_dir, record.id), patience)
        return None if has_ended else still_running()


class _RootlessContainer(Container):
    """A running container without root. It has no cgroup, so its processes are found by their PID
    namespace."""

    def __init__(self, loop: Loop, launched: Launched, launcher_pid: int, record: TaskRecord) -> None:
        members = pid_namespace.PidNamespace(launched.pid)
        super().__init__(loop, launched, launcher_pid, record, members, views=("user", "mnt"))
        self._held.callback(members.close)
