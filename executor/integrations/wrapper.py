"""What `gpuexec-runtime` does for a container whose spec mentions GPUs."""

import os
import subprocess
import tempfile
from contextlib import ExitStack

from executor.config import Config, load_config
from executor.integrations import docker_hook
from executor.integrations.installation import Installation
from executor.integrations.oci_bundle import OciBundle
from executor.integrations.runtime_call import RuntimeCall, refuse
from executor.integrations.wanted_gpus import WantedGpus, wanted_by_variables
from isolators.base import process
from isolators.errors import as_failure


def _start_detached(call: RuntimeCall, runtime: str) -> tuple[int, int | None]:
    """Runs the runtime, and returns its status and the PID of the container's first process."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = list(call.passed_on)
        if not (pid_file := call.flags.get("pid-file")):
            pid_file = f"{folder}/pid"
            arguments.insert(call.after_verb, f"--pid-file={pid_file}")
        # The engine may be passing descriptors to the container.
        if status := subprocess.run([runtime, *arguments], close_fds=False).returncode:
            return (status if status > 0 else 128 - status), None
        with open(pid_file) as file:
            return 0, int(file.read())


def _wanted_by(bundle: OciBundle, container_id: str, config: Config) -> WantedGpus | None:
    if not bundle.docker_hook or not docker_hook.is_ours(bundle.docker_hook) or docker_hook.nvidias_own():
        return wanted_by_variables(bundle.env, config.wrapper)
    # The wrapper does the hook's work, and can set variables and device rules, which a hook cannot.
    bundle.remove_docker_hook()
    return docker_hook.wanted_by(bundle, container_id)


def _serve(call: RuntimeCall, runtime: str) -> int | None:
    bundle = OciBundle(call.bundle, call.spec_path)
    if bundle.is_served:
        return None
    installation = Installation.current(call.configs, call.flags.get("gpuexec-state-dir"))
    config = load_config(installation.config)
    if (wanted := _wanted_by(bundle, call.words[-1], config)) is None and not bundle.has_gpu_nodes:
        return None
    from executor.integrations.engine_containers import EngineContainer
    from isolators.base.rootfs import Root
    from isolators.gpu.driver.locate import DriverAbsent
    from isolators.leasing.leases import Leases
    from isolators.leasing.record import ProcessId

    leases = Leases(installation.state_dir)
    with Root(bundle.rootfs) as rootfs, ExitStack() as undo:
        container = EngineContainer(call.words[-1], rootfs, bundle, config, installation.state_dir)
        undo.callback(leases.release, container.lease_id)
        try:
            grant = container.lease(wanted, os.getpid())
        except DriverAbsent:
            # Schedulers set NVIDIA_VISIBLE_DEVICES=none on hosts with no driver too.
            if wanted and wanted.count == 0:
                return None
            raise
        # A container that came with its nodes has brought a driver too, and needs only the lease.
        if wanted:
            bundle.refuse_other_gpus(grant.devices)
            edits = container.edits(grant)
            edits.mounts += container.write(edits)
            bundle.apply(edits)
        bundle.add_hook("poststop", *installation.hook("release", container.lease_id))
        bundle.save()
        if call.words[0] == "run" and not {"d", "detach"} & set(call.flags):
            # This process becomes the runtime, which stays for as long as the container.
            undo.pop_all()
            return None
        status, pid = _start_detached(call, runtime)
        if pid:
            leases.tie_to_process(container.lease_id, ProcessId.of(pid))
            undo.pop_all()
        return status


def serve(call: RuntimeCall, runtime: str) -> int | None:
    """Gives the container its GPUs. Returns an exit status, or None if the runtime has yet to be run."""
    process.begin()
    try:
        return _serve(call, runtime)
    except Exception as error:
        return refuse(call, str(as_failure(error, "give the container its GPUs")))
