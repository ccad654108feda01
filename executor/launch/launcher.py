"""From a request to a started container: image, user, files, GPUs, isolators, start.

This runs in a child of the supervisor, so it may block, be killed at any point, and change its own
namespaces. What it imports is gone when the task runs.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import msgspec
from msgspec.structs import replace

from executor.backends.choice import backend_of
from executor.backends.command import check_command
from executor.backends.contract import Backend
from executor.backends.launched import Launched, Process
from executor.config import CONFIG_FOLDER, Config
from executor.images.model import Image
from executor.job import packing
from executor.job.keys.program import CODE_FOLDER, argv_of, is_local_image
from executor.job.keys.supervision import DockerCheck, signal_named
from executor.job.request import TaskRequest
from executor.job.sweeps import VARIABLE_PREFIX
from executor.launch import gpu_allocation, policy
from executor.launch.own_folders import OwnFolders
from executor.launch.plugins import load_isolators
from executor.results import written
from executor.state import records
from isolators.base import linux, log, programs
from isolators.base.child import Send
from isolators.base.paths import is_within
from isolators.base.rootfs import Root
from isolators.base.users import resolve_group
from isolators.contract import ContainerConfig, Isolator
from isolators.edits import Edits, Mount, User, merge
from isolators.errors import EXIT_USAGE, Invalid, blamed_on_the_host, step
from isolators.filesystem import NETWORK_FILES, FilesystemIsolator
from isolators.resources import SHM, ResourcesIsolator
from isolators.security import SecurityIsolator


def launch(
    request: TaskRequest,
    config: Config,
    record: records.TaskRecord,
    lifeline: int,
    keepsake: int | None,
    send: Send,
) -> None:
    job = request.job
    backend = backend_of(record)(request, config, record)
    plugins = load_isolators(config.isolators)
    with step("make a mount namespace"):
        linux.enter_private_mounts()
    image = _image(request, config, record, backend)
    argv = [*(image.wrapper if image else ()), *_argv(request, image)]
    rootfs = backend.open_root(image)
    user = _user(request, config, backend, rootfs, image)
    _fill_sandbox(request, config, record, backend.owner(user))
    container = _container(request, config, record, image, rootfs, user, backend.owner(user))
    writable_path = partial(_host_path, writable=True, request=request, config=config, scratch=record.scratch)
    own_folders = OwnFolders(request, record, backend.owner(user), writable_path)
    # This comes before the lease, so that a task has no GPU while it waits for its resume folder.
    container = own_folders.added_to(container)
    network = _network(request, config, image)
    allocation = gpu_allocation.allocate(request, config, container)
    container = allocation.shown_in(container)
    resources, rootless = job.resources(config.resources), not backend.has_cgroups
    isolators: list[Isolator] = [
        FilesystemIsolator(
            config.filesystem, job.devices, job.read_only, job.network, () if network else NETWORK_FILES
        ),
        *network,
        ResourcesIsolator(resources, record.cgroups.controllers, rootless=rootless),
        SecurityIsolator(
            job.security(config.security),
            job.capabilities,
            job.drop_capabilities,
            host_ipc=job.ipc == "host",
            ambient=request.ambient_capabilities,
        ),
    ]
    by_isolator = {isolator.name: isolator.prepare(container) for isolator in isolators}
    by_isolator[allocation.isolator.name] = Edits()
    for plugin in plugins:
        # One that has a built-in isolator's name works beside that one.
        by_isolator[plugin.name + " plugin" * (plugin.name in by_isolator)] = plugin.prepare(container)
    # It comes last, because the driver's files give way to everyone else's.
    others = merge(by_isolator)
    by_isolator[allocation.isolator.name] = allocation.isolator.prepare(replace(container, others=others))
    # A plugin cannot know an image's links, and must not cover another's mount through one.
    edits = merge(by_isolator, rootfs.resolved) if plugins else merge(by_isolator)
    process = Process(argv, edits.environment(container.env), _workdir(request, image), container.user)
    if request.dry_run:
        from executor.launch.dry_run import describe

        os.write(1, describe(process, by_isolator, job.env).encode())
        return
    launched = allocation.reported_in(backend.start(container, edits, process, lifeline))
    own_folders.hand_over(launched.pid, keepsake)
    if request.checks_command:
        with Root(f"/proc/{launched.pid}/root") as mounted:
            check_command(mounted, process._replace(user=backend.owner(user)))
    if edits.forwards is not None:
        from executor.launch import router

        router_pid = router.start(launched.pid, edits.forwards, record.scratch, lifeline)
        launched = replace(launched, router=router_pid, forwards=edits.forwards)
    launched = _with_writes_noted(launched, edits, request, config, record)
    stop_signal = signal_named(job.stop_signal).value if job.stop_signal else None
    send(
        replace(
            launched,
            stop_signal=stop_signal or (image and image.config.stop_signal_number) or launched.stop_signal,
            docker_check=_docker_check(request, image),
            unenforced_limits=tuple(resources.unenforced(record.cgroups.controllers, rootless=rootless)),
        )
    )
    # The supervisor takes hold of this process's namespaces, and then kills it.
    while True:
        signal.pause()


def _with_writes_noted(
    launched: Launched, edits: Edits, request: TaskRequest, config: Config, record: records.TaskRecord
) -> Launched:
    """Adds the volumes that end with the task to the folders that take its writes."""
    own = f"{record.scratch}/{records.VOLUMES_FOLDER}"
    volumes = {
        m.container_path: m.host_path for m in edits.mounts if m.host_path and is_within(m.host_path, own)
    }
    launched, job = replace(launched, written=launched.written | volumes), request.job
    if request.keeps_files:
        settings = job.logs or config.logs, *(process.logs for process in job.processes)
        is_shown = not request.is_detached and all(each.destination != "file" for each in settings if each)
        with step("note what the task starts with"):
            written.note(request, record, launched.written, shows_logs=is_shown)
    return launched


def _host_path(path: str, writable: bool, request: TaskRequest, config: Config, scratch: str) -> str:
    if request.confinement:
        return policy.pinned_host_path(
            path, writable, request.confinement, config, request.state_dir, scratch
        )
    return os.path.realpath(path)


def _permit_mount(request: TaskRequest, config: Config, scratch: str) -> AbstractContextManager[str]:
    from executor.launch.mount_policy import permitted

    assert request.confinement and request.job.image
    return permitted(request.job.image, request.confinement, config, request.state_dir, scratch)


def _image(
    request: TaskRequest, config: Config, record: records.TaskRecord, backend: Backend
) -> Image | None:
    job, trusted = request.job, request.confinement is None
    if not trusted:
        policy.check_job(job, request.has_image, config)
    if not job.image:
        return Image(layers=[request.rootfs]) if request.rootfs else None
    from executor.images.request import ImageRequest

    is_pinned = not trusted and is_local_image(job.image)
    return backend.find_image(
        ImageRequest(
            reference=job.image,
            state_dir=request.state_dir,
            settings=config.images,
            hold=records.holder(request.state_dir, record.id),
            path=_host_path(job.image, False, request, config, record.scratch) if is_pinned else None,
            pull=job.pull,
            auth=job.registry_auth,
            host_credentials=trusted or policy.matches(job.image, config.policy.host_credentials),
            trusted=trusted,
            scratch=record.scratch,
            permit_mount=None if trusted else partial(_permit_mount, request, config, record.scratch),
        )
    )


def _network(request: TaskRequest, config: Config, image: Image | None) -> list[Isolator]:
    """Empty for a task that takes the host's network as it is, or none."""
    job = request.job
    network = job.network_under(config.filesystem.network)
    if network != "private" and not job.has_own_names and not (network == "none" and job.publish):
        return []
    from executor.launch.network import NetworkIsolator

    return [NetworkIsolator(request, network, image)]


