"""The program that makes Docker accept `--gpus`.

Docker offers GPUs only if it finds NVIDIA's hook on its PATH. It then puts that hook in the spec of each
container that asks for some, and the request in NVIDIA_VISIBLE_DEVICES. Ours has the same name, and stands
aside for NVIDIA's whenever that is installed too.
"""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from executor.integrations.installation import HOOKS_MODULE, Installation
from executor.integrations.oci_bundle import OciBundle
from executor.integrations.runtime_call import DOCKER_HOOK
from executor.integrations.wanted_gpus import WantedGpus, wanted_through_docker
from isolators.base import programs, storage
from isolators.errors import Failure, step

PATH = f"/usr/local/bin/{DOCKER_HOOK}"
_HEAD_SIZE = 8192


class _Request(msgspec.Struct, rename="pascal"):
    driver: str = ""
    count: int = 0


class _HostConfig(msgspec.Struct, rename="pascal"):
    device_requests: list[_Request] | None = None


def is_ours(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return HOOKS_MODULE.encode() in file.read(_HEAD_SIZE)
    return False


def nvidias_own() -> str | None:
    """Returns the path of NVIDIA's own hook, if that is installed."""
    found = (programs.find_program(DOCKER_HOOK, [folder]) for folder in programs.search_path())
    return next((path for path in found if path and not is_ours(path)), None)


def install(installation: Installation) -> None:
    if theirs := nvidias_own() or (os.path.lexists(PATH) and not is_ours(PATH) and PATH):
        raise Failure(
            f"{theirs} is NVIDIA's own hook, which already serves `docker run --gpus`",
            "To have gpuexec serve it, with leases, remove NVIDIA's container toolkit first.",
        )
    argv, env = installation.hook("docker")
    # The hook has dockerd's environment. Its PATH is where NVIDIA's own is looked for.
    command = shlex.join(["/usr/bin/env", *(entry for entry in env if not entry.startswith("PATH=")), *argv])
    script = f'#!/bin/sh\n# Written by `gpuexec gpus --install-docker-hook`.\nexec {command} "$@"\n'
    with step(f"write {PATH}"):
        os.makedirs(os.path.dirname(PATH), exist_ok=True)
        storage.write_atomically(PATH, os.fsencode(script))
        os.chmod(PATH, 0o755)


def _count_asked(container_id: str, mount_sources: Iterable[str]) -> int | None:
    """Returns the N of `--gpus N`, which any free GPUs can meet, or None if the request is no count.

    The spec has it as 0,1,..., just like a list of devices, and Docker answers no question about a
    container that it is starting. But it keeps the request beside the files that it mounts in /etc."""
    for source in (path for path in mount_sources if path.endswith(("/hostname", "/hosts", "/resolv.conf"))):
        path = f"{os.path.dirname(os.path.dirname(source))}/{container_id}/hostconfig.json"
        with suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            requests = msgspec.json.decode(file.read(), type=_HostConfig).device_requests or []
            # Of several requests, Docker lets the last one set the variable.
            counts = [request.count for request in requests if request.driver in ("", "nvidia")]
            return counts[-1] if counts and counts[-1] > 0 else None
    return None


def wanted_by(bundle: OciBundle, container_id: str) -> WantedGpus | None:
    sources = (mount.host_path for mount in bundle.mounts if mount.host_path)
    return wanted_through_docker(bundle.env, _count_asked(container_id, sources))
