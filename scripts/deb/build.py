"""Builds the .deb, and prints its path. scripts/package runs this, and installs what it needs.

The package holds a virtual environment on the system's Python, with packages for each Python version that is
served. So one file suits every release of Debian and Ubuntu that has one of those, and outlives an upgrade.
"""

import argparse
import gzip
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from man_pages import man_pages

from executor import __version__
from executor.cli.completion import script_for

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[1]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
PREFIX = "usr/lib/gpuexec"
MINORS = range(11, 15)
GLIBC_MINOR = 28
COMPLETIONS = {
    "bash": "usr/share/bash-completion/completions/gpuexec",
    "zsh": "usr/share/zsh/vendor-completions/_gpuexec",
    "fish": "usr/share/fish/vendor_completions.d/gpuexec.fish",
}


def run(*argv: str | Path) -> str:
    done = subprocess.run(argv, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"scripts/package: {' '.join(map(str, argv[:4]))} ... exited {done.returncode}")
    return done.stdout.strip()


def put(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def build_wheel(work: Path) -> Path:
    """Builds the wheel from a copy of the source, or setuptools would add what an earlier build had left."""
    source = work / "source"
    for name in "executor", "isolators":
        shutil.copytree(CHECKOUT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(CHECKOUT / name, source)
    run(sys.executable, "-m", "pip", "-qq", "wheel", "--no-deps", "-w", work, source)
    return next(work.glob("gpuexec-*.whl"))


def add_packages(root: Path, wheel: Path) -> None:
    """Installs gpuexec and its pinned dependencies once for each Python version that is served.

    pip judges a dependency's markers by the Python that it runs on, so it runs on the oldest, which needs the
    most packages."""
    pip = sys.executable, "-m", "pip", "--python", CHECKOUT / f".lab/python3.{MINORS[0]}/bin/python", "-qq"
    tags = "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, GLIBC_MINOR + 1))
    options = ["--no-compile", "--only-binary=:all:", *(f"--platform={t}_{os.uname().machine}" for t in tags)]
    wanted = f"--constraint={CHECKOUT / 'constraints.txt'}", f"{wheel}[observer]"
    for minor in MINORS:
        target = root / PREFIX / f"lib/python3.{minor}/site-packages"
        run(*pip, "install", f"--target={target}", f"--python-version=3.{minor}", *options, *wanted)
        shutil.rmtree(target / "bin")
        # direct_url.json names this build's folder, and only PyPy loads zstandard's _cffi.
        for path in *target.glob("gpuexec-*/direct_url.json"), *target.glob("zstandard/_cffi*"):
            path.unlink()
        run("strip", "--strip-debug", *target.rglob("*.cpython-*.so"))


def link_duplicates(folder: Path) -> None:
    """Replaces identical files with hard links, since most are the same for every Python version."""
    first: dict[bytes, Path] = {}
    for path in files_in(folder):
        if (original := first.setdefault(hashlib.sha256(path.read_bytes()).digest(), path)) != path:
            path.unlink()
            path.hardlink_to(original)


def add_programs(root: Path) -> None:
    put(root / PREFIX / "pyvenv.cfg", "home = /usr/bin\ninclude-system-site-packages = false\n")
    (root / "usr/bin").mkdir()
    for name, entry in PROJECT["scripts"].items():
        module, _, function = entry.partition(":")
        script = f"#!/{PREFIX}/bin/python\nfrom {module} import {function}\nraise SystemExit({function}())\n"
        put(root / PREFIX / "bin" / name, script, 0o755)
        (root / "usr/bin" / name).symlink_to(f"../lib/gpuexec/bin/{name}")
    (root / PREFIX / "bin/python").symlink_to("../../../bin/python3")


def add_shared_files(root: Path) -> None:
    for shell, path in COMPLETIONS.items():
        put(root / path, script_for(shell))
    for name, page in man_pages().items():
        put(root / f"usr/share/man/man1/{name}.1.gz", gzip.compress(page.encode(), mtime=0))
    for unit in HERE.glob("*.service"):
        put(root / "usr/lib/systemd/system" / unit.name, unit.read_bytes())
    for path in CHECKOUT / "README.md", *files_in(CHECKOUT / "docs"), *files_in(CHECKOUT / "configs"):
        mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
        put(root / "usr/share/doc/gpuexec" / path.relative_to(CHECKOUT), path.read_bytes(), mode)
    (root / "etc/gpuexec/config.d").mkdir(parents=True)


def add_control_files(root: Path, version: str, architecture: str) -> None:
    files = files_in(root)
    control = (HERE / "control").read_text()
    control = control.format(
        version=version,
        architecture=architecture,
        maintainer=os.environ.get("DEBEMAIL", "gpuexec <root@localhost>"),
        kibibytes=sum({path.stat().st_ino: path.stat().st_size for path in files}.values()) >> 10,
        oldest_python=f"3.{MINORS.start}",
        too_new_python=f"3.{MINORS.stop}",
        glibc=f"2.{GLIBC_MINOR}",
    )
    sums = (f"{hashlib.md5(path.read_bytes()).hexdigest()}  {path.relative_to(root)}\n" for path in files)
    put(root / "DEBIAN/md5sums", "".join(sums))
    put(root / "DEBIAN/control", control)
    put(root / "DEBIAN/triggers", (HERE / "triggers").read_bytes())
    for name in "postinst", "prerm", "postrm":
        put(root / "DEBIAN" / name, (HERE / name).read_bytes(), 0o755)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/package", description="Builds gpuexec's .deb.")
    parser.add_argument("folder", nargs="?", type=Path, default=CHECKOUT / "dist", help="by default dist/")
    parser.add_argument("--revision", type=int, default=1, help="raise it for a new build of one version")
    args = parser.parse_args()
    version, architecture = f"{__version__}-{args.revision}", run("dpkg", "--print-architecture")
    os.umask(0o022)
    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name, "root")
        add_packages(root, build_wheel(Path(name)))
        link_duplicates(root)
        add_programs(root)
        add_shared_files(root)
        add_control_files(root, version, architecture)
        package = args.folder.absolute() / f"gpuexec_{version}_{architecture}.deb"
        run("dpkg-deb", "--root-owner-group", "-Zxz", "-z3", "--build", root, package)
    print(package)


if __name__ == "__main__":
    main()
