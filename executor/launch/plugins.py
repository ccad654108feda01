"""Loads an operator's own isolators. docs/isolators.md has an example."""

from collections.abc import Mapping
from typing import Any

from executor.config import ConfigFlags, load_every_role
from isolators.contract import PLUGIN_GROUP, ContainerConfig, Isolator
from isolators.edits import Edits
from isolators.errors import Failure

_WHERE = "beside gpuexec; if this executor is a bundle, then build it again."


class _Plugin:
    """An isolator from another package, wrapped so that its errors are not reported as gpuexec's."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        from importlib.metadata import entry_points

        self.name = name
        if not (found := list(entry_points(group=PLUGIN_GROUP, name=name))):
            raise Failure(
                f"the config names the isolator {name!r}, which no installed package provides",
                f"Install the package with that `{PLUGIN_GROUP}` entry point {_WHERE}",
            )
        try:
            self._isolator: Isolator = found[0].load()(settings)
        except Exception as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> Failure:
        if isinstance(error, Failure):
            return error
        if isinstance(error, ModuleNotFoundError):
            return Failure(
                f"the isolator {self.name!r} needs the module {error.name}, which is not installed",
                f"Name its package in the isolator's dependencies, and install it {_WHERE}",
            )
        return Failure(f"the isolator {self.name!r} failed: {error!r}", "Tell the operator of this host.")

    def prepare(self, container: ContainerConfig) -> Edits:
        try:
            if not isinstance(edits := self._isolator.prepare(container), Edits):
                raise TypeError("prepare must return Edits")
            return edits
        except Exception as error:
            raise self._failure(error) from error


def load_isolators(configured: Mapping[str, Mapping[str, Any]]) -> list[Isolator]:
    return [_Plugin(name, settings) for name, settings in configured.items()]


def check_config(flags: ConfigFlags) -> None:
    """Raises unless the config is valid, and every plugin that it names loads, for each role."""
    for config in load_every_role(flags).values():
        load_isolators(config.isolators)
