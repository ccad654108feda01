"""Reads the scenario that `gpuexec simulate` is given, from a file and from flags."""

from typing import Any

from executor import documents
from executor.simulator import replay
from executor.simulator.real_nvml import RealNvml
from executor.simulator.scenario import Scenario
from isolators.errors import EXIT_USAGE, Invalid


def read_scenario(path: str | None, overrides: dict[str, Any]) -> Scenario:
    """Reads a scenario or a report of `gpuexec gpus check`, if there is one, and lays `overrides` over it."""
    document: dict[str, Any] = {}
    if path:
        document = documents.read(path)
        if replay.is_report(document):
            document = replay.scenario_of(document, path)
    document |= overrides
    folder = document.get("real_nvml")
    if isinstance(folder, str):
        version = RealNvml.find(folder).version
        if document.setdefault("driver", version) != version:
            raise Invalid(f"the real NVML in {folder} is {version}", "Leave out the driver.", EXIT_USAGE)
    return documents.convert(document, Scenario, path or "the command line")
