"""Finds the host's config and state folder from wherever the agent has started the executor.

In its own root filesystem the executor sees of the host only what its framework has mounted. The operator's
config is written in the host's paths, so that one file serves both deployments, and is translated here.
"""

import os
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from executor.config import CONFIG_FOLDER, Config, chosen_configs, load_config, state_folder
from executor.job.request import PRIVATE_FOLDER
from executor.mesos import wire
from executor.mesos.environment import AgentEnvironment
from isolators.base import linux
from isolators.base.host_view import HOST_ROOT, HostView
from isolators.base.paths import is_within
from isolators.base.storage import read_text
from isolators.errors import Invalid, blamed_on_the_host
from isolators.filesystem import INFINIBAND


class AgentHost(NamedTuple):
    """The config, the state folder and the view of the host that an executor has found on its agent."""

    config: Config
    config_paths: list[str]
    """The config files and folders that were named in place of the usual config."""
    state_dir: str
    view: HostView
    private: list[str]
    """Folders that are mounted for the executor alone."""
    unenforced: dict[str, str]
    """Each of the host's rules that this executor cannot see, with the reason."""


def _share(folder: str, view: HostView) -> bool:
    """Makes the host's folder appear at its own path here, and returns whether it now does.

    Records name that path, so no other will do."""
    if view.has_mounted(folder):
        return os.path.isdir(folder)
    if (source := view.reach(folder)) != folder and os.path.isdir(source):
        # Mesos has given this container a mount namespace, so the mount goes with it.
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            linux.bind(source, folder)
            return True
    return False


def _host_lacks(path: str, view: HostView) -> bool:
    """Whether the host is seen to have nothing at this path. It is False where the executor cannot tell."""
    if (here := view.elsewhere(path)) is None:
        return False
    try:
        os.lstat(here)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _driver_root(configured: str | None, view: HostView) -> str | None:
    if configured:
        # Where that root is out of reach, the volume that Mesos has mounted is all that there is.
        return root if view.has_mounted(root := view.reach(configured)) else None
    # Mesos's own copy of the driver is incomplete, and is stale after an upgrade, so the host's is preferred.
    return view.elsewhere("/")


def _translated(config: Config, view: HostView) -> Config:
    gpu, files, store = config.gpu, config.filesystem, config.images.shared_store
    paths = (entry.partition(":") for entry in config.policy.host_paths)
    return replace(
        config,
        gpu=replace(
            gpu,
            driver_root=_driver_root(gpu.driver_root, view),
            driver_volume=gpu.driver_volume and view.reach(gpu.driver_volume),
        ),
        images=replace(config.images, shared_store=store and view.reach(store, follows_links=False)),
        filesystem=replace(files, volumes=tuple(v.at(view.reach(v.host_path)) for v in files.volumes)),
        policy=replace(
            config.policy, host_paths=tuple(view.reach(path) + colon + mode for path, colon, mode in paths)
        ),
    )


def _is_usable(state_dir: str) -> bool:
    """Whether the executor may use the state folder. Without root it must own one that was named for it."""
    if os.geteuid() == 0:
        return True
    with suppress(OSError):
        if os.environ.get("GPUEXEC_STATE_DIR"):
            os.makedirs(state_dir, 0o700, exist_ok=True)
            return os.stat(state_dir).st_uid == os.geteuid()
    return False


def _check_rootless_can_mount_proc(view: HostView) -> None:
    """Refuses an executor without root whose task could not be given a /proc.

    The kernel lets a user namespace mount a /proc only where another is in full view already."""
    is_covered = os.geteuid() != 0 and " /proc/sys " in read_text("/proc/self/mountinfo")
    if is_covered and not view.elsewhere("/proc"):
        raise Invalid(
            "the executor is not root, and Mesos has covered parts of its /proc, so its task can have none",
            f"Give the executor the host's / as a writable volume at {HOST_ROOT}, or run it as root.",
        )


def find_host(
    env: AgentEnvironment, executor: wire.ExecutorInfo, config_flags: list[str], role: str | None
) -> AgentHost:
    mounted = {v.container_path: v.path_on_host for v in executor.volumes if v.container_path.startswith("/")}
    view = HostView(mounted | {env.sandbox: None} if env.has_own_rootfs else {})
    state_dir, unenforced = state_folder(), {}
    knows_policy = not env.has_own_rootfs or _share(CONFIG_FOLDER, view) or _host_lacks(CONFIG_FOLDER, view)
    paths = [path if os.path.exists(path) else view.reach(path) for path in chosen_configs(config_flags)]
    if not knows_policy and not any(view.has_mounted(p) and not is_within(p, env.sandbox) for p in paths):
        unenforced["policy"] = f"the host's {CONFIG_FOLDER} is not shared with the executor"
    with blamed_on_the_host():
        config = load_config(paths, role)
    if not (_share(state_dir, view) if env.has_own_rootfs else True) or not _is_usable(state_dir):
        why = f"the host's {state_dir} is not shared with the executor"
        unenforced |= dict.fromkeys(("leases", "quarantine"), why)
        state_dir = f"{env.sandbox}/{PRIVATE_FOLDER}/state"
    if os.geteuid() != 0:
        unenforced |= dict.fromkeys(("leases", "quarantine"), "the executor is not root")
    private = [state_dir, CONFIG_FOLDER]
    if env.has_own_rootfs:
        _check_rootless_can_mount_proc(view)
        if config.filesystem.devices or config.policy.devices or os.path.isdir(view.reach(INFINIBAND)):
            from executor.mesos.host_nodes import bring_nodes

            bring_nodes(config, view)
        # A volume that only happens to hold the driver is still passed on to the task, unless it is
        # HOST_ROOT.
        named_root = config.gpu.driver_root and _driver_root(config.gpu.driver_root, view)
        private += [root for root in (HOST_ROOT, named_root) if root and root != "/"]
        config = _translated(config, view)
    return AgentHost(config, list(map(os.path.abspath, paths)), state_dir, view, private, unenforced)
