"""An agent's attributes, and a job's constraints on them. No I/O."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from executor.job.keys.scheduling import split_constraint
from executor.job.model import Job
from isolators.base.units import Size, version_key
from isolators.gpu.model import Gpu

Attributes = Mapping[str, str]

_MIXED = "mixed"
_VERSIONS = ("gpu_driver", "gpu_cuda", "gpu_compute_capability")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def _as_text(value: str) -> str:
    """Replaces the characters that Mesos does not allow in an attribute's value."""
    return re.sub(r"[^A-Za-z0-9_/.]+", "-", value).strip("-")


def agent_attributes(gpus: Sequence[Gpu], driver_version: str, cuda_version: str) -> str:
    """Returns the `--attributes` that describe an agent's GPUs.

    The agent chooses among its GPUs, so each figure is the least of them. Versions start with `v`, or Mesos
    would take 12.10 for the number 12.1."""
    values = {"gpu_driver": f"v{driver_version}", "gpu_cuda": f"v{cuda_version}"}
    if boards := [gpu for gpu in gpus if not gpu.mig and not gpu.fault]:
        models = {_as_text(gpu.model) for gpu in boards}
        values |= {
            "gpu_model": models.pop() if len(models) == 1 else _MIXED,
            "gpu_memory": str(min(gpu.memory for gpu in boards) >> 20),
            "gpu_compute_capability": "v" + min((gpu.compute_capability for gpu in boards), key=version_key),
        }
    return ";".join(f"{name}:{value}" for name, value in values.items())


def from_wire(attributes: Iterable[Mapping[str, Any]], hostname: str) -> Attributes:
    values = {"hostname": hostname}
    for attribute in attributes:
        if "text" in attribute:
            values[attribute["name"]] = attribute["text"]["value"]
        elif "scalar" in attribute:
            values[attribute["name"]] = f"{attribute['scalar']['value']:.15g}"
    return values


def _rank(name: str, text: str) -> tuple[float, ...]:
    if name in _VERSIONS or text.startswith("v") or text.count(".") > 1:
        return version_key(text.removeprefix("v"))
    if name == "gpu_memory" and text[-1:].isalpha():
        return (Size.parse(text) / (1 << 20),)
    return (float(text),)


class Constraint(NamedTuple):
    """One test of an agent's attribute, such as `gpu_memory>=40g`."""

    name: str
    comparison: str
    value: str
    is_hint: bool = False
    """Whether the constraint comes from `requires`. The executor checks those anyway, so an agent that lacks
    the attribute may be tried."""

    def holds(self, attributes: Attributes) -> bool:
        actual = attributes.get(self.name)
        if actual is None or (self.is_hint and actual == _MIXED):
            return self.is_hint or self.comparison == "!="
        if self.comparison in _ORDERS:
            try:
                return bool(_ORDERS[self.comparison](_rank(self.name, actual), _rank(self.name, self.value)))
            except ValueError:
                return False
        choices = (choice.strip() for choice in self.value.split("|"))
        return any(self._matches(actual, choice) for choice in choices) != (self.comparison == "!=")

    def _matches(self, actual: str, choice: str) -> bool:
        if self.comparison == "~":
            return _as_text(choice).lower() in _as_text(actual).lower()
        try:
            return _rank(self.name, actual) == _rank(self.name, choice)
        except ValueError:
            return _as_text(actual).lower() == _as_text(choice).lower()

    def __str__(self) -> str:
        return f"{self.name}{self.comparison}{self.value}"


def constraints_of(job: Job) -> list[Constraint]:
    needs = job.requires
    hints = (
        ("gpu_model", "~", needs.model),
        ("gpu_memory", ">=", needs.gpu_memory and str(needs.gpu_memory >> 20)),
        ("gpu_driver", ">=", needs.driver),
        ("gpu_compute_capability", ">=", needs.compute_capability),
    )
    # `requires.cuda` is left out, because the image's compat driver may supply it.
    return [Constraint(*split_constraint(text)) for text in job.constraints] + [
        Constraint(name, comparison, value, True) for name, comparison, value in hints if value and job.gpus
    ]
