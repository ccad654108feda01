"""Gets an image into Docker's store: a registry's by a pull, and an archive's or a folder's by a copy."""

import hashlib
import os
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from executor.backends.docker.engine import Engine
from executor.images.model import Image, ImageConfig, ImageError
from executor.images.reference import Reference
from executor.images.registry.credentials import Credentials, host_login
from executor.images.request import ImageRequest
from isolators.base import log, storage
from isolators.base.rootfs import Root
from isolators.errors import Failure

_COPIES = "gpuexec.invalid"
_CHUNK = 1 << 20
_KINDS = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def _pull(engine: Engine, request: ImageRequest, reference: Reference) -> None:
    credentials = (
        host_login(reference.registry, reference.repository)
        if request.host_credentials and not request.auth
        else None
    )
    if request.auth:
        credentials = Credentials(request.auth.username, request.auth.password)
    # An empty table is passed on purpose: given None, the SDK would use the host's credentials.
    auth = dict(zip(("username", "password", "identitytoken"), credentials or (), strict=False))
    log.info("pulling %s with Docker", reference)
    with engine.doing(what := f"pull {reference}"):
        for event in engine.api.pull(
            reference.name, reference.version, stream=True, auth_config=auth, decode=True
        ):
            engine.check_event(event, what)


def pulled(engine: Engine, request: ImageRequest) -> Image:
    """Returns a registry's image from Docker's store, and has Docker pull it if need be."""
    reference, policy = Reference.parse(request.reference), request.pull or request.settings.pull
    found = engine.image(str(reference))
    if found is None and policy == "never":
        raise Failure(f"Docker lacks {reference}, and the pull policy is never", "Run `docker pull` first.")
    # Docker does not know whose credentials fetched an image, so a job that has no right to the host's
    # must show that it can pull it.
    if found is None or policy == "always" or not request.host_credentials:
        _pull(engine, request, reference)
        if (found := engine.image(str(reference))) is None:
            raise Failure(f"{reference} was removed from Docker just after its pull", "Try again.")
    try:
        config = msgspec.convert(found.get("Config") or {}, ImageConfig)
    except msgspec.ValidationError as error:
        raise ImageError(f"the config of {reference} is bad: {error}") from error
    return Image(layers=[], config=config, id=found["Id"].removeprefix("sha256:"))


def _walk(root: Root) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        folder = pending.pop()
        for path in (f"{folder}/{name}" for name in sorted(root.names(folder or "/"))):
            if (found := root.find(path, follow=False)) and stat.S_IFMT(found[1].st_mode) in _KINDS:
                yield path, found[1]
                if stat.S_ISDIR(found[1].st_mode):
                    pending.append(path)


def _file(root: Root, path: str, entry: tarfile.TarInfo) -> Iterator[bytes]:
    with root.open(path) as fd:
        entry.size = left = os.fstat(fd).st_size
        with suppress(OSError):
            capabilities = os.getxattr(fd, "security.capability").decode(errors="surrogateescape")
            entry.pax_headers = {"SCHILY.xattr.security.capability": capabilities}
        yield entry.tobuf()
        while left:
            if not (data := os.read(fd, min(left, _CHUNK))):
                raise ImageError(f"the image's {path} changed while it was read", "Try again.")
            left -= len(data)
            yield data
    if padding := -entry.size % tarfile.BLOCKSIZE:
        yield bytes(padding)


def _as_tar(root: Root) -> Iterator[bytes]:
    """Yields the files in `root` as a tar archive. tarfile's own walk is not used, because a link swapped
    into a rootfs folder could lead that walk out of the folder."""
    first_names: dict[tuple[int, int], str] = {}
    for path, found in _walk(root):
        entry = tarfile.TarInfo(path[1:])
        entry.type, entry.mode = _KINDS[stat.S_IFMT(found.st_mode)], stat.S_IMODE(found.st_mode)
        entry.uid, entry.gid, entry.mtime = found.st_uid, found.st_gid, int(found.st_mtime)
        if entry.issym():
            with root.locate(path, follow=False) as at:
                entry.linkname = os.readlink(at.name, dir_fd=at.folder_fd)
        elif entry.isreg() and found.st_nlink > 1:
            first = first_names.setdefault((found.st_dev, found.st_ino), entry.name)
            if first != entry.name:
                entry.type, entry.linkname = tarfile.LNKTYPE, first
        yield from _file(root, path, entry) if entry.isreg() else [entry.tobuf()]
    yield bytes(2 * tarfile.BLOCKSIZE)


def _stamp(folder: str) -> str:
    """Returns a digest that changes whenever a file in the folder does."""
    digest = hashlib.sha256()
    with Root(folder) as root:
        for path, found in _walk(root):
            digest.update(repr((path, found.st_ino, found.st_ctime_ns)).encode())
    return digest.hexdigest()


def copied(engine: Engine, image: Image, root: Root, source: str, state_dir: str) -> str:
    """Copies the files in `root` into Docker unless it has them, and returns Docker's name for that image. A
    source's new copy replaces its earlier copies."""
    repository = f"{_COPIES}/{hashlib.sha256(os.fsencode(source)).hexdigest()[:16]}"
    name = f"{repository}:{(tag := (image.id or _stamp(image.layers[0]))[:32])}"

    def chunks() -> Iterator[bytes]:
        for chunk in _as_tar(root):
            engine.made_progress()
            yield chunk

    if engine.image(name):
        return name
    with storage.locked(f"{state_dir}/cache/docker"):
        if engine.image(name) is None:
            log.info("copying %s into Docker as %s", source, name)
            with engine.doing(what := "import the image"):
                earlier = engine.api.images(repository, quiet=True)
                for event in engine.api.import_image_from_data(chunks(), repository, tag).splitlines():
                    engine.check_event(event, what)
            for image_id in earlier:
                # Docker refuses to remove a copy that is in use.
                with suppress(Failure), engine.doing("remove an earlier copy"):
                    engine.api.remove_image(image_id)
    return name
