"""Finds the ways by which NVIDIA's container tools would give a container a GPU that is leased."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from executor.integrations import cdi_files, docker_hook
from isolators.base import programs
from isolators.base.storage import read_text

_DAEMON_JSON = "/etc/docker/daemon.json"
_CDI_HOOK = "nvidia-cdi-hook"
# From this version, Docker serves --gpus from a CDI spec wherever it finds that program.
_DOCKER_PREFERS_CDI = (29, 2)
_ANSWER_SECONDS = 10.0
_USE_THE_WRAPPER = f"merge what `gpuexec gpus --docker-config` prints into {_DAEMON_JSON}, and restart Docker"


class Bypass(NamedTuple):
    """One way past the leases."""

    problem: str
    remedy: str
    defeats_us: bool
    """Whether it defeats something that the operator has set up to make containers take leases."""


class _Runtime(msgspec.Struct):
    path: str = ""


class _DaemonConfig(msgspec.Struct, rename="kebab"):
    default_runtime: str = ""
    runtimes: dict[str, _Runtime] = {}


def _docker_uses_the_wrapper() -> bool:
    with suppress(ValueError, RecursionError):
        config = msgspec.json.decode(read_text(_DAEMON_JSON), type=_DaemonConfig)
        default = config.runtimes.get(config.default_runtime, _Runtime())
        return os.path.basename(default.path) == "gpuexec-runtime"
    return False


def _docker_prefers_cdi() -> bool:
    if not (programs.find_program(_CDI_HOOK) and (daemon := programs.find_program("dockerd"))):
        return False
    version = re.search(r"(\d+)\.(\d+)", programs.run([daemon, "--version"], _ANSWER_SECONDS).output)
    return version is not None and (int(version[1]), int(version[2])) >= _DOCKER_PREFERS_CDI


def find(*, has_own_spec: bool) -> Iterator[Bypass]:
    """Yields each bypass on this host. `has_own_spec` says whether gpuexec has written a CDI spec."""
    has_hook, is_wrapped = docker_hook.is_ours(docker_hook.PATH), _docker_uses_the_wrapper()
    for path in cdi_files.of_others():
        yield Bypass(
            f"{path} offers {cdi_files.KIND} with no lease, so a container that does not run under "
            "gpuexec-runtime can get a GPU that is held",
            "Run `systemctl mask --now nvidia-cdi-refresh.path nvidia-cdi-refresh.service`, since that "
            f"writes it at each boot, and `rm {path}`. Then have `gpuexec cdi -o /etc/cdi/gpuexec.json` "
            "offer the GPUs.",
            defeats_us=has_own_spec or (has_hook and not is_wrapped),
        )
    if has_hook and (theirs := docker_hook.nvidias_own()):
        yield Bypass(
            f"`docker run --gpus` is served by NVIDIA's {theirs}, which takes no lease",
            f"Remove NVIDIA's container toolkit, or else remove {docker_hook.PATH} and do without leases.",
            defeats_us=True,
        )
    elif has_hook and not (has_own_spec or is_wrapped) and _docker_prefers_cdi():
        yield Bypass(
            f"Docker finds {_CDI_HOOK}, and so serves --gpus from a CDI spec in place of gpuexec's hook",
            f"Run `gpuexec cdi -o /etc/cdi/gpuexec.json` at each boot, or {_USE_THE_WRAPPER}.",
            defeats_us=True,
        )
