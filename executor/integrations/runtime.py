"""`gpuexec-runtime`: stands in for runc or crun, and adds GPUs to the containers that ask for them.

An engine calls this several times for every container, so the rest of gpuexec is imported only for a
container that asks for GPUs.
"""

import os
import sys

from executor.integrations.runtime_call import DOCKER_HOOK, OWN_FLAGS, RuntimeCall, refuse

_USAGE = """\
usage: gpuexec-runtime [--gpuexec-runtime PROGRAM] [--gpuexec-config FILE] [--gpuexec-state-dir FOLDER] ...

An OCI runtime for Docker, containerd and Podman. It adds the NVIDIA driver and GPUs to a container that
asks for them, and passes all other arguments to PROGRAM: by default runc, else crun.
`gpuexec gpus --docker-config` prints what Docker needs to use it.

example: docker run --runtime gpuexec -e NVIDIA_VISIBLE_DEVICES=0 ubuntu:24.04 nvidia-smi"""
_MARKS = (
    b"DOCKER_RESOURCE_",
    b"NVIDIA_VISIBLE_DEVICES=",
    b'"CUDA_VERSION=',
    b'"/dev/nvidia',
    DOCKER_HOOK.encode(),
)
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _mentions_gpus(call: RuntimeCall) -> bool:
    try:
        with open(call.spec_path, "rb") as file:
            spec = file.read()
    except OSError:
        # The runtime says what is wrong, in the words that the engine expects.
        return False
    return any(mark in spec for mark in _MARKS)


def _find_runtime(chosen: str | None) -> str | None:
    folders = [f for f in f"{os.environ.get('PATH', '')}:{_SYSTEM_PATH}".split(":") if f.startswith("/")]
    # runc comes first, because the engines that do not say expect it.
    for name in [chosen] if chosen else ["runc", "crun"]:
        for path in (os.path.join(folder, name) for folder in folders):
            # This program may have been installed under runc's name.
            if os.path.isfile(path) and os.access(path, os.X_OK) and not os.path.samefile(path, sys.argv[0]):
                return path
    return None


def main() -> int:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(_USAGE)
        return 0
    call = RuntimeCall(sys.argv[1:])
    for name, value in call.flags.items():
        if name.startswith("gpuexec-") and not (name.removeprefix("gpuexec-") in OWN_FLAGS and value):
            return refuse(call, f"--{name} is unknown or has no value. See `gpuexec-runtime --help`.")
    if (runtime := _find_runtime(chosen := call.flags.get("gpuexec-runtime"))) is None:
        return refuse(
            call,
            f"no OCI runtime was found (looked for {chosen or 'runc and crun'}). "
            "Install one, or name it with --gpuexec-runtime.",
        )
    if call.makes_container and _mentions_gpus(call):
        from executor.integrations.wrapper import serve

        if (status := serve(call, runtime)) is not None:
            return status
    import signal

    # Python ignores these two, and the container would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(runtime, [runtime, *call.passed_on])
    except OSError as error:
        return refuse(call, f"cannot run {runtime}: {error.strerror}. Install it again.")