def _docker_check(request: TaskRequest, image: Image | None) -> DockerCheck | None:
    check = request.docker_check
    if check and image and image.config.healthcheck:
        try:
            return check.over(msgspec.convert(image.config.healthcheck, DockerCheck))
        except msgspec.ValidationError as error:
            log.warning("the image's HEALTHCHECK is not run: %s", error)
    return check


def _argv(request: TaskRequest, image: Image | None) -> list[str]:
    job = request.job
    if job.processes:
        return argv_of(job.processes[0].command)
    entrypoint, default = (image.config.entrypoint, image.config.cmd) if image else (None, None)
    if job.entrypoint is not None:
        words = [job.entrypoint] if isinstance(job.entrypoint, str) else job.entrypoint
        entrypoint, default = [word for word in words if word], None
    elif entrypoint and job.command and any(name.startswith(VARIABLE_PREFIX) for name in job.env):
        from executor.job.shell_commands import check_image_entrypoint

        check_image_entrypoint(entrypoint, argv_of(job.command), job.env)
    argv = [*(entrypoint or ()), *(argv_of(job.command) if job.command else default or ())]
    if not argv or not argv[0]:
        raise Invalid(
            "there is no command to run", "Give one after --, or as `command` in the job.", EXIT_USAGE
        )
    return argv


def _with_groups(user: User, names: Sequence[str], rootfs: Root) -> User:
    if not user.groups:
        log.warning("without root no group can be added; the task has your own, and owns the image's files")
        return user
    return replace(user, groups=tuple(sorted({*user.groups, *(resolve_group(rootfs, n) for n in names)})))


