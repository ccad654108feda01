"""Drives crun or runc. Neither stays resident: the container's init becomes the supervisor's child."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec.structs import replace

from executor.backends.launched import TERMINAL_SOCKET, Launched, Process
from executor.backends.oci import binds, device_rules, host, overlay
from executor.backends.oci.installed import find_init, find_loader, find_runtime
from executor.backends.oci.spec import HostFeatures, container_spec, init_spec, process_spec
from executor.backends.runtime_files import encoded, runtime_errors
from executor.backends.with_cgroups import WithCgroups
from executor.config import Config
from executor.images.model import Image
from executor.job.request import TaskRequest
from executor.state.records import TaskRecord
from isolators.base import linux, log, programs
from isolators.base.cgroups.host_cgroups import TOP
from isolators.base.loop import Loop
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig
from isolators.edits import Edits, User
from isolators.errors import ASK_DOCTOR, Failure, Invalid, step
from isolators.security import spelt_out

if TYPE_CHECKING:
    from executor.backends.container import Container
    from executor.images.request import ImageRequest


_PATIENCE = 120.0
_LOG = "runtime.log"
_PREPARING = "prepare the task's filesystem"


class OciBackend(WithCgroups):
    """Makes the container with crun or runc: on an overlay of the image, or with no image on the executor's
    own files."""

    in_user_namespace: ClassVar[bool] = False

    def __init__(self, request: TaskRequest, config: Config, record: TaskRecord) -> None:
        settings = config.runtime
        self._record, self._bundle = record, record.scratch
        self.keepers = (find_init(settings), find_loader()) if request.job.init else ()
        self._streams, self._tty = request.first_streams, request.tty
        # With its state in the bundle, removing the bundle and the cgroups is all of `delete`.
        self.command = [find_runtime(settings), "--root", f"{self._bundle}/runtime", "--log-format", "json"]
        self._devices_to_limit: str | None = None
        self._keeps_root, self._submitter = request.keeps_files, request.submitter

    def find_image(self, request: "ImageRequest") -> Image:
        from executor.images.resolve import resolve_image

        return resolve_image(request)

    def open_root(self, image: Image | None) -> Root:
        if image is None:
            return Root("/")
        rootless = self.in_user_namespace
        return Root(overlay.mount(image.layers, self._bundle, rootless=rootless, is_kept=self._keeps_root))

    @staticmethod
    def attach(loop: Loop, launched: Launched, launcher_pid: int, record: TaskRecord) -> "Container":
        from executor.backends.container import Container

        return Container(loop, launched, launcher_pid, record, launched.cgroups)

    def _call(
        self,
        verb: str,
        *arguments: str,
        stdio: programs.Stdio | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        # The log's path is relative to the bundle: crun takes what comes before a colon for a kind of log.
        command = [*self.command, "--log", _LOG, verb, *arguments, self._record.id]
        result = programs.run(command, _PATIENCE, stdio, cwd=self._bundle, meanwhile=meanwhile)
        if result.status != 0:
            name, errors = os.path.basename(self.command[0]), runtime_errors(f"{self._bundle}/{_LOG}")
            raise Failure(f"{name} cannot {verb} the container: {errors or result}", ASK_DOCTOR)

    def _spec(self, root: str, edits: Edits, first: dict[str, Any]) -> dict[str, Any]:
        cgroups = self._record.cgroups
        with step("make the task's cgroups"):
            visible = cgroups.expose()
        features = HostFeatures(self.keepers, cgroups.runtime_path, visible, cgroups.accounts_swap())
        spec, devices = container_spec(root, edits, first, features), visible.get(f"{TOP}/devices")
        if devices and device_rules.runtime_is_refused(devices):
            self._devices_to_limit = devices
            self.command += device_rules.leave_to_us(spec, self.command[0])
        return spec

    def _seal_runtime(self) -> None:
        """Mounts the runtime's program read-only, which saves time on each call.

        To keep a task from rewriting it through /proc, a runtime starts itself again from a read-only mount.
        It skips that when it is on such a mount already."""
        with suppress(OSError):
            linux.bind(program := self.command[0], program)
            linux.restrict_mount(program, ["ro"])

    def _init_input(self) -> int | None:
        """Returns the descriptor for the init's standard input, if a subclass has one."""
        return None

    def _created(self, init: int) -> None:
        """Lets a subclass act once the container has an init, and before anything of the task's runs."""

    def _init_user(self, user: User) -> User:
        """Returns who the init runs as. That is the task's user, who may then write to /proc/1/fd/1, and who
        gains nothing by getting a program of theirs to run in the init's place."""
        if self._submitter or "SYS_PTRACE" in spelt_out(["ALL"]):
            return user
        # Without that capability, root cannot enter the namespaces of another user's process. The groups
        # stay, because crun 0.17 gives every process the init's.
        return User(groups=user.groups)

    def _create(
        self, *flags: str, stdio: programs.Stdio, meanwhile: Callable[[], None] = lambda: None
    ) -> None:
        self._call(
            "create",
            "--bundle",
            self._bundle,
            "--pid-file",
            f"{self._bundle}/pid",
            *flags,
            stdio=stdio,
            meanwhile=meanwhile,
        )

    def _create_with_init(
        self, root: str, edits: Edits, process: Process, lifeline: int, meanwhile: Callable[[], None]
    ) -> None:
        with open(f"{self._bundle}/config.json", "wb") as file:
            file.write(encoded(self._spec(root, edits, init_spec(self._init_user(process.user)))))
        # The runtime gives the init's streams to its user, and must not do that to the host's /dev/null.
        stdin = self._init_input() or os.memfd_create("unused")
        self._create("--preserve-fds", "1", stdio=(stdin, *self._streams[1:], lifeline), meanwhile=meanwhile)

    def _create_with_command(self, root: str, edits: Edits, process: Process) -> None:
        """Makes a container whose PID 1 will be the task's command, once the supervisor starts it."""
        from executor.backends.stdio import LentStreams

        # The spec and the runtime's copy of it stay in memory, because they hold the job's secrets.
        os.mkdir(in_memory := f"{self._bundle}/runtime")
        linux.mount("tmpfs", in_memory, "tmpfs", options="mode=700")
        os.symlink("runtime/.spec", f"{self._bundle}/config.json")
        if self._tty:
            process = process._replace(env={"TERM": "xterm"} | process.env)
        with open(f"{in_memory}/.spec", "wb") as file:
            file.write(
                encoded(self._spec(root, edits, process_spec(process, edits) | {"terminal": self._tty}))
            )
        # An empty pipe stands in for the host's /dev/null, which the runtime would give to the task's user.
        empty, writer = os.pipe()
        os.close(writer)
        given = [empty if fd is None else fd for fd in self._streams]
        streams = LentStreams(given, process.user.uid, empty)
        try:
            self._create(*(("--console-socket", TERMINAL_SOCKET) if self._tty else ()), stdio=streams.fds)
        finally:
            streams.take_back()

    def _blame(self, failure: Failure, rootfs: Root, process: Process) -> Failure:
        """Returns why the runtime has refused to make a container with the command as its PID 1."""
        from executor.backends.command import check_command

        try:
            check_command(rootfs, process._replace(user=self.owner(process.user)))
        except Invalid as fault:
            # Only the image is in view here, and the command may be in a volume, so both are heard.
            return Invalid(f"{fault.problem} ({failure.problem})", fault.remedy, fault.exit_code)
        return failure

    def start(self, container: ContainerConfig, edits: Edits, process: Process, lifeline: int) -> Launched:
        links: dict[str, str] = {}

        def make_links() -> None:
            with step(_PREPARING):
                overlay.make_links(container.rootfs, links)

        with step(_PREPARING):
            if container.has_image:
                links = overlay.prepare(container.rootfs, edits, process.cwd)
                root = container.rootfs.path
            else:
                root, edits = host.prepare(edits, process.cwd, self._bundle, rootless=self.in_user_namespace)
            edits = replace(edits, mounts=binds.prepare(edits.mounts, self._bundle))
        log.info("starting container %s with %s", self._record.id, self.command[0])
        self._seal_runtime()
        if edits.no_network:
            # crun sets the new network's sysctls through our /proc, which Mesos may have covered.
            with suppress(OSError):
                linux.detach("/proc/sys")
        os.umask(0o022)
        if self.keepers:
            self._create_with_init(root, edits, process, lifeline, make_links)
        else:
            # The runtime looks for the command at once, and that may be one of the links.
            make_links()
            try:
                self._create_with_command(root, edits, process)
            except Failure as failure:
                raise self._blame(failure, container.rootfs, process) from failure
        with open(f"{self._bundle}/pid") as file:
            self._created(init := int(file.read()))
        if not container.has_image:
            binds.reconnect_automounts(init, edits.mounts)
        if self._devices_to_limit:
            with step("limit the task's devices"):
                device_rules.enforce(self._devices_to_limit, edits.devices)
        if self.keepers:
            self._call("start")
        return Launched(
            pid=init,
            name=self._record.id,
            runtime=self.command,
            process=process_spec(process, edits),
            keepers=self.keepers,
            written={"/": f"{self._bundle}/upper"},
            has_own_network=edits.no_network,
            cgroups=self._record.cgroups,
            enters_as_user=self._submitter is not None,
        )
