"""From a request to a started container. This runs in a child of the supervisor, so it may block, be
killed at any point, and change its own namespaces; what it imports is gone when the task runs."""

import os
from collections.abc import Sequence

from executor import policy
from executor.config import CONFIG_FOLDER, Config
from executor.gpu_setup import acquire_gpus
from executor.images.model import Image
from executor.job import argv_of
from executor.launch_messages import Created, Started
from executor.request import TaskRequest
from executor.runtimes import host, overlay
from executor.runtimes.oci import OciRuntime
from executor.runtimes.spec import Process
from executor.supervisor import records
from isolators import linux, programs
from isolators.child import Send
from isolators.container import ContainerConfig, Isolator
from isolators.edits import Limits, Mount, User, merge
from isolators.errors import EXIT_USAGE, Invalid, step
from isolators.filesystem import SANDBOX_PATH, FilesystemIsolator
from isolators.gpu.isolator import GpuIsolator
from isolators.resources import ResourcesIsolator
from isolators.rootfs import Root
from isolators.security import SecurityIsolator
from isolators.users import resolve_user


def _host_path(path: str, request: TaskRequest, config: Config) -> str:
    if request.agent:
        return policy.allowed_host_path(path, request.agent, config.policy, request.state_dir)
    return os.path.realpath(path)


def _image(request: TaskRequest, config: Config, task_id: str) -> Image | None:
    image = None
    if reference := request.job.image:
        from executor.images.resolve import resolve_image

        with records.using(request.state_dir, task_id) as in_use:
            image = resolve_image(
                reference, request.state_dir, lambda path: _host_path(path, request, config)
            )
            in_use += image.stored
    elif request.agent and os.path.isdir(taskfs := f"{request.agent.sandbox}/taskfs"):
        image = Image(layers=[taskfs])
    if request.backend == ("host" if image else "oci"):
        problem = "the host backend takes no image" if image else "the oci backend needs an image"
        raise Invalid(problem, "Leave out --backend, and the right one is chosen.", EXIT_USAGE)
    return image


def _argv(request: TaskRequest, image: Image | None) -> list[str]:
    job = request.job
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


def _sandbox(request: TaskRequest, has_image: bool, user: User) -> Mount | None:
    if request.agent is None:
        return None
    with step("make the task's sandbox"):
        if os.path.islink(path := request.agent.task_sandbox):
            raise Invalid(f"{path} is a link", "Remove it from what Mesos fetches into the sandbox.")
        os.makedirs(path, exist_ok=True)
        os.chown(path, user.uid, user.gid)
    # With no image it covers the Mesos sandbox itself, and so hides the executor's files.
    return Mount(SANDBOX_PATH if has_image else os.path.realpath(request.agent.sandbox), path)


def _container(
    request: TaskRequest,
    config: Config,
    record: records.TaskRecord,
    image: Image | None,
    rootfs: Root,
    user: User,
) -> ContainerConfig:
    job = request.job
    sandbox = _sandbox(request, image is not None, user)
    env = {"PATH": programs.SYSTEM_PATH, "HOME": user.home}
    if image:
        env |= image.config.variables
    elif not request.agent:
        # With no image, a command should mean what it means in the caller's shell.
        env["PATH"] = os.environ.get("PATH") or programs.SYSTEM_PATH
    if sandbox:
        env["MESOS_SANDBOX"] = sandbox.container_path
    enforced = record.cgroups.controllers
    return ContainerConfig(
        rootfs=rootfs,
        has_image=image is not None,
        image_id=image.id if image else None,
        env=env | job.env,
        job_env=job.env,
        volumes=[volume.at(_host_path(volume.host_path, request, config)).mount() for volume in job.volumes],
        sandbox=sandbox,
        private_paths=[request.state_dir, CONFIG_FOLDER, *(request.agent.private if request.agent else ())],
        limits=Limits(
            cpus=job.cpus if "cpu" in enforced else None, memory=job.memory if "memory" in enforced else None
        ),
    )


def _workdir(request: TaskRequest, image: Image | None, container: ContainerConfig) -> str:
    if chosen := request.job.workdir or (image and image.config.working_dir):
        return os.path.join("/", chosen)
    if container.sandbox:
        return container.sandbox.container_path
    return "/" if image else os.getcwd()


def launch(
    request: TaskRequest, config: Config, record: records.TaskRecord, stdio: Sequence[int], send: Send
) -> None:
    job = request.job
    runtime = OciRuntime.find(config.runtime, record.scratch, record.id)
    image = _image(request, config, record.id)
    argv = _argv(request, image)
    with step("make a mount namespace"):
        linux.enter_private_mounts()
    rootfs = Root(overlay.mount(image.layers, record.scratch) if image else "/")
    user = resolve_user(rootfs, job.user or (image.config.user if image else None) or "0")
    container = _container(request, config, record, image, rootfs, user)
    grant = None
    if job.gpus:
        grant = acquire_gpus(request, config.gpu, record.id, rootfs if image else None, container.env)
    isolators: list[Isolator] = [
        FilesystemIsolator(),
        ResourcesIsolator(config.resources),
        SecurityIsolator(config.security),
        GpuIsolator(grant, request.state_dir),
    ]
    by_isolator = {isolator.name: isolator.prepare(container) for isolator in isolators}
    edits = merge(by_isolator)
    process = Process(argv, edits.environment(container.env), _workdir(request, image, container), user)
    if request.dry_run:
        from executor.dry_run import describe

        os.write(stdio[1], describe(process, by_isolator, job.env).encode())
        return
    with step("prepare the task's filesystem"):
        if image:
            overlay.prepare(rootfs, edits, process.cwd)
        root_path = rootfs.path if image else host.prepare(edits, process.cwd, record.scratch)
    pid = runtime.create(root_path, process, edits, record.cgroups, stdio)
    send(Created.of(pid, image.config.stop_signal_number if image else None, grant))
    runtime.start()
    send(Started())
