"""From a request to a started container. This runs in a child of the supervisor, so it may block, be
killed at any point, and change its own namespaces; what it imports is gone when the task runs."""

import os
import signal
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeAlias

from msgspec.structs import replace

from executor.backends.oci.backend import OciRuntime
from executor.backends.oci.spec import Process
from executor.config import CONFIG_FOLDER, Config
from executor.images.model import Image
from executor.job import packing
from executor.job.model import argv_of, is_local_image
from executor.job.request import TaskRequest
from executor.launch import policy
from executor.launch.command import check_command
from executor.launch.gpu_setup import acquire_gpus
from executor.launch.plugins import load_isolators
from executor.state import records
from isolators.base import linux, programs
from isolators.base.child import Send
from isolators.base.rootfs import Root
from isolators.contract import ContainerConfig, Isolator
from isolators.edits import Mount, User, merge
from isolators.errors import EXIT_USAGE, Invalid, blamed_on_the_host, require_root, step
from isolators.filesystem import SANDBOX_PATH, FilesystemIsolator
from isolators.gpu.isolator import GpuIsolator
from isolators.resources import ResourcesIsolator
from isolators.security import SecurityIsolator

if TYPE_CHECKING:
    from executor.backends.docker.backend import DockerRuntime

Runtime: TypeAlias = "OciRuntime | DockerRuntime"


def _host_path(path: str, writable: bool, request: TaskRequest, config: Config, scratch: str) -> str:
    if request.agent:
        return policy.pinned_host_path(path, writable, request.agent, config, request.state_dir, scratch)
    return os.path.realpath(path)


def _image(
    request: TaskRequest, config: Config, record: records.TaskRecord, runtime: Runtime
) -> Image | None:
    job, agent = request.job, request.agent
    taskfs = f"{agent.sandbox}/taskfs" if agent and os.path.isdir(f"{agent.sandbox}/taskfs") else None
    if agent:
        policy.check_job(job, bool(job.image or taskfs), config)
    if request.backend == ("host" if job.image or taskfs else "oci"):
        problem = "the host backend takes no image" if job.image else "the oci backend needs an image"
        raise Invalid(problem, "Leave out --backend, and the right one is chosen.", EXIT_USAGE)
    if not job.image:
        return Image(layers=[taskfs]) if taskfs else None
    from executor.images.request import ImageRequest

    is_pinned = agent and is_local_image(job.image)
    return runtime.find_image(
        ImageRequest(
            reference=job.image,
            state_dir=request.state_dir,
            settings=config.images,
            hold=records.holder(request.state_dir, record.id),
            path=_host_path(job.image, False, request, config, record.scratch) if is_pinned else None,
            pull=job.pull,
            auth=job.registry_auth,
            host_credentials=not agent or policy.matches(job.image, config.policy.host_credentials),
            trusted=not agent,
        )
    )


def _argv(request: TaskRequest, image: Image | None) -> list[str]:
    job = request.job
    if job.processes:
        return argv_of(job.processes[0].command)
    entrypoint, default = (image.config.entrypoint, image.config.cmd) if image else (None, None)
    if job.entrypoint is not None:
        words = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint
        entrypoint, default = [word for word in words if word], None
    argv = [*(entrypoint or ()), *(argv_of(job.command) if job.command else default or ())]
    if not argv or not argv[0]:
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    return argv


def _give_files(sandbox: str, owner: User) -> None:
    """What Mesos has fetched is the executor's user's, and the task must be able to change it."""
    for _, folders, files, fd in os.fwalk(sandbox) if owner.uid != os.geteuid() else ():
        for name in (*folders, *files):
            os.chown(name, owner.uid, owner.gid, dir_fd=fd, follow_symlinks=False)


def _sandbox(request: TaskRequest, record: records.TaskRecord, has_image: bool, user: User) -> Mount | None:
    with step("make the task's sandbox"):
        if os.path.islink(path := record.sandbox):
            raise Invalid(f"{path} is a link", "Remove it from what Mesos fetches into the sandbox.")
        os.makedirs(path, exist_ok=True)
        # Without root there is one id, which is root's here and the task's user's there.
        owner = User() if record.rootless else user
        os.chown(path, owner.uid, owner.gid)
        if request.job.inherit and request.agent:
            _give_files(path, owner)
        packing.write_files(request.job.files, path, owner)
    if has_image or (request.job.files and not request.agent):
        return Mount(request.thermos.sandbox_path if request.thermos else SANDBOX_PATH, path)
    # With no image it covers the Mesos sandbox itself, and so hides the executor's files.
    return Mount(os.path.realpath(request.agent.sandbox), path) if request.agent else None


