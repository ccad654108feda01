"""Has Docker make the container. As with every backend, the container starts with no process of the task's in
it."""

import os
import re
import socket
import stat
from typing import Any, ClassVar

from msgspec.structs import replace

from executor.backends import systemd_devices
from executor.backends.docker import images, leftovers, shim
from executor.backends.docker.container import DockerContainer, lifeline_of
from executor.backends.docker.engine import LOOK_IN_ITS_LOG, STATE_LABEL, TASK_LABEL, Engine
from executor.backends.docker.host_config import bind, host_config
from executor.backends.launched import Launched, Process
from executor.backends.oci import overlay
from executor.backends.oci.binds import FOLLOW_HOST, with_automounts
from executor.backends.oci.host import file_mount
from executor.backends.oci.installed import find_init, find_loader
from executor.backends.oci.spec import DOCKER_LIFELINE, INIT_PATH, LOADER_PATH, process_spec, resources_spec
from executor.backends.process_tree import needing_init
from executor.backends.with_cgroups import WithCgroups
from executor.config import Config
from executor.images.model import Image
from executor.images.request import ImageRequest
from executor.images.resolve import resolve_image
from executor.job.keys.program import is_local_image
from executor.job.request import TaskRequest
from executor.state import records
from isolators.base import linux, log, mount_table, storage
from isolators.base.cgroups import caller_limits, host_cgroups, placement
from isolators.base.loop import Loop
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Edits, Mount
from isolators.errors import Failure, step

_DOCKERS_OWN_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/hostname")
_USE_OCI = "Use the oci backend."
_HOSTS_INIT = 1
_RESTRICTIONS = {"nosuid": os.ST_NOSUID, "nodev": os.ST_NODEV, "noexec": os.ST_NOEXEC}


def _cgroup_parent(is_confined: bool) -> str:
    """Returns the cgroup below which Docker is to put the container."""
    own = host_cgroups.own_cgroups()
    if host_cgroups.is_v2():
        # Docker enables controllers in the parent, which a cgroup that has processes cannot do.
        return os.path.dirname(own[host_cgroups.UNIFIED]) if is_confined else placement.for_limits(()).parent
    # Every scheduler that hands out GPUs manages this hierarchy. Some go deeper in another.
    devices = next(path for name, path in own.items() if "devices" in name.split(","))
    return max((path for path in own.values() if is_within(path, devices)), key=len)


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _restrict(pid: int, edits: Edits) -> None:
    """Applies the mounts' restrictions inside the running container.

    Docker has no word for nosuid or nodev on a bind, and before version 25 it leaves a bind's submounts
    writable. Its only word for a writable /sys is Privileged, which would open every GPU."""
    mounts = edits.mounts
    ours, theirs = (os.open(f"/proc/{who}/ns/mnt", os.O_RDONLY) for who in ("self", pid))
    linux.setns(theirs)
    try:
        writable = [
            m.container_path for m in mounts if not _is_read_only(m.container_path) and not m.read_only
        ]
        for mount in (mount for mount in mounts if mount.host_path):
            options = [*set(mount.options) - {FOLLOW_HOST}]
            if mount.read_only:
                options.append("ro")
            if options:
                linux.restrict_mount(mount.container_path, options, recursive=True)
        # The recursive change has also reached writable volumes that are inside a read-only volume.
        for path in filter(_is_read_only, writable):
            linux.make_writable(path)
        if edits.privileges and edits.privileges.writable_sys:
            linux.make_writable("/sys")
    finally:
        linux.setns(ours)


def _sources(mounts: list[Mount]) -> dict[str, str]:
    """Where the daemon finds each bind mount, by its path in the container.

    Pins and Mesos's volumes are mounts in namespaces that the daemon cannot see. So a source is looked up by
    its filesystem among the host's mounts, and `_complete` checks that Docker has mounted the same file."""
    ours, hosts = mount_table.read(), mount_table.read(_HOSTS_INIT)
    return {
        mount.container_path: mount_table.translated(os.path.realpath(mount.host_path), ours, hosts)
        for mount in mounts
        if mount.host_path
    }


