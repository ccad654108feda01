"""The OCI hooks in our specs. A runtime runs them on the host, with the container's state as input."""

import sys
from collections.abc import Sequence

import msgspec

from isolators.base import log, process
from isolators.errors import Failure, as_failure

_REWRITE = "Write it again with `gpuexec cdi -o FILE`, and do so at each boot."


class _State(msgspec.Struct):
    id: str
    pid: int
    bundle: str


def _admit(arguments: Sequence[str]) -> None:
    """Completes a container that has a CDI spec's mounts and nodes."""
    from executor.config import load_config
    from executor.integrations.asks import Ask
    from executor.integrations.cdi import GRANT_PREFIX, Origin
    from executor.integrations.guests import Guest
    from executor.integrations.oci_bundle import Bundle
    from isolators.base.rootfs import Root
    from isolators.gpu import capabilities, locate

    (state_dir, config_path), version, requested = Origin.from_arguments(arguments)
    config, state = load_config(config_path), msgspec.json.decode(sys.stdin.buffer.read(), type=_State)
    if (loaded := locate.loaded_version(config.gpu)) != version:
        raise Failure(f"the CDI spec is stale: it is for driver {version}, and {loaded} is loaded", _REWRITE)
    bundle = Bundle(state.bundle, f"{state.bundle}/config.json")
    uuids = [value for name, value in bundle.env.items() if name.startswith(GRANT_PREFIX)]
    if not uuids:
        raise Failure(
            f"the container has no {GRANT_PREFIX}* variable", "Leave those as the CDI spec sets them."
        )
    with Root(bundle.rootfs) as rootfs:
        guest = Guest(state.id, rootfs, {**bundle.env, capabilities.VARIABLE: requested}, config, state_dir)
        grant = guest.lease(Ask("the CDI spec", uuids), state.pid)
        if moved := [device.path for device in grant.devices if device not in bundle.devices]:
            raise Failure(f"the CDI spec is stale: it lacks {moved[0]} as the kernel now has it", _REWRITE)
        bundle.refuse_other_gpus(grant.devices)
        guest.prepare(grant)


def _release(arguments: Sequence[str]) -> None:
    """Any later command would do this too, but a task that waits for the GPU should not have to."""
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
        {"admit": _admit, "release": _release}[verb](arguments)
    except Exception as error:
        log.error("%s", as_failure(error, f"{verb} the container"))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
