"""Brings an image into the store. A launch imports this module only if the stored image will not do.

The code that reads archives and layers is imported late, because an image in the shared store needs none of
it.
"""

import io
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from executor.images import manifest
from executor.images.model import ImageConfig, ImageError
from executor.images.reference import Reference
from executor.images.registry.credentials import Credentials, host_login
from executor.images.source import ImageSource, LayerSource
from executor.images.store import implied_folders
from executor.images.store.collect import Collector, collecting
from executor.images.store.image_store import ImageRecord, ImageStore
from executor.images.store.parallel import add_layers, take_layer
from executor.images.store.turn import Turn
from isolators.base import log, storage
from isolators.base.units import Size
from isolators.errors import Failure, brief

if TYPE_CHECKING:
    from executor.images.registry.repository import Repository
    from executor.images.request import ImageRequest
    from executor.images.shared.access import SharedStore


A = TypeVar("A")
T = TypeVar("T")

_DOUBTS_KEPT = 20
# An early download may take this much of the free space. It unpacks to two or three times its size.
_EARLY_SHARE = 0.2
# An early download removes no image that was used this recently, because a job further ahead in the queue may
# need it. The prefetch of such a job counts as a use, and is repeated well within this time.
_EARLY_SPARES_SECONDS = 3600.0