def _container(
    request: TaskRequest,
    config: Config,
    record: records.TaskRecord,
    image: Image | None,
    rootfs: Root,
    user: User,
) -> ContainerConfig:
    job = request.job
    sandbox = _sandbox(request, record, image is not None, user)
    env = {"PATH": programs.SYSTEM_PATH, "HOME": user.home}
    if image:
        env |= image.config.variables
    elif not request.agent:
        # With no image, a command should mean what it means in the caller's shell.
        env["PATH"] = os.environ.get("PATH") or programs.SYSTEM_PATH
    if sandbox and request.thermos:
        env |= {"HOME": sandbox.container_path, "BASH_ENV": f"{sandbox.container_path}/.thermos_profile"}
    elif sandbox:
        env["MESOS_SANDBOX"] = sandbox.container_path
    job_env = {**request.inherited_env, **job.env}
    volumes = [
        v.at(_host_path(v.host_path, not v.read_only, request, config, record.scratch)) for v in job.volumes
    ]
    return ContainerConfig(
        rootfs=rootfs,
        has_image=image is not None,
        image_id=image.id if image else None,
        env=env | job_env,
        job_env=job_env,
        volumes=[*(volume.mount() for volume in volumes), *(tmpfs.mount() for tmpfs in job.tmpfs)],
        sandbox=sandbox,
        private_paths=[request.state_dir, CONFIG_FOLDER, *(request.agent.private if request.agent else ())],
        user=user,
    )


def _workdir(request: TaskRequest, image: Image | None, container: ContainerConfig) -> str:
    if request.job.files and container.sandbox and not request.job.workdir:
        return container.sandbox.container_path
    if chosen := request.job.workdir or (image and image.config.working_dir):
        return os.path.join("/", chosen)
    if container.sandbox and (request.agent or request.job.processes):
        return container.sandbox.container_path
    return "/" if image else os.getcwd()


def _runtime(request: TaskRequest, config: Config, record: records.TaskRecord) -> Runtime:
    if record.backend == "docker":
        if not request.job.image:
            raise Invalid(
                "the docker backend needs an image", "Give one, or leave out --backend.", EXIT_USAGE
            )
        require_root("use the docker backend", "Use sudo, or leave out --backend.")
        from executor.backends.docker.backend import DockerRuntime

        return DockerRuntime(config, record, request)
    if record.rootless:
        from executor.backends.rootless.backend import RootlessRuntime

        return RootlessRuntime(config, record, request.job)
    return OciRuntime(config.runtime, record)


def _user(
    request: TaskRequest,
    config: Config,
    record: records.TaskRecord,
    runtime: Runtime,
    rootfs: Root,
    image: Image | None,
) -> User:
    chosen = request.job.user or (image.config.user if image else None)
    with blamed_on_the_host() if config.security.user and not chosen else nullcontext():
        account = request.thermos and not record.rootless and request.thermos.user
        user = account or runtime.user(rootfs, image, chosen or config.security.user)
        # Without root the task is the executor's own user, whatever number it sees.
        if request.agent and not record.rootless:
            policy.check_user(user, config)
    return user


def launch(
    request: TaskRequest, config: Config, record: records.TaskRecord, lifeline: int, send: Send
) -> None:
    job = request.job
    runtime = _runtime(request, config, record)
    plugins = load_isolators(config.isolators)
    with step("make a mount namespace"):
        linux.enter_private_mounts()
    image = _image(request, config, record, runtime)
    argv = _argv(request, image)
    rootfs = runtime.open_root(image)
    user = _user(request, config, record, runtime, rootfs, image)
    container = _container(request, config, record, image, rootfs, user)
    grant = None
    if job.gpus:
        grant = acquire_gpus(request, config.gpu, record.id, rootfs if image else None, container.env)
        container = replace(container, gpus=grant.gpus)
    isolators: list[Isolator] = [
        FilesystemIsolator(config.filesystem, job.devices, job.read_only, job.network),
        ResourcesIsolator(
            job.resources(config.resources), record.cgroups.controllers, rootless=record.rootless
        ),
        SecurityIsolator(config.security, job.capabilities),
        GpuIsolator(grant, request.state_dir),
        *plugins,
    ]
    by_isolator = {isolator.name: isolator.prepare(container) for isolator in isolators}
    edits = merge(by_isolator)
    process = Process(argv, edits.environment(container.env), _workdir(request, image, container), user)
    if request.dry_run:
        from executor.launch.dry_run import describe

        os.write(1, describe(process, by_isolator, job.env).encode())
        return
    launched = runtime.start(container, edits, process, lifeline)
    # A later process's program may be one that an earlier process makes.
    if not job.processes or request.thermos:
        with Root(f"/proc/{launched.pid}/root") as mounted:
            # Without root, what is the task's user's shows here as root's.
            check_command(mounted, process._replace(user=User()) if record.rootless else process)
    if image and (stop_signal := image.config.stop_signal_number):
        launched = replace(launched, stop_signal=stop_signal)
    if grant:
        driver = {
            "driver_version": grant.driver.version,
            "driver_volume": grant.driver.path,
            "nvml": grant.driver.nvml,
        }
        launched = replace(launched, gpus=tuple(grant.gpus), devices=tuple(grant.devices), **driver)
    send(launched)
    # The supervisor takes hold of this process's namespaces, and then kills it.
    while True:
        signal.pause()
