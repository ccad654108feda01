"""Installs a real Apache Mesos 1.11.0 master and agent, for machines that have none.

No distribution packages Mesos. Apache's own `mesos.scheduler` archive for Python holds all of it in one
library, and main.cpp gives that a main().
"""

import fcntl
import hashlib
import importlib.util
import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from isolators.base.storage import read_text
from isolators.errors import Failure, step

_HERE = Path(__file__).parent
_BUILD_SECONDS = 600
_STAMP = "complete"
_OR_YOUR_OWN = "Or put mesos-master and mesos-agent on PATH."
_PACKAGES = f"Run `apt-get install g++ libsasl2-2 libsasl2-modules`. {_OR_YOUR_OWN}"
ARCHIVE = "mesos.scheduler-1.11.0.linux-x86_64.tar.gz"
SHA256 = "1d376f20bca6d05ee8b90c1c123a452b28753497ccc2f1c80ea3ac94c12e8f6e"
PROGRAMS = ("mesos-master", "mesos-agent", "mesos-containerizer")

# Mesos's library was linked on Ubuntu 16.04 against these libraries, for features that stay switched off here
# (TLS, downloads, registry diffs, Python 2). Each is replaced by a placeholder with the functions that match
# its pattern, which stop the program if they are called.
PLACEHOLDERS = {
    "libssl.so.1.0.0": r"(SSL|TLS|PEM_read_bio_SSL)",
    "libcrypto.so.1.0.0": r"\w+@OPENSSL",
    "libcurl.so.4": r"curl_",
    "libsvn_subr-1.so.1": r"svn_",
    "libsvn_delta-1.so.1": r"_?Py",
    "libapr-1.so.0": r"apr_",
}


