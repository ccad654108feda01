"""The OCI hooks in our specs. A runtime runs them on the host, with the container's state as input."""

import os
import sys
from collections.abc import Sequence

import msgspec

from isolators.base import log, process
from isolators.errors import Failure, as_failure

_DRI = "/dev/dri/"
_REWRITE = "Write it again with `gpuexec cdi -o FILE`, and do so at each boot."


class _State(msgspec.Struct):
    id: str
    pid: int
    bundle: str


def _admit(arguments: Sequence[str]) -> None:
    """Completes a container that has a CDI spec's mounts and nodes."""
    from executor.config import load_config
    from executor.integrations import created_container
    from executor.integrations.cdi import GRANT_PREFIX, Origin
    from executor.integrations.engine_containers import EngineContainer
    from executor.integrations.oci_bundle import OciBundle
    from executor.integrations.wanted_gpus import WantedGpus
    from isolators.base.rootfs import Root
    from isolators.gpu.driver import locate

    (state_dir, config_path), version, _ = origin = Origin.from_arguments(arguments)
    config, state = load_config(config_path), msgspec.json.decode(sys.stdin.buffer.read(), type=_State)
    if (loaded := locate.loaded_version(config.gpu)) != version:
        raise Failure(f"the CDI spec is stale: it is for driver {version}, and {loaded} is loaded", _REWRITE)
    bundle = OciBundle(state.bundle, f"{state.bundle}/config.json")
    uuids = [value for name, value in bundle.env.items() if name.startswith(GRANT_PREFIX)]
    if not uuids:
        raise Failure(
            f"the container has no {GRANT_PREFIX}* variable", "Leave those as the CDI spec sets them."
        )
    with Root(bundle.rootfs) as rootfs:
        container = EngineContainer(state.id, rootfs, bundle, config, state_dir)
        grant = container.lease(WantedGpus("the CDI spec", uuids), state.pid, origin.narrowed_to)
        moved = [device.path for device in grant.devices if device not in bundle.devices]
        if not any(device.path.startswith(_DRI) for device in bundle.devices):
            # Their module may have been loaded since the spec was written, and a container can do without.
            moved = [path for path in moved if not path.startswith(_DRI)]
        if moved:
            raise Failure(f"the CDI spec is stale: it lacks {moved[0]} as the kernel now has it", _REWRITE)
        bundle.refuse_other_gpus(grant.devices)
        edits, made = container.edits(grant), {(m.container_path, m.host_path) for m in bundle.mounts}
        mounts = [m for m in edits.mounts if (m.container_path, m.host_path) not in made] + container.write(
            edits
        )
    created_container.add(state.pid, bundle.rootfs, mounts)


def _serve_docker(arguments: Sequence[str]) -> None:
    """Serves `docker run --gpus` for a container that has not come through the wrapper."""
    from executor.config import load_config
    from executor.integrations import created_container, docker_hook, end_waiter
    from executor.integrations.engine_containers import EngineContainer
    from executor.integrations.installation import Installation
    from executor.integrations.oci_bundle import OciBundle
    from isolators.base.cgroups import host_cgroups
    from isolators.base.rootfs import Root
    from isolators.gpu.driver.usual_paths import SHARED_VULKAN_ICD

    state_dir, config_path, *dockers = arguments
    if theirs := docker_hook.nvidias_own():
        os.execv(theirs, [theirs, *dockers])
    if dockers != ["prestart"]:
        raise Failure("this hook is for Docker to call", "Use `docker run --gpus`.")
    state = msgspec.json.decode(sys.stdin.buffer.read(), type=_State)
    bundle = OciBundle(state.bundle, f"{state.bundle}/config.json")
    if bundle.is_served:
        raise Failure("the container asks for GPUs both with --gpus and from the CDI spec", "Use only one.")
    if (wanted := docker_hook.wanted_by(bundle, state.id)) is None:
        return
    if host_cgroups.is_v2() and not bundle.is_privileged:
        raise Failure(
            "on cgroup v2, --gpus needs gpuexec-runtime as the container's runtime",
            "Run `gpuexec gpus --install-docker-hook`, and add what it prints to /etc/docker/daemon.json.",
        )
    installation = Installation.from_hook(state_dir, config_path)
    with Root(bundle.rootfs) as rootfs:
        container = EngineContainer(state.id, rootfs, bundle, load_config(installation.config), state_dir)
        grant = container.lease(wanted, state.pid)
        end_waiter.release_at_end(installation, container.lease_id, state.pid)
        bundle.refuse_other_gpus(grant.devices)
        edits = container.edits(grant)
        # With no variable to choose between them, Vulkan would list each GPU for both of its ICD files.
        edits.files.pop(rootfs.resolved(SHARED_VULKAN_ICD), None)
        edits.mounts += container.write(edits)
    if not bundle.is_privileged:
        created_container.allow(state.pid, state.id, grant.devices)
    created_container.add(state.pid, bundle.rootfs, edits.mounts, grant.devices)


def _release(arguments: Sequence[str]) -> None:
    """Releases the leases of containers that have ended. Any later command would do this too, but a task that
    waits for the GPU should not have to wait for a command."""
    from executor.state.tenants import AccountedLeases

    state_dir, _, *own = arguments
    leases = AccountedLeases(state_dir, is_witness=True)
    for lease in leases.all():
        # A runtime in the foreground is the tenant itself, and outlives its container.
        if lease.task_id in own:
            leases.release(lease.task_id)
        elif lease.tenant:
            leases.release_unless_tenant_lives(lease.task_id)


def main(verb: str, *arguments: str) -> int:
    process.begin()
    try:
        {"admit": _admit, "docker": _serve_docker, "release": _release}[verb](arguments)
    except Exception as error:
        log.error(
            "%s", as_failure(error, "release the container" if verb == "release" else "admit the container")
        )
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
