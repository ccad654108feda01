"""The host that the release's state folder was written on, and how to bring it back."""

from support.host import BIN
from support.images import put

from release.surface import HERE

ARCHIVE = HERE / "state.tar.xz"
SCENARIO = {"gpus": 2, "nvlinks": [[0, 1, 4]]}
PREFIX = "/usr/local/gpuexec"
"""Where gpuexec was installed. The CDI spec's hooks name its Python, and the job its executor."""
IMAGE = "127.0.0.1:5000/released:1"
SPEC = "/etc/cdi/gpuexec.json"
EXAMPLES = "/etc/gpuexec/examples"
TAR = "tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", "/"


def stay_in_one_boot(host):
    """A quarantine ends with the boot that it began in."""
    put(host.path("/run"), "boot_id", "00000000-0000-4000-8000-000000000001\n", 0o444)
    host.output("mount", "--bind", "/run/boot_id", "/proc/sys/kernel/random/boot_id")


def restore(host):
    """As if this gpuexec had just been installed over the release."""
    stay_in_one_boot(host)
    host.output(*TAR, "-xf", ARCHIVE)
    for name in "python", "gpuexec-executor":
        put(host.path(PREFIX), f"bin/{name}", f'#!/bin/sh\nexec "{BIN / name}" "$@"\n')
    return host
