"""The executor as one executable file: a shell script with an archive behind it.

It carries Python, the runtime, the init and their libraries, but uses the agent's own glibc, because
crun and runc cannot run under another loader.
"""

import gzip
import hashlib
import io
import os
import re

from executor.bundle import LIBRARIES, PREFIX
from executor.config import STATE_FOLDER
from executor.images.writer import Tree, write_tar
from isolators import storage

_GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util|nss_\w+)\.so\.[0-9]+")
_SCRIPT = """#!/bin/sh
# gpuexec-executor. It unpacks itself once on each host; a gzipped tar follows this script.
set -e
home="${{GPUEXEC_STATE_DIR:-{state}}}/executors/{digest}"
if [ ! -d "$home" ]; then
  (umask 077; mkdir -p "${{home%/*}}")
  work=$(mktemp -d "$home.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  tail -n +{lines} "$0" | tar -xzC "$work"
  mv -T "$work" "$home" 2>/dev/null || [ -d "$home" ]
  rm -rf "$work"
fi
export PATH="$home/bin:$PATH" LD_LIBRARY_PATH="$home{libraries}"
exec "$home{prefix}/bin/python3" -I -c 'from executor.mesos.main import main; raise SystemExit(main())' "$@"
"""
# The executor starts the runtime with an environment of its own making.
_WRAPPER = (
    '#!/bin/sh\nhome=${{0%/bin/*}}\nLD_LIBRARY_PATH="$home{libraries}" exec "$home/libexec/{name}" "$@"\n'
)


def _relocated(image: Tree) -> Tree:
    tree = {
        path: source
        for path, source in image.items()
        if path.startswith(PREFIX)
        or (path.startswith(LIBRARIES) and not _GLIBC.fullmatch(os.path.basename(path)))
    }
    tree["/bin/catatonit"] = image["/usr/local/bin/catatonit"]
    for name in ("crun", "runc"):
        if program := image.get(f"/usr/local/bin/{name}"):
            tree[f"/libexec/{name}"] = program
            tree[f"/bin/{name}"] = _WRAPPER.format(libraries=LIBRARIES, name=name).encode()
    return tree


def write_executable(path: str, image: Tree) -> None:
    write_tar(_relocated(image), archive := io.BytesIO())
    packed = gzip.compress(archive.getvalue(), 3, mtime=0)
    script = _SCRIPT.format(
        state=STATE_FOLDER,
        digest=hashlib.sha256(packed).hexdigest()[:16],
        lines=_SCRIPT.count("\n") + 1,
        libraries=LIBRARIES,
        prefix=PREFIX,
    )
    storage.write_atomically(path, script.encode() + packed)
    os.chmod(path, 0o755)
