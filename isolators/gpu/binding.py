"""NVIDIA's pynvml, imported without `ctypes.util`.

pynvml imports `find_library` and never calls it. That module brings in subprocess, tempfile and shutil, which
doubles the time of the import, so one that loads on first use stands in meanwhile.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any

_NAME = "ctypes.util"


def _import() -> Any:
    stand_in: Any = SimpleNamespace(find_library=lambda name: import_module(_NAME).find_library(name))
    sys.modules.setdefault(_NAME, stand_in)
    try:
        return import_module("pynvml")
    finally:
        if sys.modules[_NAME] is stand_in:
            del sys.modules[_NAME]


pynvml = _import()