class Importer:
    """Stores one request's image, from an archive or a registry."""

    def __init__(self, request: "ImageRequest") -> None:
        self._request, self._settings = request, request.settings
        self._store = ImageStore(request.state_dir)
        self._show_life: Callable[[], None] = lambda: None
        self._show_progress: Callable[[], None] = lambda: None
        self._repositories: list[Repository] = []

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Lets one task import an image while the others that want the same image wait.

        Taking turns only saves work, so the others go ahead if that task stalls."""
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
            if self._request.is_early:
                collector.spare_those_used_since(time.time() - _EARLY_SPARES_SECONDS)
            collector.shrink_to(limit - incoming)
        for reference in collector.removed:
            log.info("removed %s to keep within images.max_size", reference)
        if (needed := collector.size + incoming) > limit:
            raise Failure(
                f"this image and those in use need {Size(needed)}, and images.max_size is {limit}",
                "Raise it in the config, or wait for other tasks to end.",
            )

    def _check_plenty_of_room(self, incoming: int) -> None:
        disk = os.statvfs(self._request.state_dir)
        if incoming > (free := disk.f_bavail * disk.f_frsize) * _EARLY_SHARE:
            problem = f"it is {Size(incoming)}, and only {Size(free)} is free, so it is not fetched early"
            raise Failure(problem, "Its job fetches it when it starts.")

    def _add(
        self,
        source: ImageSource,
        keep_fds: Sequence[int] = (),
        check_blob: Callable[[str], None] | None = None,
    ) -> str | None:
        """Stores the image's layers. Returns the id of its layer of corrections, if it needs such a layer."""
        self._request.hold([self._store.layer_folder(layer.diff_id) for layer in source.layers])
        needed = []
        for layer in {layer.diff_id: layer for layer in source.layers}.values():
            stored = self._store.layer(layer.diff_id)
            if check_blob and layer.blob_digest and stored and layer.provenance in stored.provenances:
                check_blob(layer.blob_digest)
            else:
                needed.append(layer)
        if self._request.is_early:
            self._check_plenty_of_room(sum(layer.size for layer in needed))
        # A layer's size is known only once it is unpacked; until then its download is the best guess.
        self._make_room(
            sum(layer.size for layer in needed if layer.origin and not self._store.layer(layer.diff_id))
        )
        source.hang_up()
        self._add_layers(needed, source, keep_fds)
        self._make_room(0)
        self._settle_doubts(source, keep_fds)
        return self._add_corrections([layer.diff_id for layer in source.layers])

    def _add_layers(self, layers: Sequence[LayerSource], source: ImageSource, fds: Sequence[int]) -> None:
        # Imported once here, this need not be imported by each layer's child.
        import executor.images.store.verify  # noqa: F401

        add_layers(
            self._store, layers, self._settings, self._show_life, fds, source.connections, self._show_progress
        )

    def _with_implied(self, diff_ids: Sequence[str]) -> list[tuple[str, set[str] | None]]:
        store = self._store
        return [(f"{store.layer_folder(each)}/diff", store.implied_folders(each)) for each in diff_ids]

    def _settle_doubts(self, source: ImageSource, keep_fds: Sequence[int]) -> None:
        """Reads again the stored layers whose implied folders are not known, where that matters."""
        doubts = implied_folders.in_doubt(self._with_implied([layer.diff_id for layer in source.layers]))
        doubted = (source.layers[index] for indices in doubts.values() for index in indices)
        layers = {layer.diff_id: layer._replace(needs_listing=True) for layer in doubted}
        self._add_layers(list(layers.values()), source, keep_fds)

    def _add_corrections(self, diff_ids: list[str]) -> str | None:
        """Stores the layer that corrects the image's implied folders, if any need it. Returns its id."""
        store = self._store
        layers = [(folder, implied or ()) for folder, implied in self._with_implied(diff_ids)]
        if not (folders := implied_folders.corrections(layers)):
            return None
        from executor.images.store.unpack import Unpacked

        def fill(target: str) -> Unpacked:
            implied_folders.write(folders, target)
            return Unpacked(0, set())

        # An image names its layers by digest. This id is no digest, so no image can plant or claim the layer.
        layer_id = f"folders-{manifest.digest_of(repr(folders).encode())[7:]}"
        self._request.hold([store.layer_folder(layer_id)])
        with Turn(store.layer_folder(layer_id)) as turn:
            take_layer(turn, layer_id, self._settings.timeout)
            store.add_own_layer(layer_id, fill)
        return layer_id

    def _open_archive(self, path: str) -> int:
        from executor.images.streams import CHUNK, decompressed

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

    @contextmanager
    def _local_source(self, path: str) -> Iterator[tuple[ImageSource, list[int]]]:
        """Gives a local image, and the descriptors that a child needs in order to read its layers."""
        from executor.images import archive

        if os.path.isdir(path):
            yield archive.read_image(archive.folder_members(path)), []
            return
        fd = self._open_archive(path)
        try:
            yield archive.read_image(archive.tar_members(fd)), [fd]
        finally:
            os.close(fd)

    def local(self, name: str, path: str, stamp: str) -> ImageRecord:
        with self._local_source(path) as (source, fds):
            corrections = self._add(source, fds)
        return self._store.remember(name, stamp, source, corrections)

    def completed_with(self, record: ImageRecord, config: ImageConfig) -> ImageRecord:
        """Returns an old record with the image's whole config, and with all that its stored layers tell."""
        doubts = sorted(implied_folders.in_doubt(self._with_implied(record.diff_ids)))[:_DOUBTS_KEPT]
        return replace(
            record,
            config=config,
            corrections=self._add_corrections(record.diff_ids),
            folders_in_doubt=[brief(path) for path in doubts],
        )

    def completed_from(self, record: ImageRecord, path: str) -> ImageRecord:
        """Returns an old record with all that it lacks, read from the local image that it was made from."""
        with self._local_source(path) as (source, fds):
            if source.id != record.id:
                raise ImageError("it now holds another image")
            self._settle_doubts(source, fds)
        return self.completed_with(record, source.config)

    def _repositories_of(self, reference: Reference) -> list["Repository"]:
        """Returns a client for each host that may have the image, in the order to try them.

        The mirrors that the config lists come first, and the registry that the reference names is last."""
        from executor.images.registry import tls

        with tls.loading_system_cas():
            from executor.images.registry.repository import Repository

        def credentials(host: str) -> Credentials | None:
            # A job's own password is for the registry that it named, not for a mirror.
            if (auth := self._request.auth) and host == reference.registry:
                return Credentials(auth.username, auth.password)
            return host_login(host, reference.repository) if self._request.host_credentials else None

        own = self._settings.registries.get(reference.registry)
        places = *(own.mirrors if own else ()), reference.registry
        found = [Repository(place, reference, self._settings, credentials) for place in places]
        found[-1].transport.is_known_to_exist = bool(own or self._store.record(str(reference)))
        return found

    def _from_first_that_works(
        self, reference: Reference, ask: Callable[["Repository"], A], finish: Callable[["Repository", A], T]
    ) -> T:
        # The repositories are kept between requests, with their tokens and connections.
        self._repositories = self._repositories or self._repositories_of(reference)
        from executor.images.registry.mirrors import from_first_that_works

        return from_first_that_works(self._repositories, ask, finish)

    def digest(self, reference: Reference, version: str) -> str:
        """Returns the digest that a tag or a digest stands for now. Raises unless this job could pull it."""
        return self._from_first_that_works(reference, lambda at: at.digest(version), lambda _, found: found)

    def config(self, reference: Reference, image_id: str) -> ImageConfig:
        """Fetches the config of a stored image. An image's id is the digest of its config, so this needs no
        manifest, and it does not matter where the tag points now."""
        digest = f"sha256:{image_id}"
        data = self._from_first_that_works(reference, lambda at: at.config(digest), lambda _, found: found)
        return manifest.decode(data, manifest.ConfigFile, "the image's config").config or ImageConfig()

    def _is_in(self, shared: "SharedStore", source: ImageSource) -> bool:
        """Says whether the shared store has the image. A host that has all its layers waits for no other."""
        if all(self._store.layer(layer.diff_id) for layer in source.layers):
            return False
        source.hang_up()
        return shared.provides(source.id, sum(layer.size for layer in source.layers), self._show_life)

    def pull(
        self, reference: Reference, stored: ImageRecord | None, shared: "SharedStore | None"
    ) -> ImageRecord:
        """Pulls the image, unless `stored` is complete and is what the reference stands for now.

        An image that the shared store has is only recorded."""
        if shared:
            self._show_progress = shared.show_progress

        def pull_from(repository: "Repository", top: bytes) -> ImageRecord:
            stamp = manifest.digest_of(top)
            if stored and stored.stamp == stamp and stored.is_complete:
                return stored
            # The registry gives the manifest and the config only to someone who may have the image.
            source, corrections = repository.source(top), None
            is_shared = shared is not None and self._is_in(shared, source)
            if not is_shared:
                log.info("pulling %s from %s", reference, repository.host)
                corrections = self._add(source, check_blob=repository.check_blob)
            puller = "job" if self._request.auth else "host"
            credentials = puller if repository.used_credentials else None
            return self._store.remember(
                str(reference), stamp, source, corrections, credentials, is_shared=is_shared
            )

        try:
            return self._from_first_that_works(
                reference, lambda at: at.manifest(reference.version), pull_from
            )
        except BaseException:
            if shared:
                shared.close()
            raise
