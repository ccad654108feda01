"""The test kit: simulated GPU hosts and a real Mesos, for other people's tests. See docs/test-kit.md.

pytest imports this package in every run, for the plugin in it, so the classes are imported only on demand.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from executor.testing.cluster import MesosCluster
    from executor.testing.framework import RecordedTask, RecordingFramework
    from executor.testing.host import GpuHost, Unavailable
    from executor.testing.waiting import eventually

__all__ = ["GpuHost", "MesosCluster", "RecordedTask", "RecordingFramework", "Unavailable", "eventually"]

_MODULES = {
    "GpuHost": "host",
    "Unavailable": "host",
    "MesosCluster": "cluster",
    "RecordedTask": "framework",
    "RecordingFramework": "framework",
    "eventually": "waiting",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
