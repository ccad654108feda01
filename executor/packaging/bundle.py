"""Gathers the executor's own root filesystem from this machine: Python, packages, runtimes and inits."""

import importlib.util
import marshal
import os
import re
import ssl
import struct
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from executor.backends.oci.installed import (
    BUNDLED,
    DEFAULT_INIT,
    DEFAULT_RUNTIME,
    every_program,
    find_init,
    find_runtime,
)
from executor.config import RuntimeSettings
from executor.images.writer import Symlink, Tree
from executor.packaging.distributions import package_files, walk
from executor.packaging.unpacked import CA_BUNDLES
from isolators.base import elf, ldcache, programs
from isolators.errors import Failure
from isolators.gpu.driver.locate import MOUNT_POINT

# Mesos mounts the driver only into an image that sets NVIDIA_VISIBLE_DEVICES.
ENVIRONMENT = (f"PATH={programs.SYSTEM_PATH}", "NVIDIA_VISIBLE_DEVICES=all")

PREFIX = "/opt/gpuexec"
LIBRARIES = "/usr/lib/gpuexec"
PROGRAMS = f"{PREFIX}/{BUNDLED}"
STANDARD_LIBRARY = f"{PREFIX}/{sys.platlibdir}/python{sys.version_info.major}.{sys.version_info.minor}"
SITE_CUSTOMIZE = b"import site, sys\nsite.addsitedir(sys.prefix + '/site-packages')\n"
_LEFT_OUT = re.compile(
    r"__pycache__|site-packages|dist-packages|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|pydoc_data|config-.*"
    r"|sitecustomize.py|(_test|_tkinter|_curses|_dbm|_gdbm|_sqlite3|readline|nis|xx).*\.so"
)
# NVML and name look-ups load these at run time, so ldd does not list them.
_BESIDE_LIBC = (
    "libpthread.so.0",
    "libdl.so.2",
    "librt.so.1",
    "libm.so.6",
    "libgcc_s.so.1",
    "libresolv.so.2",
    "libutil.so.1",
)
_NAME_SERVICES = ("libnss_files.so.2", "libnss_dns.so.2")
# Mesos starts an executor with sh, and Marathon's line begins with chmod.
_TOOLS = ("sh", "chmod", "rm")
_COMMANDS = {"gpuexec-executor": "executor.mesos.main", "gpuexec": "executor.cli.main"}
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def _bytecode(source: Path, path_in_image: str) -> bytes:
    """Returns a module's .pyc for the bundle. Without those, each executor would compile all its imports."""
    cached, found = Path(importlib.util.cache_from_source(str(source))), source.stat()
    current = importlib.util.MAGIC_NUMBER + struct.pack("<III", 0, int(found.st_mtime) % 2**32, found.st_size)
    if cached.is_file() and (content := cached.read_bytes()).startswith(current):
        code = content[len(current) :]
    else:
        code = marshal.dumps(compile(source.read_bytes(), path_in_image, "exec", dont_inherit=True))
    return importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + bytes(8) + code


