"""The device nodes that go with a grant. Majors are read from the running kernel at each launch."""

import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from isolators.base import log, programs
from isolators.base.cgroups.host_cgroups import can_open
from isolators.base.rootfs import Root
from isolators.edits import Device
from isolators.errors import Failure
from isolators.gpu.capabilities import COMPUTE, GRAPHICS
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Gpu
from isolators.gpu.settings import GpuSettings

CONTROL = "/dev/nvidiactl"
UVM = "/dev/nvidia-uvm"
_IMEX = "nvidia-caps-imex-channels"
# The module's name in /proc/devices changed with driver 550.40.
_MAIN = ("nvidia", "nvidia-frontend")
_GPU_MAJOR, _CONTROL_MINOR, _MODESET_MINOR = 195, 255, 254


def is_gpu(device: Device) -> bool:
    return device.major == _GPU_MAJOR and device.minor < _MODESET_MINOR


def node_major(path: str) -> int | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return os.major(found.st_rdev) if stat.S_ISCHR(found.st_mode) else None


def _make_as_nvml_would(device: Device) -> None:
    """Makes a GPU's missing node. Otherwise NVML would, and open it in a child that is about another GPU."""
    parameters = kernel.parameters()
    if parameters.get("ModifyDeviceFiles") == "1" and not os.path.exists(device.path):
        owner, group, mode = (int(parameters[f"DeviceFile{key}"]) for key in ("UID", "GID", "Mode"))
        with suppress(OSError):
            os.mknod(device.path, stat.S_IFCHR, os.makedev(device.major, device.minor))
            os.chown(device.path, owner, group)
            os.chmod(device.path, mode)


