"""The working tree as a source package, so that a build leaves nothing in the checkout."""

import shutil
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
PINNED = f"--constraint={CHECKOUT / 'constraints.txt'}"
"""The flag for every pip command that chooses versions of gpuexec's dependencies."""


def copy_source(copy):
    for name in ("executor", "isolators"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    return copy
