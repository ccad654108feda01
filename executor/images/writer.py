"""Writes a one-layer image archive that Docker, gpuexec and a Mesos agent's image folder all read."""

import hashlib
import io
import json
import os
import tarfile
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

from executor.images.manifest import architecture
from isolators.base import storage


class Symlink(NamedTuple):
    target: str


# Maps each absolute path to a file to copy, a file's content, a symbolic link, or None for a folder.
Tree = dict[str, Path | bytes | Symlink | None]


def _add_file(tar: tarfile.TarFile, name: str, content: IO[bytes], mode: int = 0o644) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = content.seek(0, os.SEEK_END), mode
    content.seek(0)
    tar.addfile(entry, content)


def write_tar(tree: Tree, output: IO[bytes]) -> None:
    folders: Tree = {str(parent): None for path in tree for parent in Path(path).parents[:-1]}
    with tarfile.open(fileobj=output, mode="w") as tar:
        for path, source in sorted((folders | tree).items()):
            entry = tarfile.TarInfo(path.lstrip("/"))
            if isinstance(source, Path):
                with source.open("rb") as file:
                    _add_file(tar, entry.name, file, 0o755 if source.stat().st_mode & 0o111 else 0o644)
            elif isinstance(source, bytes):
                _add_file(tar, entry.name, io.BytesIO(source), 0o755 if source.startswith(b"#!") else 0o644)
            else:
                entry.type, entry.linkname = (
                    (tarfile.SYMTYPE, source.target) if source else (tarfile.DIRTYPE, "")
                )
                entry.mode = 0o1777 if path == "/tmp" else 0o755
                tar.addfile(entry)


def write_image(path: str, name: str, tree: Tree, config: Mapping[str, Any]) -> None:
    """Writes the archive, which appears whole or not at all. The same files give the same bytes."""
    folder, file_name = os.path.split(os.path.abspath(path))
    repository, _, tag = name.partition(":")
    partial = f"{folder}/.{file_name}.{storage.random_name()}"
    with tempfile.TemporaryFile(dir=folder) as layer:
        write_tar(tree, layer)
        layer.seek(0)
        diff_id = hashlib.file_digest(layer, "sha256").hexdigest()
        common = {"architecture": architecture(), "os": "linux", "config": config}
        image = {**common, "rootfs": {"type": "layers", "diff_ids": [f"sha256:{diff_id}"]}}
        # Mesos caches a layer and its config by this one id, so it must cover both.
        image_id = hashlib.sha256(json.dumps(image).encode()).hexdigest()
        tags = [f"{repository}:{tag or 'latest'}"]
        documents = {
            "manifest.json": [
                {"Config": f"{image_id}.json", "RepoTags": tags, "Layers": [f"{image_id}/layer.tar"]}
            ],
            "repositories": {repository: {tag or "latest": image_id}},
            f"{image_id}.json": image,
            f"{image_id}/json": {**common, "id": image_id},
            f"{image_id}/VERSION": 1.0,
        }
        try:
            with tarfile.open(partial, "x") as tar:
                for member, document in documents.items():
                    _add_file(tar, member, io.BytesIO(json.dumps(document).encode()))
                _add_file(tar, f"{image_id}/layer.tar", layer)
            os.rename(partial, path)
        finally:
            storage.remove_file(partial)
