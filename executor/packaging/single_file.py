"""Writes the executor as one executable file: the script single_file.sh, with an archive behind it.

The file must run in any image, so it has its own loader and glibc. Python is started through that loader, and
the runtimes are relinked to it when they are unpacked. No variable is set that a task could inherit."""

import gzip
import hashlib
import io
import json
import os
import re
import ssl
from pathlib import Path

from executor.config import STATE_FOLDER
from executor.images.writer import Tree, write_tar
from executor.packaging import unpacked
from executor.packaging.bundle import (
    LIBRARIES,
    PREFIX,
    PROGRAMS,
    SITE_CUSTOMIZE,
    STANDARD_LIBRARY,
    linked_with,
)
from isolators.base import elf, programs, storage

_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util|nss_\w+)\.so\.[0-9]+")
_LOADER = f"{LIBRARIES}/glibc/ld.so"
_PYTHON = f"{PREFIX}/bin/python"
# Python uses the system's glibc if that is newer than ours, because the system's name services and driver
# may need it.
_PYTHON_SCRIPT = """#!/bin/sh
# What the job preloads was built for its image's libc.
[ -z "$LD_PRELOAD" ] || {{ export GPUEXEC_ORIGINAL_LD_PRELOAD="$LD_PRELOAD"; unset LD_PRELOAD; }}
gpuexec_glibc=$(/usr/bin/getconf GNU_LIBC_VERSION 2>/dev/null)
gpuexec_glibc=${{gpuexec_glibc#glibc 2.}}
if [ "${{gpuexec_glibc%%.*}}" -gt {minor} ] 2>/dev/null && [ -x {system_loader} ]; then
  exec {system_loader} --library-path '{libraries}' "${{0}}3" -I "$@"
fi
exec "${{0%{python}}}{loader}" --library-path '{libraries}:{libraries}/glibc' "${{0}}3" -I "$@"
"""
_OFFSET = "@OFFSET@"


def _moved(path: str) -> str:
    """Returns a file's path in the single file, where glibc has a folder apart from the other libraries."""
    folder, name = os.path.split(path)
    return f"{folder}/glibc/{name}" if folder == LIBRARIES and _GLIBC.fullmatch(name) else path


def _links(image: Tree) -> dict[str, list[str]]:
    links = {}
    for path, source in image.items():
        if path.startswith(PROGRAMS) and isinstance(source, Path) and (names := linked_with([source])[1]):
            links[path] = [_LOADER, *(_moved(f"{LIBRARIES}/{name}") for name in names)]
    return links


def _relocated(image: Tree) -> Tree:
    tree = {_moved(path): source for path, source in image.items() if path.startswith((PREFIX, LIBRARIES))}
    system_loader = elf.LOADERS[os.uname().machine]
    tree[_LOADER] = image[system_loader]
    tree[_PYTHON] = _PYTHON_SCRIPT.format(
        minor=str(os.confstr("CS_GNU_LIBC_VERSION")).split(".")[1],
        system_loader=system_loader,
        libraries=f"$ORIGIN/../../..{LIBRARIES}",
        python=_PYTHON,
        loader=_LOADER,
    ).encode()
    # The guard starts sys.executable, which must therefore be the script that chooses a loader.
    tree[f"{STANDARD_LIBRARY}/sitecustomize.py"] = (
        SITE_CUSTOMIZE + b"sys.executable = sys.prefix + '/bin/python'\n"
    )
    tree[f"/{unpacked.LINKS}"] = json.dumps(_links(image)).encode()
    tree[f"/{unpacked.CERTIFICATES}"] = image.get(ssl.get_default_verify_paths().openssl_cafile, b"")
    return tree


def write_executable(path: str, image: Tree) -> None:
    archive = io.BytesIO()
    write_tar(_relocated(image), archive)
    packed = gzip.compress(archive.getvalue(), 3, mtime=0)
    script = Path(__file__).with_suffix(".sh").read_text()
    values = {
        "DIGEST": hashlib.sha256(packed).hexdigest()[:16],
        "PYTHON": _PYTHON,
        "SIZE": f"{archive.tell() * 5 // 4 >> 20} MiB",
        "STATE": STATE_FOLDER,
        "SYSTEM_PATH": programs.SYSTEM_PATH,
    }
    for name, value in values.items():
        script = script.replace(f"@{name}@", value)
    script = script.replace(_OFFSET, str(len(script) + 1).ljust(len(_OFFSET)))
    storage.write_atomically(path, script.encode() + packed)
    os.chmod(path, 0o755)