def _as_restricted_here(mount: Mount, source: str | None) -> Mount:
    """Adds the restrictions that the launcher's own mount has, if the daemon reaches `source` through another
    mount."""
    if not mount.host_path or source == os.path.realpath(mount.host_path):
        return mount
    flags = os.statvfs(mount.host_path).f_flag
    added = [name for name, flag in _RESTRICTIONS.items() if flags & flag and name not in mount.options]
    read_only = mount.read_only or bool(flags & os.ST_RDONLY)
    return replace(mount, read_only=read_only, options=(*mount.options, *added))


def _upper_folder(pid: int, details: dict[str, Any]) -> str | None:
    """Returns the folder that takes the container's writes, or None if Docker's storage is no overlay."""
    if folder := ((details.get("GraphDriver") or {}).get("Data") or {}).get("UpperDir"):
        return str(folder)
    # With containerd's image store, only the mount tells.
    found = re.search(
        r"(?m)^(?:\S+ ){4}/ .* - overlay .*,upperdir=(/[^,]+)", storage.read_text(f"/proc/{pid}/mountinfo")
    )
    return found[1] if found else None


class DockerBackend(WithCgroups):
    """Has Docker pull the image and make the container. The supervisor starts processes in it with runc."""

    daemon: ClassVar[str | None] = "docker"

    @staticmethod
    def describe(config: Config) -> str:
        engine = Engine(config.runtime.docker_socket, config.runtime.docker_timeout)
        with engine.doing("describe itself"):
            info = engine.api.info()
        return f"{info['ServerVersion']}, with the {info['CgroupDriver']} cgroup driver"

    def __init__(self, request: TaskRequest, config: Config, record: records.TaskRecord) -> None:
        self._record, self._request, self._image = record, request, ""
        settings, self._has_disk_limit = config.runtime, bool(request.job.resources(config.resources).disk)
        if request.workspace and not os.path.isdir(request.workspace.on_host):
            raise Failure(
                "Docker cannot mount the files of an executor that has its own root filesystem", _USE_OCI
            )
        if not request.job.init:
            raise Failure(
                "the docker backend always has an init, because Docker would show a first process's secrets "
                "to its clients and keep its output",
                "Use --backend oci.",
            )
        self._keepers = find_init(settings), find_loader()
        self._engine = engine = Engine(settings.docker_socket, settings.docker_timeout)
        with engine.doing("describe itself"):
            self._info = engine.api.info()
        is_systemds = self._info["CgroupDriver"] == "systemd"
        self._parent = "" if is_systemds else _cgroup_parent(request.stays_in_cgroups)
        if request.stays_in_cgroups and not self._parent:
            raise Failure(
                "Docker's systemd cgroup driver cannot put a container inside the Mesos container",
                "Start dockerd with --exec-opt native.cgroupdriver=cgroupfs, or use the oci backend.",
            )
        if request.scheduler and (host_cgroups.is_v2() or not self._parent):
            raise Failure(
                f"on this host Docker would take the task out of its {request.scheduler} job's cgroup",
                _USE_OCI,
            )
        self._left = leftovers.Leftovers(
            socket=engine.socket,
            timeout=float(engine.timeout),
            cgroup_folders=leftovers.folders_made_for(self._parent),
        )
        self._note(self._left)
        # Docker can pass on no descriptor, so the keeper reads a FIFO that the supervisor holds open.
        self._lifeline = lifeline_of(record)
        os.mkfifo(self._lifeline, 0o400)
        # The FIFO stays open until this process ends, which is after the supervisor has opened it too.
        os.open(self._lifeline, os.O_RDWR)
        self._image_container: str | None = None

    def _note(self, left: leftovers.Leftovers) -> None:
        storage.write_record(leftovers.path_of(self._request.state_dir, self._record.id), left)

    def find_image(self, request: ImageRequest) -> Image:
        return (
            resolve_image(request)
            if is_local_image(request.reference)
            else images.pulled(self._engine, request)
        )

    def open_root(self, image: Image | None) -> Root:
        assert image and self._request.job.image
        if image.layers:
            root = Root(overlay.mount(image.layers, self._record.scratch))
            if not self._request.dry_run:
                self._image = images.copied(
                    self._engine, image, root, self._request.job.image, self._request.state_dir
                )
            return root
        # The edits depend on the image's files, and only a container shows them under every storage driver.
        self._image = f"sha256:{image.id}"
        details = self._run("-image", "/", {"NetworkMode": "none", "ReadonlyRootfs": True, "Mounts": []})
        self._image_container = details["Id"]
        return Root(f"/proc/{details['State']['Pid']}/root")

    def _run(
        self, suffix: str, workdir: str, asked: dict[str, Any], hostname: str | None = None
    ) -> dict[str, Any]:
        """Creates and starts a container, and returns Docker's description of it. `asked` goes in its
        HostConfig."""
        engine, task_id = self._engine, self._record.id
        own_mounts = map(bind, (*self._keepers, self._lifeline), (INIT_PATH, LOADER_PATH, DOCKER_LIFELINE))
        config = {
            "Image": self._image,
            "Entrypoint": [INIT_PATH, "--", LOADER_PATH],
            "Cmd": [DOCKER_LIFELINE],
            "User": "0:0",
            "WorkingDir": workdir,
            "Hostname": hostname or socket.gethostname(),
            "Env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "Healthcheck": {"Test": ["NONE"]},
            "Labels": {TASK_LABEL: task_id, STATE_LABEL: leftovers.state_label(self._request.state_dir)},
            "HostConfig": asked
            | {
                "Mounts": [*own_mounts, *asked["Mounts"]],
                "CapDrop": ["ALL"],
                "CgroupParent": self._parent,
                # What the task wrote is taken out of the container before that is removed.
                "AutoRemove": bool(suffix) or not self._request.keeps_files,
                # These override the daemon's defaults. Its default runtime may hand out GPUs.
                "Runtime": "runc",
                "Init": False,
                "UsernsMode": "host",
                "CgroupnsMode": "private",
                "IpcMode": asked.get("IpcMode", "private"),
                "LogConfig": {"Type": "none"},
            },
        }
        with engine.doing("create the container"):
            created = engine.api.create_container_from_config(config, f"gpuexec-{task_id}{suffix}")
        # Docker drops a limit that it cannot set.
        if dropped := [text for text in created.get("Warnings") or () if "discarded" in text]:
            raise Failure(
                f"Docker cannot enforce a limit: {dropped[0]}", "Drop the limit, or enable its cgroup."
            )
        try:
            with engine.doing("start the container"):
                engine.api.start(created["Id"])
                details: dict[str, Any] = engine.api.inspect_container(created["Id"])
        except Failure as failure:
            # Docker's runc allows mknod of every device, which the kernel refuses below such a cgroup.
            if "devices.allow: operation not permitted" in failure.problem:
                raise Failure(
                    "Docker cannot start a container below this cgroup, which denies devices", _USE_OCI
                ) from failure
            raise
        if not details["State"]["Running"]:
            raise Failure("the container ended as soon as Docker started it", LOOK_IN_ITS_LOG)
        if created["Id"] not in storage.read_text(f"/proc/{details['State']['Pid']}/cgroup"):
            raise Failure(
                "gpuexec cannot see Docker's processes",
                "Run it in the daemon's PID namespace, or use the oci backend.",
            )
        return details

    def _nodes(self, edits: Edits) -> dict[str, str]:
        """Makes a node for each device, and returns their paths. Docker takes a device's numbers from a node,
        and the host's node may be missing or stale."""
        nodes = {
            device.path: f"{self._record.scratch}/node-{index}" for index, device in enumerate(edits.devices)
        }
        for device in edits.devices:
            kind = stat.S_IFBLK if device.kind == "b" else stat.S_IFCHR
            os.mknod(nodes[device.path], kind, os.makedev(device.major, device.minor))
            os.chown(nodes[device.path], device.uid, device.gid)
            os.chmod(nodes[device.path], device.mode)
        return nodes

    def _complete(self, pid: int, files: dict[str, bytes], links: dict[str, str], binds: list[Mount]) -> None:
        """Checks that Docker has mounted what was asked, and writes the edits' files and links in the
        container."""
        with Root(f"/proc/{pid}/root") as root:
            for mount in binds:
                found = root.find(mount.container_path)
                if not (found and os.path.samestat(found[1], os.stat(mount.host_path or ""))):
                    raise Failure(
                        f"Docker mounted something else at {mount.container_path} than gpuexec asked for",
                        "Use a path that the daemon sees too, or the oci backend.",
                    )
            for path, content in files.items():
                root.write(path, content)
            root.link(links)

    def start(self, container: ContainerConfig, edits: Edits, process: Process, lifeline: int) -> Launched:
        with step("prepare the task's filesystem"):
            for mount in edits.mounts:
                if not overlay.is_inside_a_mount(mount.container_path, edits):
                    overlay.check_target(container.rootfs, mount.container_path)
            # The other files are written in place, so that the task can replace them, as ldconfig does.
            mounted = [path for path in edits.files if edits.read_only_root or path in _DOCKERS_OWN_FILES]
            files = {path: content for path, content in edits.files.items() if path not in mounted}
            scratch, read_only = self._record.scratch, edits.read_only_root
            added = [file_mount(path, edits.files[path], scratch, read_only) for path in mounted]
            added += edits.mounts_in_place_of(edits.links) if read_only else []
            sources = _sources(mounts := with_automounts(edits.mounts) + added)
            mounts = [_as_restricted_here(mount, sources.get(mount.container_path)) for mount in mounts]
            edits = replace(edits, mounts=mounts, links={} if read_only else edits.links)
            binds, nodes = [mount for mount in edits.mounts if mount.host_path], self._nodes(edits)
        if self._image_container:
            self._engine.remove(self._image_container)
        log.info("starting container gpuexec-%s with Docker", self._record.id)
        resources = resources_spec(edits, self._info["SwapLimit"], has_init=True)
        asked = host_config(edits, resources, sources, nodes)
        if not self._parent:
            systemd_devices.link(edits.devices)
        details = self._run("", process.cwd, asked, edits.hostname)
        pid = details["State"]["Pid"]
        if host_cgroups.is_v2() and not is_within(
            host_cgroups.own_cgroups(pid)[host_cgroups.UNIFIED], placement.home()
        ):
            caller_limits.warn_of_loss(placement.home(), "Docker's container", _USE_OCI)
        with needing_init(pid), step("complete the task's filesystem"):
            self._complete(pid, files, edits.links, binds)
            if linux.kernel_at_least(5, 12):
                _restrict(pid, edits)
        if (upper := _upper_folder(pid, details)) is None and self._has_disk_limit:
            raise Failure(f"a disk limit cannot be kept on Docker's {self._info['Driver']} storage", _USE_OCI)
        if upper is None and self._request.keeps_files:
            upper = f"{self._record.scratch}/changes"
            self._note(replace(self._left, changes_folder=upper))
        anonymous = {m["Destination"]: m["Source"] for m in details["Mounts"] if m["Type"] == "volume"}
        return Launched(
            pid=pid,
            name=details["Id"],
            runtime=shim.runtime_of(pid),
            process=process_spec(process, edits),
            keepers=self._keepers,
            written=({"/": upper} if upper else {}) | anonymous,
            has_own_network=edits.no_network,
            cgroups=self._record.cgroups.as_made_for(pid),
        )

    @staticmethod
    def attach(
        loop: Loop, launched: Launched, launcher_pid: int, record: records.TaskRecord
    ) -> DockerContainer:
        return DockerContainer(loop, launched, launcher_pid, record)

    @staticmethod
    def release(
        state_dir: str, record: records.TaskRecord, patience: float, *, is_own: bool
    ) -> Failure | None:
        if obstacle := WithCgroups.release(state_dir, record, patience, is_own=is_own):
            return obstacle
        return leftovers.remove(state_dir, record.id, patience)
