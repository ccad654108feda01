"""Checks which router a task's private network would get."""

from collections.abc import Iterator

from executor.config import Config
from executor.doctor.findings import Finding
from executor.launch.routers import choice
from executor.launch.routers.contract import Wiring
from executor.launch.routers.subnet import free_subnet
from isolators.errors import Failure


def router(config: Config) -> Iterator[Finding]:
    """A host with no router is at fault only if its config gives every task a private network."""
    try:
        usable, objections = choice.choose(Wiring(free_subnet(), (), is_trusted=True))
    except Failure as failure:
        if config.filesystem.network == "private":
            raise
        yield Finding("network", "warning", f"-p cannot work: {failure.problem}", failure.remedy)
        return
    detail = f"a private network uses {', or else '.join(each.name for each in usable)}"
    yield Finding("network", "ok", "; ".join([detail, *objections]))
