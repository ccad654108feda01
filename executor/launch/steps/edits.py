"""Asks each isolator what the container needs, and merges the answers. A new isolator is listed here."""

from msgspec.structs import replace

from executor.backends.launched import Process
from executor.launch.steps import Launch
from executor.launch.steps.gpus import VISIBLE
from isolators.contract import Isolator
from isolators.edits import Edits, merge
from isolators.filesystem import NETWORK_FILES, FilesystemIsolator
from isolators.resources import ResourcesIsolator
from isolators.security import SecurityIsolator

UNDONE_BY = ()
"""Isolators only describe. The GPU isolator's caches are the host's, and stay."""

_GPU = "gpu"


def _built_in(launch: Launch) -> list[Isolator]:
    """Returns the built-in isolators, except the one for GPUs."""
    job, config, network = launch.job, launch.config, launch.network
    return [
        FilesystemIsolator(
            config.filesystem,
            job.devices,
            job.read_only,
            job.network,
            () if network else NETWORK_FILES,
            granted=launch.grant.devices if launch.grant else (),
            privileged=job.privileged,
        ),
        *([network] if network else []),
        ResourcesIsolator(
            job.resources(config.resources),
            launch.record.cgroups.controllers,
            rootless=not launch.backend.has_cgroups,
        ),
        SecurityIsolator(
            job.security(config.security),
            job.capabilities,
            job.drop_capabilities,
            host_ipc=job.ipc == "host",
            ambient=launch.request.ambient_capabilities,
            privileged=job.privileged,
        ),
    ]


def _gpu_edits(launch: Launch, others: Edits) -> Edits:
    if launch.grant is None:
        return Edits(env={VISIBLE: "void"})
    # The `gpus` step has imported this already.
    from isolators.gpu.isolator import GpuIsolator

    isolator = GpuIsolator(launch.grant, launch.request.state_dir)
    return isolator.prepare(replace(launch.container, others=others))


def run(launch: Launch) -> None:
    container = launch.container
    by_isolator = {isolator.name: isolator.prepare(container) for isolator in _built_in(launch)}
    # The GPU isolator keeps its name and its place, but is asked last: its files give way to all others.
    by_isolator[_GPU] = Edits()
    for plugin in launch.plugins:
        # A plugin that has a built-in isolator's name works beside that isolator.
        name = f"{plugin.name} plugin" if plugin.name in by_isolator else plugin.name
        by_isolator[name] = plugin.prepare(container)
    by_isolator[_GPU] = _gpu_edits(launch, merge(by_isolator))
    if launch.rdma:
        # This one follows even that, since it must know every device that the task has been given.
        name = launch.rdma.name
        if name in by_isolator:
            by_isolator[f"{name} plugin"] = by_isolator.pop(name)
        by_isolator[name] = launch.rdma.prepare(replace(container, others=merge(by_isolator)))
    # A plugin cannot know an image's links, and must not cover another isolator's mount through a link.
    edits = merge(by_isolator, launch.rootfs.resolved) if launch.plugins else merge(by_isolator)
    launch.by_isolator, launch.edits = by_isolator, edits
    launch.process = Process(launch.argv, edits.environment(container.env), launch.workdir, container.user)
