"""Finds the OCI runtime that Docker made a container with, so that the supervisor can start processes in it.

Docker's own exec would put the daemon between the task and its output, report a signal as an exit code,
lose the process when the daemon restarts, and show the job's secrets to every Docker client.
"""

import os

import msgspec

from isolators.base import programs
from isolators.base.storage import read_text
from isolators.errors import Failure


class _Options(msgspec.Struct):
    """What containerd's shim keeps in the bundle, as options.json."""

    binary_name: str = ""
    root: str = ""


def runtime_of(init: int) -> list[str]:
    """Returns the runtime's program and flags for the container whose init has that pid."""
    shim = read_text(f"/proc/{init}/status").partition("PPid:")[2].partition("\n")[0].strip()
    try:
        # The shim works in the bundle, STATE/NAMESPACE/ID.
        namespace = os.path.basename(os.path.dirname(os.readlink(f"/proc/{shim}/cwd")))
        options = msgspec.json.decode(read_text(f"/proc/{shim}/cwd/options.json"), type=_Options)
    except (OSError, msgspec.DecodeError) as error:
        raise Failure(
            "Docker did not start the container with containerd's runc shim",
            "Use Docker 20.10 or later, or the oci backend.",
        ) from error
    variables = read_text(f"/proc/{shim}/environ").split("\0")
    path = next((entry[5:] for entry in variables if entry.startswith("PATH=")), programs.SYSTEM_PATH)
    if (program := programs.find_program(name := options.binary_name or "runc", path.split(":"))) is None:
        raise Failure(f"Docker's runtime {name} is not on this filesystem", "Use the oci backend.")
    root = os.path.join(options.root or "/run/containerd/runc", namespace)
    return [program, "--root", root, "--log-format", "json"]
