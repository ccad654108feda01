"""Makes a root filesystem that has this process's own Python and no driver, with no network and no tools."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from isolators.base import elf

# The driver's libraries and nvidia-smi are linked against these too.
_BESIDE_LIBC = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6")


class Driverless(NamedTuple):
    """A root filesystem with no driver: the flags that make `gpuexec run` use it, and the path of its
    Python."""

    flags: list[str]
    python: str


def _loaded_libraries() -> dict[str, Path]:
    """Returns the libraries that this process has loaded, and the loader, by SONAME.

    gpuexec uses ctypes, so they include what the kernel check's ctypes needs."""
    lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
    found = {}
    for path in {Path(words[5]) for words in lines if words[5:] and "x" in words[1]}:
        if path.is_file():
            with path.open("rb") as file:
                found[elf.read_elf(file.fileno()).soname or ""] = path
    found.pop("", None)
    beside = {name: found["libc.so.6"].with_name(name) for name in _BESIDE_LIBC}
    return {name: path for name, path in beside.items() if path.exists()} | found


def make(root: Path) -> Driverless:
    # The single-file executor's `sys.executable` is only a script that starts the real interpreter.
    python = os.path.realpath(vars(sys)["_base_executable"])
    (root / "lib").mkdir(parents=True)
    # Depending on the distribution, the loader looks in /lib or in /lib64.
    (root / "lib64").symlink_to("lib")
    for name, path in _loaded_libraries().items():
        shutil.copy(path, root / "lib" / name)
    (root / "python/bin").mkdir(parents=True)
    shutil.copy(python, root / "python/bin/python3")
    standard = Path(sysconfig.get_path("stdlib"))
    volume = f"{standard}:/python/{sys.platlibdir}/{standard.name}:ro"
    return Driverless([f"--image={root}", f"--volume={volume}", "--workdir=/"], "/python/bin/python3")
