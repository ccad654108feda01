"""Brings an image into the store. Only a launch that finds none there imports this, and all that it needs."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from executor.images import archive, manifest
from executor.images.collect import Collector, collecting
from executor.images.credentials import Credentials, from_docker_config
from executor.images.parallel import add_layers
from executor.images.reference import Reference
from executor.images.source import ImageSource
from executor.images.store import ImageRecord, ImageStore
from executor.images.streams import CHUNK, decompressed
from isolators.base import log, storage
from isolators.base.units import Size
from isolators.errors import Failure

if TYPE_CHECKING:
    from executor.images.registry import Repository
    from executor.images.request import ImageRequest


class Importer:
    def __init__(self, request: "ImageRequest") -> None:
        self._request, self._settings = request, request.settings
        self._store = ImageStore(request.state_dir)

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
    ) -> None:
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
        add_layers(self._store, needed, self._settings.parallel, self._settings.max_size, keep_fds)
        self._make_room(0)

    def _open_archive(self, path: str) -> int:
        with open(path, "rb") as file:
            assert isinstance(file, io.BufferedReader)
            if (inner := decompressed(file)) is file:
                return os.dup(file.fileno())
            # `docker save | gzip` puts its manifest last, so it must be unpacked before it is read.
            with open(os.open(self._store.folder, os.O_TMPFILE | os.O_RDWR, 0o600), "wb") as copy:
                while data := inner.read(CHUNK):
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
            self._add(source, fds)
        return self._store.remember(name, stamp, source)

    def _repositories(self, reference: Reference) -> Iterator["Repository"]:
        from executor.images.registry import Repository
        from executor.images.transport import Transport

        def credentials(host: str) -> Credentials | None:
            # A job's own password is for the registry that it named, not for a mirror.
            if (auth := self._request.auth) and host == reference.registry:
                return Credentials(auth.username, auth.password)
            return from_docker_config(host) if self._request.host_credentials else None

        transport, own = Transport(self._settings), self._settings.registries.get(reference.registry)
        for host in (*(own.mirrors if own else ()), reference.registry):
            yield Repository(transport, host, reference.repository, credentials)

    def _from_first_that_works(
        self, reference: Reference, action: Callable[["Repository"], ImageRecord]
    ) -> ImageRecord:
        *mirrors, registry = self._repositories(reference)
        for mirror in mirrors:
            try:
                return action(mirror)
            except Failure as failure:
                log.warning("the mirror %s is passed over: %s", mirror.host, failure.problem)
        return action(registry)

    def authorize(self, reference: Reference, record: ImageRecord) -> ImageRecord:
        """Raises unless this job could pull the very image that is stored."""

        def check(repository: "Repository") -> ImageRecord:
            repository.manifest(record.stamp)
            return record

        return self._from_first_that_works(reference, check)

    def pull(self, reference: Reference, stored: ImageRecord | None) -> ImageRecord:
        def pull_from(repository: "Repository") -> ImageRecord:
            stamp = manifest.digest_of(top := repository.manifest(reference.version))
            if stored and stored.stamp == stamp:
                return stored
            log.info("pulling %s from %s", reference, repository.host)
            self._add(source := repository.source(top), check_blob=repository.check_blob)
            puller = "job" if self._request.auth else "host"
            return self._store.remember(
                str(reference), stamp, source, puller if repository.used_credentials else None
            )

        return self._from_first_that_works(reference, pull_from)
