"""The job keys for the scheduler: how many instances a job has, with which parameters, and where and when
they run."""

import re
from typing import Literal

from executor.job.keys.supervision import SupervisionKeys
from executor.job.sweeps import MAX_INSTANCES, Params, check_params, size_of

_MOST_LISTED = 100


class SchedulingKeys(SupervisionKeys, frozen=True):
    params: Params = ()
    instance: int = 0
    instances: int = 1
    gang: bool = False
    retries: int = 0
    constraints: tuple[str, ...] = ()
    placement: Literal["pack", "spread"] = "pack"
    priority: Literal["low", "normal", "high"] = "normal"
    after: str | tuple[str, ...] = ()
    labels: dict[str, str] = {}  # noqa: RUF012

    @property
    def awaited_jobs(self) -> tuple[str, ...]:
        """The job's `after` as a list, even if the user wrote only one job."""
        return (self.after,) if isinstance(self.after, str) else self.after

    def _check_scheduling(self) -> None:
        if not 1 <= self.instances <= MAX_INSTANCES or min(self.retries, self.instance) < 0:
            raise ValueError(
                f"`instances` must be from 1 to {MAX_INSTANCES}, and `retries` and `instance` not negative"
            )
        if self.gang and (network := self.network_under("host")) != "host":
            problem = f"a gang's members must reach each other on any port, so `network` cannot be {network}"
            if network != self.network:
                problem += ", as `publish` makes it"
            raise ValueError(problem)
        if max(len(self.constraints), len(self.awaited_jobs)) > _MOST_LISTED:
            raise ValueError(f"`constraints` and `after` take up to {_MOST_LISTED} entries each")
        if any(
            not key or key.startswith("gpuexec.") or not (key + v).isprintable()
            for key, v in self.labels.items()
        ):
            raise ValueError(
                "each of `labels` must be plain text, with a key that does not start with gpuexec."
            )
        for text in self.constraints:
            split_constraint(text)
        check_params(self.params)
        if self.gang and size_of(self.params) > 1:
            raise ValueError("a gang is one run, so each of its `params` can have only one value")


def split_constraint(text: str) -> tuple[str, str, str]:
    """Reads a constraint as the attribute's name, the comparison and the value."""
    match = re.fullmatch(r"([\w./-]{1,200})\s*(==|!=|<=|>=|[=~<>])\s*([^\s=~<>].{0,999})", text.strip())
    if not match or (match[2][0] in "<>" and not re.fullmatch(r"v?[0-9.]+ ?[A-Za-z]{0,3}", match[3])):
        raise ValueError(
            f"{text[:80]!r} is not a constraint; write one like rack=a, gpu_model~A100 or gpu_memory>=40g"
        )
    return match[1], match[2].replace("==", "="), match[3]