def _user(request: TaskRequest, config: Config, backend: Backend, rootfs: Root, image: Image | None) -> User:
    chosen = request.job.user or (image.config.user if image else None)
    with blamed_on_the_host() if config.security.user and not chosen else nullcontext():
        user = request.account or backend.user(rootfs, image, chosen or config.security.user)
        if groups := request.job.groups:
            user = _with_groups(user, groups, rootfs)
        if request.confinement and request.confinement.checks_user:
            policy.check_user(user, config)
    return user


def _give_files(sandbox: str, owner: User) -> None:
    """What Mesos has fetched is the executor's user's, and the task must be able to change it."""
    for _, folders, files, fd in os.fwalk(sandbox) if owner.uid != os.geteuid() else ():
        for name in (*folders, *files):
            os.chown(name, owner.uid, owner.gid, dir_fd=fd, follow_symlinks=False)


def _code_image(reference: str, request: TaskRequest, config: Config, record: records.TaskRecord) -> Image:
    """It goes in our own store whatever the backend, so an agent fetches it once for a whole sweep."""
    from executor.images.reference import Reference
    from executor.images.request import ImageRequest
    from executor.images.resolve import resolve_image

    job, trusted = request.job, request.confinement is None
    if is_local_image(reference):
        raise Invalid("`code.image` is a path", "Name an image in a registry, or use `code.archive`.")
    if not trusted:
        policy.check_registry(reference, config)
    own = job.image and not is_local_image(job.image) and Reference.parse(job.image).registry
    return resolve_image(
        ImageRequest(
            reference=reference,
            state_dir=request.state_dir,
            settings=config.images,
            hold=records.holder(request.state_dir, record.id),
            pull="missing",
            auth=job.registry_auth if own == Reference.parse(reference).registry else None,
            host_credentials=trusted or policy.matches(reference, config.policy.host_credentials),
            trusted=trusted,
        )
    )


def _fill_sandbox(request: TaskRequest, config: Config, record: records.TaskRecord, owner: User) -> None:
    path = record.sandbox
    with step("make the task's sandbox"):
        if os.path.islink(path):
            raise Invalid(f"{path} is a link", "Remove it from what Mesos fetches into the sandbox.")
        os.makedirs(path, exist_ok=True)
        os.chown(path, owner.uid, owner.gid)
        if request.job.inherit:
            _give_files(path, owner)
        if code := request.job.project:
            from executor.launch.code import deliver

            deliver(
                code,
                path := f"{path}/{CODE_FOLDER}",
                owner,
                scratch=record.scratch,
                is_trusted=request.confinement is None,
                host_path=lambda file: _host_path(file, False, request, config, record.scratch),
                pull=lambda reference: _code_image(reference, request, config, record),
            )
        packing.write_files(request.job.files, path, owner)


def _container(
    request: TaskRequest,
    config: Config,
    record: records.TaskRecord,
    image: Image | None,
    rootfs: Root,
    user: User,
    owner: User,
) -> ContainerConfig:
    job = request.job
    env = {"PATH": programs.SYSTEM_PATH, "HOME": user.home}
    if image:
        env |= {"HOSTNAME": job.hostname or os.uname().nodename} | image.config.variables
    mounts = list(map(job.resources(config.resources).mount_of, job.tmpfs))
    wants_home = job.user and user.uid and "HOME" not in (*request.base_env, *job.env)
    if job.volumes or wants_home or (image and image.config.volumes):
        from executor.launch.volumes import TaskVolumes

        host_path = partial(_host_path, request=request, config=config, scratch=record.scratch)
        volumes = TaskVolumes(request, config, record, rootfs, owner, host_path)
        mounts[:0] = volumes.mounts(image)
        if wants_home and (home := volumes.home(env["HOME"], user)):
            mounts.append(home)
            env["HOME"], user = home.container_path, replace(user, home=home.container_path)
    if job.ipc == "host" and all(mount.container_path != SHM for mount in mounts):
        mounts.append(Mount(SHM, os.path.realpath(SHM), options=("nosuid", "nodev")))
    return ContainerConfig(
        rootfs=rootfs,
        has_image=image is not None,
        image_id=image.id if image else None,
        env={**env, **request.base_env, **job.env, **job.gpus.variables},
        job_env=job.env,
        volumes=mounts,
        sandbox=Mount(request.sandbox_path, record.sandbox) if request.sandbox_path else None,
        private_paths=[request.state_dir, CONFIG_FOLDER, *request.private_paths],
        user=user,
    )


def _workdir(request: TaskRequest, image: Image | None) -> str:
    job, sandbox = request.job, request.sandbox_path
    if (job.files or job.code) and sandbox and not job.workdir:
        return f"{sandbox}/{CODE_FOLDER}" if job.code else sandbox
    if chosen := job.workdir or (image and image.config.working_dir):
        return os.path.join("/", chosen)
    if sandbox and request.starts_in_sandbox:
        return sandbox
    return "/" if image else os.getcwd()