def _run(*argv: str | Path, text: str = "", remedy: str = _PACKAGES) -> str:
    env = os.environ | {"COLUMNS": "1000"}
    try:
        done = subprocess.run(
            argv, input=text, capture_output=True, text=True, env=env, timeout=_BUILD_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(f"cannot install Mesos: {error}", remedy) from error
    if done.returncode:
        raise Failure(f"cannot install Mesos: {argv[0]} failed: {done.stderr.strip()[-500:]}", remedy)
    return done.stdout


def _index_url() -> str:
    """Returns the index that pip uses. Its help shows that, whichever file or variable chose it."""
    pip = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else ["pip3"]
    help_text = _run(*pip, "download", "--help", remedy=f"Install pip. {_OR_YOUR_OWN}")
    return str(re.findall(r"--index-url.*?\(default (\S+?)\)", help_text, re.DOTALL)[0]).rstrip("/")


def _download(library: Path) -> None:
    """Fetches the library from pip's index. pip itself refuses the archive, which has no setup.py."""
    page, remedy = f"{_index_url()}/mesos-scheduler/", f"Check the network and pip's index. {_OR_YOUR_OWN}"
    try:
        links = re.findall(r'href="([^"]+)"', urllib.request.urlopen(page, timeout=60).read().decode())
        if (link := next((link for link in links if ARCHIVE in link), None)) is None:
            raise Failure(f"pip's index does not have {ARCHIVE}", remedy)
        archive = urllib.request.urlopen(urllib.parse.urljoin(page, link), timeout=60).read()
    except (OSError, HTTPException) as error:
        raise Failure(f"cannot download Mesos: {error}", remedy) from error
    if hashlib.sha256(archive).hexdigest() != SHA256:
        raise Failure(f"{ARCHIVE} does not match its pinned hash", remedy)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        content = tar.extractfile(next(member for member in tar if member.name.endswith("/_scheduler.so")))
        assert content
        library.with_suffix(".part").write_bytes(content.read())
    library.with_suffix(".part").rename(library)


def _build_placeholders(library: Path) -> None:
    symbols = [line.split()[-1] for line in _run("nm", "-D", "--undefined-only", library).splitlines()]
    for soname, pattern in PLACEHOLDERS.items():
        mine = [s for s in symbols if re.match(pattern, s) and not s.startswith("SSLeay")]
        mine += [s for s in symbols if s.startswith("SSLeay") and "crypto" in soname]
        symbols = [s for s in symbols if s not in mine]
        source, versions = "#include <stdio.h>\n#include <stdlib.h>\n", defaultdict(list)
        for symbol in mine:
            name, _, version = symbol.partition("@")
            source += f'void {name}(void) {{ fputs("{name} is not in this lab\\n", stderr); abort(); }}\n'
            if version:
                versions[version].append(name)
        script = library.with_name(f"{soname}.map")
        script.write_text("".join(f"{v} {{ {'; '.join(names)}; }};\n" for v, names in versions.items()))
        flags = [f"-Wl,-soname,{soname}"]
        if versions:
            flags.append(f"-Wl,--version-script,{script}")
        _run("gcc", "-shared", "-fPIC", "-xc", "-", *flags, "-o", library.with_name(soname), text=source)
        script.unlink()


def _build(prefix: Path) -> None:
    if os.uname().machine != "x86_64":
        remedy = "Put mesos-master and mesos-agent on PATH."
        raise Failure("the Mesos that gpuexec can install is for x86-64", remedy)
    if missing := [tool for tool in ("gcc", "g++", "nm") if not shutil.which(tool)]:
        raise Failure(f"installing Mesos needs {', '.join(missing)}", _PACKAGES)
    lib, programs = prefix / "lib", prefix / "bin"
    lib.mkdir(parents=True, exist_ok=True)
    programs.mkdir(exist_ok=True)
    if not (library := lib / "libmesos.so").exists():
        _download(library)
    _build_placeholders(library)
    program = programs / PROGRAMS[0]
    source = "-std=c++17", "-O1", f'-DBIN_DIR="{programs}"', _HERE / "main.cpp"
    linking = f"-L{lib}", "-Wl,--no-as-needed", "-lmesos", f"-Wl,--disable-new-dtags,-rpath,{lib}"
    _run("g++", *source, "-o", program, "-rdynamic", *linking, "-Wl,--allow-shlib-undefined")
    if lacking := re.findall(r"(\S+) => not found", _run("ldd", program)):
        raise Failure(f"Mesos needs {lacking[0]}", _PACKAGES)
    for name in PROGRAMS[1:]:
        (programs / name).unlink(missing_ok=True)
        os.link(program, programs / name)
    Path(shutil.copy(_HERE / "fetcher.py", programs / "mesos-fetcher")).chmod(0o755)


def _wait_for_lock(lock: io.TextIOWrapper) -> None:
    deadline = time.monotonic() + _BUILD_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.2)
    raise Failure("another process is still installing Mesos", f"`lslocks` shows which has {lock.name}.")


def _digest_of_sources() -> str:
    sources = b"".join((_HERE / name).read_bytes() for name in ("lab.py", "main.cpp", "fetcher.py"))
    return hashlib.sha256(sources).hexdigest()[:12]


def _is_current(prefix: Path) -> bool:
    return read_text(str(prefix / _STAMP)) == _digest_of_sources()


def install(prefix: Path) -> Path:
    """Installs Mesos in `prefix`, unless that has one built from these same sources.

    Returns the folder of the programs, which have that path compiled in and cannot be moved."""
    if not _is_current(prefix):
        print(f"gpuexec: installing Apache Mesos 1.11 in {prefix}, once", file=sys.stderr)
        with step(f"install Mesos in {prefix}"):
            prefix.mkdir(parents=True, exist_ok=True)
            with (prefix / "lock").open("w") as lock:
                _wait_for_lock(lock)
                if not _is_current(prefix):
                    (prefix / _STAMP).unlink(missing_ok=True)
                    _build(prefix)
                    (prefix / _STAMP).write_text(_digest_of_sources())
    return prefix / "bin"


def find_or_install() -> Path:
    """Returns the folder of the Mesos on PATH, or else of one that it installs in the user's cache."""
    if shutil.which("mesos-master") and (agent := shutil.which("mesos-agent")):
        return Path(agent).absolute().parent
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    return install(cache / f"gpuexec/mesos-1.11.0-{_digest_of_sources()}")
