"""Reads the scenario that `gpuexec simulate` is given, from a file and from flags."""

from typing import Any

from executor import documents
from executor.simulator import replay
from executor.simulator.real_driver import RealDriver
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
    real = RealDriver.find(folder) if isinstance(folder, str) else None
    if real and document.setdefault("driver", real.version) != real.version:
        raise Invalid(f"the real NVML in {folder} is {real.version}", "Leave out the driver.", EXIT_USAGE)
    scenario = documents.convert(document, Scenario, path or "the command line")
    if real and "libcuda" in real.libraries and any(g.compute_capability != "8.0" for g in scenario.boards):
        raise Invalid(
            "the real libcuda is simulated only on GPUs of compute capability 8.0",
            f"Leave out compute_capability, or take libcuda out of {folder}.",
            EXIT_USAGE,
        )
    return scenario
