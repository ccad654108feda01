"""Reads modules now that may be imported later, when an upgrade could have taken their files away."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any


class _InMemory:
    """Finds and loads the modules whose code it holds."""

    def __init__(self) -> None:
        self.modules: dict[str, tuple[ModuleSpec, CodeType]] = {}

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return self.modules[name][0] if name in self.modules else None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(self.modules[module.__name__][1], vars(module))


def read_ahead(*names: str) -> None:
    """Reads these modules' code into memory, from where a later import takes it.

    That takes a fraction of the time of importing them, which would run them and all that they import."""
    held = _InMemory()
    for name in set(names) - set(sys.modules):
        spec: Any = find_spec(name)
        # One that is missing is left to fail where it is imported.
        if spec:
            held.modules[name] = spec, spec.loader.get_code(name)
            spec.loader = held
    sys.meta_path.insert(0, held)
