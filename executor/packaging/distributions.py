"""Finds the Python packages that a bundle needs: gpuexec, its installed plugins, and what they require."""

import importlib.util
import json
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from isolators.contract import PLUGIN_GROUP
from isolators.errors import Failure

# A bundle leaves out scripts, bytecode, and the copy of zstandard that only PyPy loads.
_UNUSED = re.compile(r"^\.\./|\.pyc$|^zstandard/_cffi")
_CACHES = re.compile(r"__pycache__|\.git")


def walk(folder: Path, left_out: re.Pattern[str]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if left_out.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from walk(path, left_out)
        elif path.is_file():
            yield path


def _name(distribution: metadata.Distribution) -> str:
    return canonicalize_name(distribution.name)


def _installed(name: str, wanted_by: str) -> metadata.Distribution:
    try:
        return metadata.distribution(name)
    except metadata.PackageNotFoundError:
        raise Failure(
            f"{wanted_by} needs the package {name}, which is not installed",
            f"Install it beside gpuexec: `pip install {name}`.",
        ) from None


def _needed() -> dict[str, metadata.Distribution]:
    plugins = [entry.dist for entry in metadata.entry_points(group=PLUGIN_GROUP) if entry.dist]
    pending = [(distribution, "") for distribution in (*plugins, _installed("gpuexec", "a bundle"))]
    found: dict[tuple[str, str], metadata.Distribution] = {}
    while pending:
        distribution, extra = pending.pop()
        if (key := (_name(distribution), extra)) not in found:
            found[key] = distribution
            for need in map(Requirement, distribution.requires or ()):
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    pending += [(_installed(need.name, key[0]), each) for each in ("", *need.extras)]
    return {name: distribution for (name, _), distribution in found.items()}


def _is_editable(distribution: metadata.Distribution) -> bool:
    return bool(
        json.loads(distribution.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable")
    )


def _top_modules(distribution: metadata.Distribution) -> set[str]:
    """Returns the names of a distribution's top-level modules.

    Only setuptools lists them. Other builders leave a .pth file that names the source folder."""
    names = {entry.module.partition(".")[0] for entry in distribution.entry_points.select(group=PLUGIN_GROUP)}
    if listed := distribution.read_text("top_level.txt"):
        return names | set(listed.split())
    for file in distribution.files or ():
        for line in file.read_text().splitlines() if file.suffix == ".pth" else ():
            if line.startswith("/"):
                names |= {path.parent.name for path in Path(line).glob("*/__init__.py")} - {"test", "tests"}
    return names | {_name(distribution).replace("-", "_")}


def _module_files(name: str) -> dict[str, Path]:
    if (spec := importlib.util.find_spec(name)) is None:
        return {}
    if spec.submodule_search_locations is None:
        return {Path(spec.origin).name: Path(spec.origin)} if spec.has_location and spec.origin else {}
    folders = filter(Path.is_dir, map(Path, spec.submodule_search_locations))
    return {f"{name}/{path.relative_to(top)}": path for top in folders for path in walk(top, _CACHES)}


def _files(name: str, distribution: metadata.Distribution) -> Iterator[tuple[str, Path | bytes]]:
    if distribution.read_text("RECORD") and not _is_editable(distribution):
        for file in distribution.files or ():
            if not _UNUSED.search(str(file)) and (source := Path(str(file.locate()))).is_file():
                yield str(file), source
        return
    # An editable install, or a package of the operating system's, does not list its files.
    for module in _top_modules(distribution):
        yield from _module_files(module).items()
    folder = f"{name.replace('-', '_')}-{distribution.version}.dist-info"
    described = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    yield f"{folder}/METADATA", described.encode()
    yield f"{folder}/entry_points.txt", (distribution.read_text("entry_points.txt") or "").encode()


def package_files() -> dict[str, Path | bytes]:
    """Returns the files of every package that a bundle needs, by their paths below site-packages."""
    return dict(file for name, distribution in _needed().items() for file in _files(name, distribution))
