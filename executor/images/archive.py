"""Reads local images: OCI layouts, and `docker save` output of every generation, packed or not."""

import io
import os
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from executor.images import manifest
from executor.images.model import MAX_LAYERS, MAX_METADATA_BYTES, ImageError
from executor.images.source import Blob, ImageSource, image_source
from executor.images.streams import Hashed, buffered, decompressed
from isolators.base.rootfs import Root

_MAX_MEMBERS = 100_000
_MAX_LINKS = 8
_NOT_AN_IMAGE = "Make it with `docker save`. For a plain tar of files, unpack it and name the folder."


class _SavedImage(Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None


class _Slice:
    """Reads a part of a file by position, so that children can share the archive's descriptor."""

    def __init__(self, fd: int, offset: int, size: int) -> None:
        self._fd, self._offset, self._end = fd, offset, offset + size

    def read(self, size: int, /) -> bytes:
        data = os.pread(self._fd, min(size, self._end - self._offset), self._offset)
        self._offset += len(data)
        return data


Members = Callable[[str], Blob | None]
"""Finds a file of an archive or a layout by its name, or returns None."""


class _BoundedReader(io.BufferedReader):
    """Refuses large reads, since tarfile reads an extended header whole, however large it claims to be."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= MAX_METADATA_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def tar_members(fd: int) -> Members:
    entries: dict[str, tarfile.TarInfo] = {}
    try:
        os.lseek(fd, 0, os.SEEK_SET)
        with _BoundedReader(io.FileIO(fd, closefd=False)) as file, tarfile.TarFile(fileobj=file) as tar:
            for count, entry in enumerate(tar):
                if count >= _MAX_MEMBERS:
                    raise ImageError(f"it has more than {_MAX_MEMBERS} members", _NOT_AN_IMAGE)
                entries[os.path.normpath(entry.name)] = entry
    except (tarfile.TarError, RecursionError, ValueError) as error:
        raise ImageError(f"it is not a whole tar archive ({error})", "Save or copy it again.") from error

    def find(name: str) -> Blob | None:
        # Docker stores a repeated layer as a link to the first copy.
        for _ in range(_MAX_LINKS):
            if (entry := entries.get(os.path.normpath(name))) is None:
                break
            if entry.isreg():
                return Blob(entry.size, partial(_Slice, fd, entry.offset_data, entry.size))
            name = os.path.join(os.path.dirname(name) if entry.issym() else "", entry.linkname)
        return None

    return find


def folder_members(path: str) -> Members:
    def open_member(name: str) -> _Slice:
        with Root(path) as root, root.open(name) as fd:
            return _Slice(os.dup(fd), 0, os.fstat(fd).st_size)

    def find(name: str) -> Blob | None:
        with Root(path) as root:
            found = root.find(name) if "\0" not in name and root.is_file(name) else None
        return Blob(found[1].st_size, partial(open_member, name)) if found else None

    return find


def _member(members: Members, name: str) -> Blob:
    if (blob := members(name)) is None:
        raise ImageError(f"it lacks {name[:200]}")
    return blob


def _read(members: Members, name: str) -> bytes:
    return _member(members, name).open().read(MAX_METADATA_BYTES + 1)


def _only(images: Iterable[object]) -> None:
    if (count := len(set(images))) != 1:
        raise ImageError(f"it holds {count} images", "Save one image to an archive of its own.")


def _platform(members: Members, image: _SavedImage) -> manifest.Platform:
    return manifest.decode(_read(members, image.config), manifest.Platform, "the image's config")


def _saved(members: Members) -> ImageSource:
    images = manifest.decode(_read(members, "manifest.json"), list[_SavedImage], "manifest.json")
    ours = [image for image in images if _platform(members, image).is_ours]
    if not ours and members("index.json"):
        # With containerd's store, Docker names only the saving host's platform here, and all in the index.
        # The index also lists platforms that were never pulled, and so are not in the archive.
        with suppress(ImageError):
            return _oci_layout(members)
    if images and not ours:
        raise manifest.not_for_this_host(_platform(members, image) for image in images)
    _only(image.config for image in ours)
    manifest.check_layer_count(len(names := ours[0].layers or []))
    return image_source(_read(members, ours[0].config), [_member(members, name) for name in names])


def _oci_layout(members: Members) -> ImageSource:
    def path(digest: str) -> str:
        return f"blobs/{digest.replace(':', '/')}"

    index = _read(members, "index.json")
    entries = manifest.decode(index, manifest.Manifest, "index.json").manifests or []
    if ours := [entry.digest for entry in manifest.best_for_this_host(entries)]:
        _only(ours)
    config, layers = manifest.select(index, lambda digest: _read(members, path(digest)))
    blobs = [_member(members, path(layer.digest))._replace(digest=layer.digest) for layer in layers]
    return image_source(manifest.verified(_read(members, path(config.digest)), config.digest), blobs)


def _legacy(members: Members) -> ImageSource:
    """Reads Docker's layout before 1.10, and Mesos's: a chain of layers with no digests."""
    tags = manifest.decode(_read(members, "repositories"), dict[str, dict[str, str]], "repositories")
    _only(tops := [top for repository in tags.values() for top in repository.values()])
    chain = [tops[0]]
    while len(chain) <= MAX_LAYERS:
        layer = manifest.decode(_read(members, f"{chain[0]}/json"), manifest.ConfigFile, "a layer's json")
        if not layer.parent:
            break
        chain.insert(0, layer.parent)
    manifest.check_layer_count(len(chain))
    blobs = [_member(members, f"{name}/layer.tar") for name in chain]
    diff_ids = [Hashed(decompressed(buffered(blob.open()))).digest() for blob in blobs]
    return image_source(_read(members, f"{tops[0]}/json"), blobs, diff_ids)


def read_image(members: Members) -> ImageSource:
    for marker, reader in (("manifest.json", _saved), ("index.json", _oci_layout), ("repositories", _legacy)):
        if members(marker):
            return reader(members)
    raise ImageError("it has no manifest.json, index.json or repositories file", _NOT_AN_IMAGE)
