"""Checks whether this host can run tasks. Each finding comes with its remedy."""

import os
import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from executor.backends.choice import backend_named
from executor.backends.oci.installed import find_init, find_runtime
from executor.config import Config
from executor.doctor import fabric, network, restrictions, scheduler, shared_store
from executor.doctor.findings import Finding, attempt, fault
from executor.integrations import bypasses, cdi, cdi_files
from executor.job.model import Job
from executor.packaging import launcher_dir
from executor.results.retention import ended_tasks
from executor.results.tally import Tally
from executor.supervisor.local_run import LocalRun, local_request
from isolators.base import programs
from isolators.base.cgroups import host_cgroups, placement
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.units import Size
from isolators.errors import ASK_DOCTOR, Failure
from isolators.gpu import allocator, capabilities, devices, grant
from isolators.gpu.driver import host_driver, locate
from isolators.gpu.inventory import kernel
from isolators.gpu.model import Inventory
from isolators.resources import can_set, inherited_limit


class Doctor:
    """Runs the checks of this host in order, and reports what each one finds."""

    def __init__(self, config: Config, state_dir: str) -> None:
        self._config, self._state_dir = config, state_dir
        self._version: str | None = None
        self.driver: locate.Driver | None = None
        self.inventory: Inventory | None = None

    def examine(self, *, starts_a_container: bool = True) -> list[Finding]:
        """Runs every check whose prerequisites have passed, and sets `driver` and `inventory`."""
        findings = attempt("module", self._module)
        # Every later check would only fail for the same reason.
        if missing_calls := attempt("kernel", restrictions.system_calls):
            return findings + missing_calls
        if self._version:
            findings += attempt("nodes", self._nodes) + attempt("libraries", self._libraries)
            findings += attempt("volume", self._volume)
        if self.driver:
            findings += attempt("gpus", self._gpus) + attempt("fabric", self._fabric)
            findings += attempt("cdi", self._cdi)
        containers = attempt("cgroups", self._cgroups) + attempt("runtime", self._runtime)
        containers += attempt("kernel", restrictions.tracing) + attempt("selinux", restrictions.selinux)
        containers += attempt("userns", restrictions.user_namespaces)
        backend = backend_named(self._config.runtime.backend, rootless=os.geteuid() != 0)
        if daemon := backend.daemon:
            containers += attempt(
                daemon, lambda: iter([Finding(daemon, "ok", backend.describe(self._config))])
            )
        if starts_a_container and all(finding.status != "fault" for finding in containers):
            containers += attempt("launch", self._launch)
        findings += containers + attempt("launcher", self._launchers) + attempt("kept", self._kept)
        findings += attempt("network", lambda: network.router(self._config))
        findings += attempt("shared", lambda: shared_store.examine(self._config.images, self._state_dir))
        findings += attempt("scheduler", scheduler.teams_scheduler)
        return findings + attempt("rdma", lambda: fabric.rdma(self._config))

    def _module(self) -> Iterator[Finding]:
        self._version = locate.loaded_version(self._config.gpu)
        yield Finding("module", "ok", f"driver {self._version} is loaded")

    def _nodes(self) -> Iterator[Finding]:
        needed = [
            devices.CONTROL,
            devices.UVM,
            *(
                kernel.gpu_node(gpu.minor)
                for gpu in kernel.gpus()
                if gpu.minor is not None and not gpu.excluded
            ),
        ]
        missing = [path for path in needed if devices.node_major(path) is None]
        nodes = devices.Nodes(self._config.gpu)
        live = nodes.for_task([], capabilities.DEFAULT, ())
        nodes.create_gpu_nodes()
        stale = [
            device.path for device in live if devices.node_major(device.path) not in (None, device.major)
        ]
        for path in missing:
            now = "has now been made" if os.path.exists(path) else "is made in each container instead"
            yield Finding(
                "nodes",
                "warning",
                f"{path} was missing, as is usual after a boot, and {now}",
                "Run `nvidia-modprobe -u -c 0` at boot: a Mesos agent needs the nodes when it starts.",
            )
        for path in stale:
            remedy = (
                "Tasks get the right number. For other programs, remove it and run `nvidia-modprobe -u -c 0`."
            )
            yield Finding("nodes", "warning", f"{path} has a major that the kernel no longer uses", remedy)
        if not missing and not stale:
            yield Finding("nodes", "ok", f"{', '.join(needed)} are present")

    def _libraries(self) -> Iterator[Finding]:
        installed = host_driver.installed_versions(self._config.gpu)
        if self._version in installed:
            yield Finding("libraries", "ok", f"the installed libraries are {self._version}")
        elif installed:
            yield Finding(
                "libraries",
                "warning",
                f"version mismatch: the loaded module is {self._version}, the installed libraries are "
                f"{', '.join(installed)}",
                "The driver was upgraded. Tasks need a volume of the old version until you reboot.",
            )

    def _volume(self) -> Iterator[Finding]:
        self.driver = driver = locate.locate(self._config.gpu, self._state_dir)
        if driver.missing:
            remedy = "Run `gpuexec driver build` where the host's driver files are, or set gpu.driver_root."
            yield Finding("volume", "warning", f"{driver.path} lacks {', '.join(driver.missing)}", remedy)
        else:
            yield Finding("volume", "ok", f"{driver.path} ({driver.origin}) is complete")

    def _gpus(self) -> Iterator[Finding]:
        assert self.driver
        settings = self._config.gpu
        self.inventory = found = grant.take_inventory(
            settings, self._state_dir, self.driver, afresh=lambda _: True
        )
        if not found.gpus:
            raise Failure(
                "NVML lists no GPU that this process may open", "Look in `dmesg`, and at the devices cgroup."
            )
        for gpu in found.gpus:
            if gpu.fault and (failure := allocator.objection(gpu, lambda _: None)):
                yield fault("gpus", failure)
        for gpu in (gpu for gpu in found.gpus if gpu.drained and not gpu.mig):
            yield Finding(
                "gpus", "warning", f"{gpu} is drained: {gpu.drained}", "`gpuexec gpus clear` undoes that."
            )
        for name in () if settings.leasable == "all" else settings.leasable:
            if not any(gpu.is_called(name) for gpu in found.gpus):
                yield Finding(
                    "gpus", "warning", f"gpu.leasable names {name}, which is not here", "Correct the config."
                )
        if healthy := [gpu for gpu in found.gpus if not gpu.fault and not gpu.mig]:
            models = ", ".join(sorted({gpu.model for gpu in healthy}))
            yield Finding("gpus", "ok", f"{len(healthy)} healthy ({models}), CUDA {found.cuda_version}")
        if sleeping := [gpu.label for gpu in healthy if gpu.persistence_mode is False]:
            yield Finding(
                "gpus",
                "warning",
                f"persistence mode is off on GPU {', '.join(sleeping)}, so each task waits seconds for its "
                "GPUs to start, and the driver forgets a fault between tasks",
                "Run `systemctl enable --now nvidia-persistenced`, or `nvidia-smi -pm 1` at each boot.",
            )

    def _fabric(self) -> Iterator[Finding]:
        waiting = self.inventory and any(not gpu.fabric_ready for gpu in self.inventory.gpus)
        manager = kernel.fabric_manager() if kernel.nvswitch_count() else None
        if waiting or manager in ("stopped", "no trace"):
            raise Failure(
                "this host has NVSwitches and the fabric manager is not running or not ready, so CUDA fails "
                "with error 802",
                f"Install nvidia-fabricmanager {self._version}, and `systemctl start nvidia-fabricmanager`.",
            )
        if manager == "running":
            yield Finding("fabric", "ok", "the fabric manager is running")
        elif manager:
            detail = "this host has NVSwitches, and from this container their fabric manager cannot be seen"
            yield Finding("fabric", "warning", detail, "Run `gpuexec doctor` on the host.")

    def _cdi(self) -> Iterator[Finding]:
        specs, damaged = cdi_files.installed(self._state_dir)
        for bypass in bypasses.find(has_own_spec=bool(specs)):
            yield Finding("cdi", "fault" if bypass.defeats_us else "warning", bypass.problem, bypass.remedy)
        for path in damaged:
            remedy = f"Write it again with `gpuexec cdi -o {shlex.quote(path)}`, or remove it."
            yield Finding("cdi", "fault", f"{path} is damaged", remedy)
        for path, spec in specs.items():
            if os.geteuid() != 0 and cdi.Origin.of(spec).installation.state_dir != self._state_dir:
                yield Finding("cdi", "warning", f"{path} is another user's", "Run as root to check it.")
            elif why := cdi.why_stale(spec):
                remedy = f"Run `{cdi.command_for(spec, path)}`, and do so at each boot."
                yield Finding("cdi", "fault", f"{path} is stale: {why}", remedy)
            else:
                yield Finding("cdi", "ok", f"{path} is current")

    def _cgroups(self) -> Iterator[Finding]:
        TaskCgroups.plan("doctor", (), confined=False)
        detail = "v1, with the devices controller"
        if host_cgroups.is_v2():
            where = "below" if placement.is_below_caller() else "beside"
            detail = f"v2, where a task with limits goes {where} {placement.home()}"
        yield Finding("cgroups", "ok", detail)

    def _runtime(self) -> Iterator[Finding]:
        program = find_runtime(self._config.runtime)
        (result := programs.run([program, "--version"], 10)).check(f"run {program}", "Install it again.")
        version = re.sub(r"\s.*", "", result.output.partition("version ")[2], flags=re.DOTALL)
        yield Finding(
            "runtime", "ok", f"{program} {version}, with the init {find_init(self._config.runtime)}"
        )

    def _launchers(self) -> Iterator[Finding]:
        for folder in launcher_dir.known_folders(self._state_dir):
            if stale := launcher_dir.staleness(folder):
                yield Finding("launcher", "fault", f"{folder} is stale: {stale[0]}", f"Run `{stale[1]}`.")
            else:
                yield Finding("launcher", "ok", f"{folder} is current")
                if closed := launcher_dir.closed_folder(folder):
                    detail = f"tasks with no image run gpuexec as their own users, who cannot enter {closed}"
                    yield Finding("launcher", "warning", detail, "Install gpuexec and its Python elsewhere.")

    def _kept(self) -> Iterator[Finding]:
        sizes = [each.kept.size for each in ended_tasks(self._state_dir)]
        sizes.append(Tally().add(f"{self._state_dir}/jobs").size)
        detail = f"ended tasks keep {Size(sum(sizes))}, until `gpuexec rm` or `gpuexec prune`"
        yield Finding("kept", "ok", detail)

    def _launch(self) -> Iterator[Finding]:
        job = Job(command=("/bin/sh", "-c", ":"), workdir="/")
        request = replace(local_request(job, "`gpuexec doctor`", self._state_dir), is_forgotten=True)
        # This task has no image, and only an image can be made read-only.
        config = replace(self._config, filesystem=replace(self._config.filesystem, read_only=False))
        if (outcome := LocalRun(request, config).run()).exit_code:
            raise Failure(outcome.summary, outcome.remedy.replace(ASK_DOCTOR, "Look in `dmesg`."))
        yield Finding("launch", "ok", "a container starts")
        for name, value in config.resources.rlimits.items():
            if not can_set(name, value.hard):
                detail = (
                    f"tasks get the rlimit {name} = {inherited_limit(name)}, and not the config's {value}"
                )
                yield Finding("launch", "warning", detail, "Give gpuexec CAP_SYS_RESOURCE.")