def _python() -> Tree:
    home, stdlib = STANDARD_LIBRARY, Path(sysconfig.get_path("stdlib"))
    tree: Tree = {f"{home}/{path.relative_to(stdlib)}": path for path in walk(stdlib, _LEFT_OUT)}
    tree |= {f"{PREFIX}/site-packages/{path}": source for path, source in package_files().items()}
    for path, source in list(tree.items()):
        if path.endswith(".py") and isinstance(source, Path):
            # A package may ship a template that is named .py, but is not Python.
            with suppress(SyntaxError):
                tree[importlib.util.cache_from_source(path, optimization="")] = _bytecode(source, path)
    tree[f"{PREFIX}/bin/python3"] = Path(sys.executable).resolve()
    # Python finds its prefix by looking for os.py and lib-dynload. sitecustomize.py then adds our packages,
    # however the distribution has patched the search for site-packages.
    tree[f"{home}/lib-dynload/.keep"] = b""
    tree[f"{home}/sitecustomize.py"] = SITE_CUSTOMIZE
    for command, module in _COMMANDS.items():
        script = f"#!{PREFIX}/bin/python3 -I\nfrom {module} import main\nraise SystemExit(main())\n"
        tree[f"/usr/local/bin/{command}"] = script.encode()
    return tree


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def linked_with(binaries: list[Path]) -> tuple[list[str], dict[str, Path]]:
    """Returns the programs' dynamic loaders, and by name every library that they need.

    A static program has neither."""
    if (ldd := programs.find_program("ldd")) is None:
        raise Failure("ldd was not found", "Install it: `apt-get install libc-bin`.")
    listing = subprocess.run([ldd, *binaries], capture_output=True, text=True, check=False).stdout
    libraries = re.findall(r"^\t([^/\s]+) => (/.+) \(0x", listing, re.MULTILINE)
    return re.findall(r"^\t(/\S+) ", listing, re.MULTILINE), {name: Path(path) for name, path in libraries}


def shared_libraries(binaries: list[Path]) -> Tree:
    """Returns the libraries, the loaders and the ld.so.cache that the programs need in an image."""
    loaders, found = linked_with(binaries)
    if "libc.so.6" not in found:
        raise Failure("this Python is not linked against glibc", "Build the bundle on a glibc host.")
    found = {name: found["libc.so.6"].with_name(name) for name in (*_BESIDE_LIBC, *_NAME_SERVICES)} | found
    tree: Tree = {f"{LIBRARIES}/{name}": path for name, path in found.items() if path.exists()}
    flags = ldcache.FLAGS[elf.MACHINES[os.uname().machine], 64]
    entries = [ldcache.Entry(os.path.basename(path).encode(), path.encode(), flags) for path in tree]
    tree[ldcache.PATH] = ldcache.serialize(ldcache.with_entries(ldcache.Cache([], []), entries))
    return tree | {loader: Path(loader) for loader in loaders}


def _runtimes_and_inits(settings: RuntimeSettings) -> Tree:
    """Returns every installed runtime and init, since an agent's config may name any of them.

    Those that this machine would choose are the bundle's defaults."""
    chosen = {DEFAULT_RUNTIME: find_runtime(settings), DEFAULT_INIT: find_init(settings)}
    found = {os.path.basename(path): Path(path) for path in (*every_program(), *chosen.values())}
    tree: Tree = {f"{PROGRAMS}/{name}": path for name, path in found.items()}
    tree |= {f"/usr/local/bin/{name}": Symlink(f"{PROGRAMS}/{name}") for name in found}
    return tree | {f"{PROGRAMS}/{name}": Symlink(os.path.basename(path)) for name, path in chosen.items()}


def executor_tree(runtime: RuntimeSettings) -> Tree:
    if os.path.isdir(f"{sys.prefix}/{BUNDLED}"):
        raise Failure("a bundle cannot build another", "Use a gpuexec that pip installed.")
    tree = _python() | _runtimes_and_inits(runtime)
    if certificates := next(filter(os.path.isfile, CA_BUNDLES), None):
        tree[ssl.get_default_verify_paths().openssl_cafile] = Path(certificates)
    tree |= {f"/bin/{name}": Path("/bin", name) for name in _TOOLS}
    if mksquashfs := programs.find_program("mksquashfs"):
        tree["/usr/local/bin/mksquashfs"] = Path(mksquashfs)
    tree |= shared_libraries([path for path in tree.values() if isinstance(path, Path) and _is_elf(path)])
    tree |= {
        "/etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n",
        "/etc/group": b"root:x:0:\n",
        "/var/run": Symlink("/run"),
    }
    for folder in ("/dev", "/proc", "/root", "/run", "/sys", "/tmp", "/var/lib", MOUNT_POINT):
        tree[folder] = None
    return tree
