"""Brings an image into the store. Only a launch that finds none there imports this, and all that it needs."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TypeVar

from executor.images import archive, manifest
from executor.images.reference import Reference
from executor.images.registry.credentials import Credentials, host_login
from executor.images.source import ImageSource
from executor.images.store import implied_folders
from executor.images.store.collect import Collector, collecting
from executor.images.store.image_store import ImageRecord, ImageStore
from executor.images.store.parallel import add_layers, take_layer
from executor.images.store.turn import Turn
from executor.images.store.unpack import Unpacked
from executor.images.streams import CHUNK, decompressed
from isolators.base import log, storage
from isolators.base.units import Size
from isolators.errors import Failure

if TYPE_CHECKING:
    from executor.images.registry.repository import Repository
    from executor.images.request import ImageRequest


A = TypeVar("A")
T = TypeVar("T")


class Importer:
    """Stores one request's image, from an archive or a registry."""

    def __init__(self, request: "ImageRequest") -> None:
        self._request, self._settings = request, request.settings
        self._store = ImageStore(request.state_dir)
        self._show_life: Callable[[], None] = lambda: None
        self._repositories: list[Repository] = []

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Of twenty tasks that want one image, one brings it while the others wait here. That only saves
        work, so if that one stalls they go ahead."""
        with Turn(self._store.name_folder(name)) as turn:
            if not turn.take(name, self._settings.timeout):
                log.warning("another pull of %s has stalled, so this one goes ahead", name)
            self._show_life = turn.show_life
            yield

    def _make_room(self, incoming: int) -> None:
        limit, state_dir = self._settings.max_size, self._request.state_dir
        with storage.locked(state_dir, shared=True):
            if Collector(state_dir, ()).size + incoming <= limit:
                return
        with collecting(state_dir) as collector:
            collector.shrink_to(limit - incoming)
        for reference in collector.removed:
            log.info("removed %s to keep within images.max_size", reference)
        if (needed := collector.size + incoming) > limit:
            raise Failure(
                f"this image and those in use need {Size(needed)}, and images.max_size is {limit}",
                "Raise it in the config, or wait for other tasks to end.",
            )

    def _add(
        self,
        source: ImageSource,
        keep_fds: Sequence[int] = (),
        check_blob: Callable[[str], None] | None = None,
    ) -> str | None:
        """Returns the id of the image's layer of corrections, if it needs one."""
        self._request.hold([self._store.layer_folder(layer.diff_id) for layer in source.layers])
        needed = []
        for layer in {layer.diff_id: layer for layer in source.layers}.values():
            stored = self._store.layer(layer.diff_id)
            if check_blob and layer.blob_digest and stored and layer.provenance in stored.provenances:
                check_blob(layer.blob_digest)
            else:
                needed.append(layer)
        # A layer's size is known only once it is unpacked; until then its download is the best guess.
        self._make_room(
            sum(layer.size for layer in needed if layer.origin and not self._store.layer(layer.diff_id))
        )
        source.hang_up()
        add_layers(self._store, needed, self._settings, self._show_life, keep_fds, source.connections)
        self._make_room(0)
        return self._add_corrections([layer.diff_id for layer in source.layers])

    def _add_corrections(self, diff_ids: list[str]) -> str | None:
        store = self._store
        layers = [(f"{store.layer_folder(each)}/diff", store.implied_folders(each)) for each in diff_ids]
        if not (folders := implied_folders.corrections(layers)):
            return None

        def fill(target: str) -> Unpacked:
            implied_folders.write(folders, target)
            return Unpacked(0, set())

        # An image names a layer by a digest, and this can pass for none, so no image can plant or claim it.
        layer_id = f"folders-{manifest.digest_of(repr(folders).encode())[7:]}"
        self._request.hold([store.layer_folder(layer_id)])
        with Turn(store.layer_folder(layer_id)) as turn:
            take_layer(turn, layer_id, self._settings.timeout)
            store.add_own_layer(layer_id, fill)
        return layer_id

    def _open_archive(self, path: str) -> int:
        with open(path, "rb") as file:
            assert isinstance(file, io.BufferedReader)
            if (inner := decompressed(file)) is file:
                return os.dup(file.fileno())
            # `docker save | gzip` puts its manifest last, so it must be unpacked before it is read.
            with open(os.open(self._store.folder, os.O_TMPFILE | os.O_RDWR, 0o600), "wb") as copy:
                while data := inner.read(CHUNK):
                    self._show_life()
                    if copy.write(data) and copy.tell() > self._settings.max_size:
                        raise Failure(
                            f"{path} unpacks to more than images.max_size", "Raise it in the config."
                        )
                return os.dup(copy.fileno())

    def local(self, name: str, path: str, stamp: str) -> ImageRecord:
        with ExitStack() as stack:
            fds = [] if os.path.isdir(path) else [self._open_archive(path)]
            for fd in fds:
                stack.callback(os.close, fd)
            source = archive.read_image(archive.tar_members(fds[0]) if fds else archive.folder_members(path))
            corrections = self._add(source, fds)
        return self._store.remember(name, stamp, source, corrections)

    def _from_first_that_works(
        self, reference: Reference, ask: Callable[["Repository"], A], finish: Callable[["Repository", A], T]
    ) -> T:
        from executor.images.registry.mirrors import from_first_that_works
        from executor.images.registry.repository import Repository

        def credentials(host: str) -> Credentials | None:
            # A job's own password is for the registry that it named, not for a mirror.
            if (auth := self._request.auth) and host == reference.registry:
                return Credentials(auth.username, auth.password)
            return host_login(host, reference.repository) if self._request.host_credentials else None

        # They are kept between steps, with their tokens and connections.
        if not self._repositories:
            own = self._settings.registries.get(reference.registry)
            for place in (*(own.mirrors if own else ()), reference.registry):
                self._repositories.append(Repository(place, reference, self._settings, credentials))
            self._repositories[-1].transport.is_known_to_exist = bool(
                own or self._store.record(str(reference))
            )
        return from_first_that_works(self._repositories, ask, finish)

    def digest(self, reference: Reference, version: str) -> str:
        """What a tag or a digest stands for now. It raises unless this job could pull that."""
        return self._from_first_that_works(reference, lambda at: at.digest(version), lambda _, found: found)

    def pull(self, reference: Reference, stored: ImageRecord | None) -> ImageRecord:
        def pull_from(repository: "Repository", top: bytes) -> ImageRecord:
            stamp = manifest.digest_of(top)
            if stored and stored.stamp == stamp:
                return stored
            log.info("pulling %s from %s", reference, repository.host)
            corrections = self._add(source := repository.source(top), check_blob=repository.check_blob)
            puller = "job" if self._request.auth else "host"
            return self._store.remember(
                str(reference), stamp, source, corrections, puller if repository.used_credentials else None
            )

        return self._from_first_that_works(reference, lambda at: at.manifest(reference.version), pull_from)
