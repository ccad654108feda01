"""This host's GPUs as a Container Device Interface spec.

A spec is written before any image is known. So what depends on the image or on the moment, the loader's
files, the checks and the lease, is left to a hook.
"""

import os
import shlex
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from executor.backends.oci.spec import mount_spec
from executor.config import STATE_FOLDER, load_config
from executor.integrations.cdi_files import KIND, CdiDevice, CdiMount, ContainerEdits, DeviceNode, Hook, Spec
from executor.integrations.engine_containers import edits_for
from executor.integrations.installation import HOOKS_MODULE, Installation
from executor.launch.gpu_setup import GpuSetup
from isolators import edits
from isolators.base.rootfs import Root
from isolators.errors import Failure
from isolators.gpu import allocator, capabilities
from isolators.gpu.model import Gpu
from isolators.gpu.requirements import Needs

# The last that Podman 4.3 reads, and the first in which a name may start with a digit.
_VERSION = "0.5.0"
_UNNARROWED = "usual"
GRANT_PREFIX = "GPUEXEC_CDI_GPU_"
"""Starts the name of each variable that grants a GPU. Engines let one device's variable replace another's, so
each GPU has its own."""


class Origin(NamedTuple):
    """What a spec was made from. Its hook's arguments record this."""

    installation: Installation
    driver_version: str
    capabilities: str

    @property
    def narrowed_to(self) -> str:
        """The driver capabilities that the spec is narrowed to, or an empty string if it is not narrowed. In
        a spec that the first release wrote, no capabilities meant compute and utility."""
        return "" if self.capabilities == _UNNARROWED else self.capabilities or "compute,utility"

    @classmethod
    def from_arguments(cls, arguments: Sequence[str]) -> "Origin":
        state_dir, config, version, requested = arguments
        return cls(Installation.from_hook(state_dir, config), version, requested)

    @classmethod
    def of(cls, spec: Spec) -> "Origin":
        arguments = next(hook.args for hook in spec.container_edits.hooks if HOOKS_MODULE in hook.args)
        try:
            return cls.from_arguments(arguments[arguments.index(HOOKS_MODULE) + 2 :])
        except ValueError as error:
            raise Failure("a CDI spec's hook has been changed", "Run `gpuexec cdi -o FILE`.") from error


def _nodes(devices: Iterable[edits.Device]) -> tuple[DeviceNode, ...]:
    return tuple(DeviceNode(device.path, "c", device.major, device.minor, "rw") for device in devices)


def _mount(mount: edits.Mount) -> CdiMount:
    oci = mount_spec(mount)
    return CdiMount(oci["source"], oci["destination"], oci["type"], tuple(oci["options"]))


def _hook(stage: str, argv: list[str], env: list[str]) -> Hook:
    return Hook(stage, argv[0], tuple(argv), tuple(env))


def generate(installation: Installation, requested: str) -> Spec:
    """Makes this host's spec. A faulty GPU is listed too: the hook refuses it, so a quarantine does not make
    the spec stale."""
    settings, state_dir = load_config(installation.config).gpu, installation.state_dir
    asked = {capabilities.VARIABLE: requested}
    setup = GpuSetup(settings, state_dir, None, asked, Needs(), nullcontext([]), narrowed=bool(requested))
    leasable = allocator.leasable_gpus(setup.found.gpus, settings.leasable)
    if not (gpus := [gpu for gpu in leasable if gpu.uuid and not gpu.mig_enabled]):
        raise Failure("this host has no GPU to put in a spec", "See `gpuexec gpus`, and gpu.leasable.")
    with tempfile.TemporaryDirectory() as empty, Root(empty) as no_image:
        common = edits_for(setup.grant_of([]), no_image, state_dir, {})

    def device(name: str, members: list[Gpu]) -> CdiDevice:
        own = [node for node in setup.grant_of(members).devices if node not in common.devices]
        env = tuple(f"{GRANT_PREFIX}{gpu.label.replace(':', '_')}={gpu.uuid}" for gpu in members)
        return CdiDevice(name, ContainerEdits(env, _nodes(own)))

    devices = [device(name, [gpu]) for gpu in gpus for name in (gpu.label, gpu.uuid)]
    devices.append(device("all", [gpu for gpu in gpus if not gpu.mig] or gpus[:1]))
    hooks = (
        # Unlike createContainer, this stage runs in the host's namespaces and not in the image's folder.
        _hook("createRuntime", *installation.hook("admit", setup.driver.version, requested or _UNNARROWED)),
        _hook("poststop", *installation.hook("release")),
    )
    # `void` keeps a wrapper, ours or NVIDIA's, from adding GPUs of its own.
    env = tuple(
        f"{name}={value}" for name, value in (common.env | {"NVIDIA_VISIBLE_DEVICES": "void"}).items()
    )
    shared = ContainerEdits(env, _nodes(common.devices), tuple(map(_mount, common.mounts)), hooks)
    return Spec(_VERSION, KIND, tuple(devices), shared)


def devices_of(spec: Spec) -> list[edits.Device]:
    parts = spec.container_edits, *(device.container_edits for device in spec.devices)
    return [edits.Device(node.path, node.major, node.minor) for part in parts for node in part.device_nodes]


def why_stale(spec: Spec) -> str | None:
    """Says why an installed spec no longer fits this host, or returns None if it does."""
    origin, old = Origin.of(spec), spec.container_edits
    fresh = generate(origin.installation, origin.narrowed_to)
    if (loaded := Origin.of(fresh).driver_version) != origin.driver_version:
        return f"it is for driver {origin.driver_version}, and {loaded} is loaded"
    for path in (*(mount.host_path for mount in old.mounts), *(hook.path for hook in old.hooks)):
        if not os.path.exists(path):
            return f"{path} is gone"
    if (fresh.devices, fresh.container_edits.device_nodes) != (spec.devices, old.device_nodes):
        return "the GPUs or their device numbers have changed"
    # A spec of the first release also mounts the driver's programs one by one, which does no harm.
    if not set(fresh.container_edits.mounts) <= set(old.mounts):
        return "a launch would now mount other driver files"
    return None


def command_for(spec: Spec, path: str) -> str:
    """Returns the command that would write that spec again."""
    (state_dir, config), _, requested = Origin.of(spec)
    words = ["env", f"GPUEXEC_STATE_DIR={state_dir}"] if state_dir != STATE_FOLDER else []
    words += ["gpuexec", "cdi", "-o", path]
    words += (word for layer in config for word in ("--config", layer))
    return shlex.join(words + (["--capabilities", requested] if requested not in ("", _UNNARROWED) else []))
