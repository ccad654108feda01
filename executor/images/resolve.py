"""From a reference to an image."""

import os
import stat
from collections.abc import Callable

from executor.images.model import Image, ImageError
from executor.images.store import ImageRecord, ImageStore
from executor.job import is_local_image
from isolators import storage
from isolators.errors import describe_os_error, step


def _is_layout(folder: str) -> bool:
    markers = ("oci-layout", "index.json"), ("manifest.json", "repositories")
    return any(all(os.path.isfile(f"{folder}/{name}") for name in names) for names in markers)


def _stamp(path: str) -> str:
    names = ("index.json", "manifest.json") if os.path.isdir(path) else ()
    files = [os.stat(file) for file in (path, *(f"{path}/{name}" for name in names)) if os.path.exists(file)]
    return " ".join(f"{f.st_dev}:{f.st_ino}:{f.st_size}:{f.st_mtime_ns}:{f.st_ctime_ns}" for f in files)


def _import_local(store: ImageStore, path: str, stamp: str) -> ImageRecord:
    import io

    from executor.images import archive
    from executor.images.streams import CHUNK, decompressed

    fd = None
    if not os.path.isdir(path):
        with open(path, "rb") as file:
            assert isinstance(file, io.BufferedReader)
            if (inner := decompressed(file)) is file:
                fd = os.dup(file.fileno())
            else:
                # `docker save | gzip` puts its manifest last, so it must be unpacked before it is read.
                fd = os.open(store.folder, os.O_TMPFILE | os.O_RDWR, 0o600)
                with open(fd, "wb", closefd=False) as copy:
                    copy.writelines(iter(lambda: inner.read(CHUNK), b""))
    try:
        source = archive.read_image(archive.folder_members(path) if fd is None else archive.tar_members(fd))
        for layer in {layer.diff_id: layer for layer in source.layers}.values():
            store.add_layer(layer, lambda _: None)
    finally:
        if fd is not None:
            os.close(fd)
    return store.remember(path, stamp, source.id, source.config, [layer.diff_id for layer in source.layers])


def _local(store: ImageStore, path: str) -> Image:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        raise ImageError(describe_os_error(error), "Check the path.") from error
    if stat.S_ISDIR(mode) and not _is_layout(path):
        return Image(layers=[path])
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise ImageError("it is neither a file nor a folder", "Save the image to a file first.")
    stamp = _stamp(path)
    with step(f"store the image in {store.folder}"), storage.locked(store.name_folder(path)):
        record = store.record(path)
        return store.image(record if record and record.stamp == stamp else _import_local(store, path, stamp))


def resolve_image(
    reference: str, state_dir: str, host_path: Callable[[str], str] = os.path.realpath
) -> Image:
    """`host_path` resolves a local image's path, and refuses one that the job may not use."""
    try:
        if is_local_image(reference):
            return _local(ImageStore(state_dir), host_path(reference))
        raise ImageError(
            "it names a registry, and gpuexec runs local images only",
            "Use `docker save -o FILE.tar`; a path must start with / or . or end in .tar.",
        )
    except ImageError as error:
        raise ImageError(f"cannot use the image {reference}: {error.problem}", error.remedy) from error