class Nodes:
    """Finds each node's numbers, and has nvidia-modprobe make those that are missing."""

    def __init__(self, settings: GpuSettings) -> None:
        self._settings = settings
        self._majors = kernel.character_majors()

    def _live_major(self, path: str, modules: Sequence[str]) -> int | None:
        if not any(name in self._majors for name in _MAIN):
            # A sandboxed kernel does not list the driver, and then the node is all there is to go by.
            return node_major(path)
        return next((self._majors[name] for name in modules if name in self._majors), None)

    def _modprobe(self) -> str | None:
        from isolators.gpu.driver.driver_files import Scanner
        from isolators.gpu.driver.host_driver import driver_roots

        for path in driver_roots(self._settings):
            with Root(path) as root:
                folders = [os.path.join(path, name.lstrip("/")) for name in Scanner(root).binary_folders()]
            if found := programs.find_program("nvidia-modprobe", folders):
                return found
        return programs.find_program("nvidia-modprobe")

    def _require(self, path: str, modules: Sequence[str], minor: int, *create: str) -> Device:
        """Returns a device with the kernel's current numbers, or raises if the task could not open it.

        `create` holds the arguments with which nvidia-modprobe loads the module and makes a missing node."""
        major, outcome = self._live_major(path, modules), "nvidia-modprobe is not installed"
        if create and (major is None or node_major(path) is None) and (modprobe := self._modprobe()):
            result = programs.run([modprobe, *create], self._settings.modprobe_timeout)
            log.info("%s", outcome := str(result))
            # Up to driver 570, nvidia-modprobe cannot make an IMEX channel. The container's node is made all
            # the same.
            if _IMEX not in modules:
                result.check(f"create {path}", "Run that command as root, and look in `dmesg` for the cause.")
            self._majors = kernel.character_majors()
            major = self._live_major(path, modules)
        if major is None:
            raise Failure(
                f"{path} is missing, and the kernel has no {modules[0]} device"
                + (f" ({outcome})" if create else ""),
                f"Install nvidia-modprobe, or load the module with `modprobe {modules[0]}`.",
            )
        if (stale := node_major(path)) not in (None, major):
            log.warning(
                "%s has major %s, but the kernel now uses %s, which the task gets", path, stale, major
            )
        elif kernel.is_closed(path) and os.geteuid() != os.stat(path).st_uid:
            raise Failure(f"this user may not open {path}", "Check its mode and group, and the job's cgroup.")
        elif kernel.is_closed(path):
            raise Failure(
                f"the cgroup that gpuexec runs in does not allow {path}",
                "Have the scheduler allow it; a Mesos agent takes --allowed_devices.",
            )
        return Device(path, major, minor)

    def control(self) -> Device:
        return self._require(CONTROL, _MAIN, _CONTROL_MINOR, "-c", str(_CONTROL_MINOR))

    def create_gpu_nodes(self) -> None:
        """Makes the GPUs' missing nodes. Call it before the inventory: NVML skips a GPU with no node."""
        self.control()
        for gpu in kernel.gpus() if len(kernel.node_minors()) < len(kernel.gpu_addresses()) else ():
            if gpu.minor is not None and not gpu.excluded and not os.path.exists(kernel.gpu_node(gpu.minor)):
                try:
                    _make_as_nvml_would(self._gpu(gpu.minor))
                except Failure as failure:
                    log.warning("%s", failure)

    def _gpu(self, minor: int) -> Device:
        return self._require(kernel.gpu_node(minor), _MAIN, minor, "-c", str(minor))

    def mig_capability(self, name: str, proc_file: str) -> Device:
        if (minor := kernel.mig_minors().get(name)) is None:
            raise Failure(
                f"the kernel lists no MIG capability {name}",
                "Check /proc/driver/nvidia-caps/mig-minors; MIG needs driver 450.80.02 or later.",
            )
        source = f"/proc/driver/nvidia/capabilities/{proc_file}"
        return self._require(f"{kernel.MIG_CAPABILITY_NODE}{minor}", ["nvidia-caps"], minor, "-f", source)

    def _mig(self, gpu: Gpu) -> Iterator[Device]:
        for below in kernel.mig_capability_names(gpu):
            yield self.mig_capability(f"gpu{gpu.minor}/{below}", f"gpu{gpu.minor}/mig/{below}")

    def _graphics(self, gpus: Sequence[Gpu], requested: Collection[str]) -> Iterator[Device]:
        """Yields the display and DRM nodes. Headless rendering works without them, so none is required."""
        if "display" in requested:
            try:
                yield self._require("/dev/nvidia-modeset", _MAIN, _MODESET_MINOR, "-m")
            except Failure as failure:
                log.warning("the task gets no display: %s", failure)
        for pci in (gpu.pci for gpu in gpus if gpu.pci and not gpu.mig):
            yield from (node for node in kernel.drm_nodes(pci) if can_open(node.path))

    def _fabric(self, imex_channels: Collection[int]) -> Iterator[Device]:
        if self._settings.nvswitch and (count := kernel.nvswitch_count()):
            for name, minor in (("ctl", _CONTROL_MINOR), *((str(n), n) for n in range(count))):
                path = f"/dev/nvidia-nvswitch{name}"
                yield self._require(path, ["nvidia-nvswitch"], minor, "-s", "-c", str(minor))
        for channel in imex_channels:
            self._settings.check_imex_channel(channel)
            yield self._require(f"/dev/{_IMEX}/channel{channel}", [_IMEX], channel, "-i", f"{channel}:1")

    def _unified_memory(self) -> Iterator[Device]:
        yield (uvm := self._require(UVM, ["nvidia-uvm"], 0, "-u", "-c", "0"))
        if can_open(f"{UVM}-tools"):
            yield Device(f"{UVM}-tools", uvm.major, 1)

    def for_task(
        self,
        gpus: Sequence[Gpu],
        requested: Collection[str],
        imex_channels: Collection[int],
        provided: Collection[str] = (),
    ) -> list[Device]:
        """Returns every device that a task with these GPUs and capabilities gets.

        `provided` are capabilities that the task gets unasked, so it starts even if their nodes are
        missing."""
        devices = [self.control(), *(self._gpu(gpu.minor) for gpu in gpus if gpu.minor is not None)]
        devices += [device for gpu in gpus if gpu.mig for device in self._mig(gpu)]
        if any(name in requested for name in COMPUTE):
            devices += self._unified_memory()
        elif "compute" in provided:
            with suppress(Failure):
                devices += self._unified_memory()
        if any(name in (*requested, *provided) for name in GRAPHICS):
            devices += self._graphics(gpus, requested)
        return list(dict.fromkeys([*devices, *self._fabric(imex_channels)]))
