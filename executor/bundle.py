"""Gathers the executor's own root filesystem from this machine: Python, gpuexec, the runtime and the init."""

import importlib.util
import marshal
import os
import re
import ssl
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import executor
import isolators
from executor.config import RuntimeSettings
from executor.images.writer import Link, Tree
from executor.runtimes.installed import find_init, find_runtime
from isolators import elf, ldcache, programs
from isolators.errors import Failure
from isolators.gpu.locate import MOUNT_POINT

# Mesos mounts the driver only into an image that sets this.
ENVIRONMENT = (f"PATH={programs.SYSTEM_PATH}", "NVIDIA_VISIBLE_DEVICES=all")

PREFIX = "/opt/gpuexec"
LIBRARIES = "/usr/lib/gpuexec"
# The executor's dependencies; the others are the client's.
_DISTRIBUTIONS = (
    *("isal", "msgspec", "nvidia-ml-py", "PyYAML", "tenacity", "zstandard", "kazoo"),
    *("docker", "requests", "urllib3", "idna", "certifi", "charset-normalizer"),
)
_LEFT_OUT = re.compile(
    r"__pycache__|site-packages|dist-packages|test|idlelib|tkinter|turtledemo|ensurepip|lib2to3|pydoc_data|config-.*"
    r"|sitecustomize.py|(_test|_tkinter|_curses|_dbm|_gdbm|_sqlite3|readline|nis|xx).*\.so"
)
# NVML and name look-ups load these at run time, so ldd does not list them.
_BESIDE_LIBC = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libm.so.6", "libgcc_s.so.1", "libresolv.so.2")
_NAME_SERVICES = ("libnss_files.so.2", "libnss_dns.so.2")
_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_COMMANDS = {"gpuexec-executor": "executor.mesos.main", "gpuexec": "executor.cli.main"}
_UNCHECKED_HASH = (1).to_bytes(4, "little")


def _walk(folder: Path, left_out: re.Pattern[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not left_out.fullmatch(path.name):
            yield from _walk(path, left_out) if path.is_dir() else [path] * path.is_file()


def _bytecode(source: Path, path_in_image: str) -> bytes:
    """Without it every executor would compile all that it imports. Only the standard library's own cache
    is trusted to be current."""
    cached = Path(importlib.util.cache_from_source(str(source)))
    if "site-packages" not in path_in_image and cached.is_file():
        code = cached.read_bytes()[16:]
    else:
        code = marshal.dumps(compile(source.read_bytes(), path_in_image, "exec", dont_inherit=True))
    return importlib.util.MAGIC_NUMBER + _UNCHECKED_HASH + bytes(8) + code


def _python() -> Tree:
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    home, stdlib = f"{PREFIX}/{sys.platlibdir}/{name}", Path(sysconfig.get_path("stdlib"))
    files = {f"{home}/{path.relative_to(stdlib)}": path for path in _walk(stdlib, _LEFT_OUT)}
    packages = f"{PREFIX}/site-packages"
    for package in (executor, isolators):
        folder = Path(package.__path__[0])
        files |= {
            f"{packages}/{p.relative_to(folder.parent)}": p for p in _walk(folder, re.compile("__pycache__"))
        }
    for distribution in _DISTRIBUTIONS:
        for file in metadata.files(distribution) or ():
            if ".." not in file.parts and file.suffix != ".pyc" and not file.name.startswith("_cffi"):
                files[f"{packages}/{file}"] = Path(str(file.locate()))
    tree: Tree = {f"{PREFIX}/bin/python3": Path(sys.executable).resolve(), **files}
    for path, source in files.items():
        if path.endswith(".py"):
            tree[importlib.util.cache_from_source(path, optimization="")] = _bytecode(source, path)
    # Python finds its prefix by these two, and this file adds our packages whatever its distribution patched.
    tree[f"{home}/lib-dynload/.keep"] = b""
    tree[f"{home}/sitecustomize.py"] = b"import sys\nsys.path.append(sys.prefix + '/site-packages')\n"
    for command, module in _COMMANDS.items():
        script = f"#!{PREFIX}/bin/python3 -I\nfrom {module} import main\nraise SystemExit(main())\n"
        tree[f"/usr/local/bin/{command}"] = script.encode()
    return tree


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _shared_libraries(binaries: list[Path]) -> Tree:
    if (ldd := programs.find_program("ldd")) is None:
        raise Failure("ldd was not found", "Install it: `apt-get install libc-bin`.")
    listing = subprocess.run([ldd, *binaries], capture_output=True, text=True, check=False).stdout
    found = {
        name: Path(path) for name, path in re.findall(r"^\t([^/\s]+) => (/.+) \(0x", listing, re.MULTILINE)
    }
    if "libc.so.6" not in found:
        raise Failure("this Python is not linked against glibc", "Build the bundle on a glibc host.")
    found = {name: found["libc.so.6"].with_name(name) for name in (*_BESIDE_LIBC, *_NAME_SERVICES)} | found
    tree: Tree = {f"{LIBRARIES}/{name}": path for name, path in found.items() if path.exists()}
    flags = ldcache.FLAGS[elf.MACHINES[os.uname().machine], 64]
    entries = [ldcache.Entry(os.path.basename(path).encode(), path.encode(), flags) for path in tree]
    tree[ldcache.PATH] = ldcache.serialize(ldcache.with_entries(ldcache.Cache([], []), entries))
    return tree | {loader: Path(loader) for loader in re.findall(r"^\t(/\S+) ", listing, re.MULTILINE)}


def executor_tree(runtime: RuntimeSettings) -> Tree:
    tree = _python()
    program, init = find_runtime(runtime), find_init(runtime)
    tree[f"/usr/local/bin/{'crun' if 'crun' in os.path.basename(program) else 'runc'}"] = Path(program)
    # The name only has to be one that the executor looks for.
    tree["/usr/local/bin/catatonit"] = Path(init)
    if certificates := next(filter(os.path.isfile, _CA_BUNDLES), None):
        tree[ssl.get_default_verify_paths().openssl_cafile] = Path(certificates)
    tree["/bin/sh"] = Path("/bin/sh")
    tree |= _shared_libraries([path for path in tree.values() if isinstance(path, Path) and _is_elf(path)])
    tree |= {
        "/etc/passwd": b"root:x:0:0:root:/root:/bin/sh\n",
        "/etc/group": b"root:x:0:\n",
        "/var/run": Link("/run"),
    }
    for folder in ("/dev", "/proc", "/root", "/run", "/sys", "/tmp", "/var/lib", MOUNT_POINT):
        tree[folder] = None
    return tree
