"""Decides which of the real routers a simulated host has, as an operator would: by what is installed."""

import shutil
from pathlib import Path

from support import need

NAMES = "pasta", "slirp4netns"
_LAB = Path(__file__).parents[2].joinpath(".lab/pasta").resolve()


def install_pasta(host, suite="trixie"):
    """Puts the pasta of that Debian release first on the host's PATH, and returns its path."""
    need((_LAB / suite).is_dir(), "Debian's pasta")
    # The files are copied, because not every user can reach the checkout.
    (folder := host.folder / f"pasta-{suite}").mkdir()
    if suite == "bookworm":
        shutil.copy(_LAB / suite / "usr/bin/pasta", folder)
    else:
        # This pasta needs a newer glibc than the machine may have, and under a loader of its own it cannot
        # find its AVX2 build.
        build = "pasta.avx2" if " avx2" in Path("/proc/cpuinfo").read_text() else "pasta"
        [libc] = (_LAB / suite).glob("usr/lib/*/libc.so.6")
        [loader] = libc.parent.glob("ld-linux-*")
        shutil.copy(libc, folder), shutil.copy(loader, folder / "loader")
        shutil.copy(_LAB / suite / "usr/bin" / build, folder / "pasta.real")
        script = f'#!/bin/bash\nexec {folder}/loader --library-path {folder} {folder}/pasta.real "$@"\n'
        (folder / "pasta").write_text(script), (folder / "pasta").chmod(0o755)
    host.env["PATH"] = f"{folder}:{host.env['PATH']}"
    return folder / "pasta"


def remove(host, name):
    """Hides a program in the simulated host alone."""
    for path in {Path(folder, name).resolve() for folder in host.env["PATH"].split(":")}:
        if path.is_file():
            host.output("mount", "--bind", "/dev/null", path)


def with_only(name, host):
    """Leaves the host with that router alone, so that no other can stand in for it. Returns the host."""
    if name == "pasta":
        install_pasta(host), remove(host, "slirp4netns")
    else:
        need(shutil.which("slirp4netns"), "slirp4netns")
        remove(host, "pasta")
    return host


def running(host):
    """Maps the pid of each router that runs on the host to its name."""
    marks = {"pasta": " --config-net ", "slirp4netns": " --configure "}
    return {pid: name for pid, line in host.processes().items() for name in NAMES if marks[name] in line}
