"""The daemon.json that has Docker use the wrapper, and offer this host's GPUs to its swarm."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from executor.integrations.installation import Installation
from isolators.base import programs
from isolators.errors import Failure
from isolators.gpu.allocator import objection
from isolators.gpu.model import Gpu


def runtime_config(installation: Installation) -> dict[str, Any]:
    beside_us = os.path.dirname(os.path.abspath(sys.argv[0]))
    if not (wrapper := programs.find_program("gpuexec-runtime", [beside_us, *programs.search_path()])):
        raise Failure("gpuexec-runtime is not beside gpuexec or on PATH", "Install gpuexec again with pip.")
    return {
        "runtimes": {"gpuexec": {"path": wrapper, "runtimeArgs": installation.wrapper_flags}},
        # A swarm's service cannot choose its runtime.
        "default-runtime": "gpuexec",
    }


def daemon_config(leasable: Sequence[Gpu], installation: Installation) -> dict[str, Any]:
    usable = [gpu for gpu in leasable if objection(gpu, lambda _: None) is None]
    return runtime_config(installation) | {
        # A slice is no stand-in for a whole GPU, so it is a resource of another kind.
        "node-generic-resources": [f"{'mig' if gpu.mig else 'gpu'}={gpu.uuid}" for gpu in usable],
    }
