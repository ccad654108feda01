"""A launch's use of the shared store: it finds an image there, waits for it, or has it published.

Nothing here fails a launch. Whatever is wrong with the store ends in a warning and an ordinary pull.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from executor.images.model import Image
from executor.images.reference import Reference
from executor.images.request import ImageRequest
from executor.images.shared import claims, folder, seal
from executor.images.shared.watched import Tick, no_answer, watched
from executor.images.squashfs import formats, loop
from executor.images.store.image_store import ImageRecord, ImageStore
from executor.images.store.turn import patience_with_a_process
from isolators.base import log, storage
from isolators.base.cgroups import host_cgroups
from isolators.base.child import Message, Send
from isolators.errors import Failure, as_failure

if TYPE_CHECKING:
    from executor.images.shared.publisher import Publisher

# After this many holders of a claim have died or stalled, waiting for yet another is unlikely to pay.
_MOST_WAITS = 3
_MOST_ROUNDS = 8


class _Present(Message):
    pass


class _Absent(Message):
    claim: int = 0
    """The number of the latest claim to publish the image."""
    ending: claims.Ending = claims.Ending.WAS_FREE


class SharedStore:
    """The shared store, as one request for an image sees it."""

    def __init__(self, request: ImageRequest, reference: Reference) -> None:
        assert request.settings.shared_store
        self._request, self._reference, self._path = (
            request,
            reference,
            request.settings.shared_store.rstrip("/"),
        )
        self._store, self._patience = ImageStore(request.state_dir), request.settings.shared_timeout
        self._publisher: Publisher | None = None
        self._claimed: str | None = None
        self._missing: list[ImageRecord] = []
        self._has_failed = False

    @contextmanager
    def _optional(self) -> Iterator[None]:
        """Turns a failure in the block into a warning, after which this request leaves the store alone."""
        try:
            yield
        except (Failure, OSError) as error:
            failure = (
                no_answer(self._patience) if isinstance(error, TimeoutError) else as_failure(error, "use it")
            )
            log.warning("the shared store %s is passed over for %s: %s", self._path, self._reference, failure)
            self._has_failed = True
            self.close()

    def _key(self, image_id: str) -> str:
        return folder.key_of(self._reference.name, image_id)

    def _check(self, fd: int, key: str, tick: Tick) -> None:
        """Checks a file, unless this host has done that since the file last changed."""
        file, note = os.fstat(fd), f"{self._store.name_folder(str(self._reference))}/checked"
        stamp = f"{key}:{file.st_ino}:{file.st_size}:{file.st_mtime_ns}:{file.st_ctime_ns}"
        if storage.read_text(note) != stamp:
            seal.check(fd, key, tick)
            with suppress(OSError):
                storage.write_atomically(note, stamp.encode())

    def _look(self, key: str, waits: bool, send: Send, tick: Tick) -> None:
        folder.check_store(self._path)
        path = folder.image_folder(self._path, key)
        # Listing the folder first also makes NFS forget that the image was absent a moment ago.
        number = claims.latest(path)
        try:
            with seal.opened(path) as fd:
                self._check(fd, key, tick)
            return send(_Present())
        except seal.Damaged as damage:
            log.warning("%s/%s %s, so it is not used", path, folder.IMAGE, damage.problem)
        except FileNotFoundError:
            pass
        if claims.look(path, number)[0]:
            if not waits:
                return send(_Present())
            log.info("waiting for another host to publish %s", self._reference)
        patience = patience_with_a_process(self._request.settings.timeout)
        return send(_Absent(number, claims.wait_for(path, number, patience, tick)))

    def _claim(self, key: str, number: int, size: int) -> bool:
        from executor.images.shared.publisher import Assignment, Publisher

        task = Assignment(self._path, key, str(self._reference), number, size)
        self._publisher, self._claimed = Publisher(task, self._request), key
        if not self._publisher.has_claimed(self._patience):
            self.close()
        return self._publisher is not None

    def _find_or_claim(self, key: str, size: int, on_life: Tick, *, waits: bool) -> bool:
        waited = 0
        for _ in range(_MOST_ROUNDS):
            [found] = watched(partial(self._look, key, waits), _Present | _Absent, self._patience, on_life)
            if isinstance(found, _Present):
                return True
            if found.ending is claims.Ending.GAVE_UP:
                raise Failure("another host has failed to publish it", "`gpuexec doctor` there says why.")
            if waited == _MOST_WAITS:
                break
            if found.ending is not claims.Ending.WAS_FREE:
                waited += 1
            if found.ending is claims.Ending.STALLED:
                log.warning("the host that was publishing %s has come to a stop", self._reference)
            if found.ending is not claims.Ending.RELEASED and self._claim(key, found.claim + 1, size):
                return False
        raise Failure("one host after another has failed to publish it", "Run `gpuexec doctor` on them.")

    def provides(self, image_id: str, size: int, on_life: Tick) -> bool:
        """Says whether the store has an image, after waiting for any host that is publishing it.

        If not, the caller must pull the image, and this host has claimed it if it could. `size` is that of
        the image's download. The caller has shown the registry that it may have the image."""
        # A pull from a mirror that has failed leaves its claim behind.
        self.close()
        if not self._has_failed:
            with self._optional():
                return self._find_or_claim(self._key(image_id), size, on_life, waits=True)
        return False

    def show_progress(self) -> None:
        """Tells the hosts that wait for this host's pull that it is moving."""
        if self._publisher:
            self._publisher.show_progress()

    def offer(self, record: ImageRecord) -> None:
        """Has an image that this host has unpacked published, unless another host has done or is doing so."""
        if (key := self._key(record.id)) != self._claimed:
            self.close()
        with self._optional():
            may_claim = self._publisher is None and not self._has_failed
            if may_claim and self._find_or_claim(key, 0, lambda: None, waits=False):
                storage.remove_file(self._store.unpublished_note(record.reference))
            if self._publisher:
                image = self._store.image(record)
                self._publisher.publish(image.layers, image.stored)
                if self._request.waits_for_publisher:
                    self._publisher.wait()
        self.close()

    def close(self) -> None:
        """Gives up this host's claim, unless the image has been handed to the publisher."""
        if self._publisher:
            self._publisher.close()
            self._publisher = None

    def _mount(self, key: str, target: str | None, send: Send, tick: Tick) -> None:
        folder.check_store(self._path)
        path = folder.image_folder(self._path, key)
        with suppress(seal.Damaged, FileNotFoundError), seal.opened(path) as fd:
            self._check(fd, key, tick)
            folder.note_use(path)
            if target:
                # A Mesos agent's cgroup forbids loop devices. This child starts nothing, so no task gains
                # any.
                with suppress(OSError):
                    host_cgroups.leave_devices_cgroup()
                # The loop device keeps the file open, and so locked, for exactly as long as the mount lasts.
                loop.mount(fd, formats.find_filesystem(fd), target)
            send(_Present())

    def may_have(self, record: ImageRecord) -> bool:
        """Says whether the file that a record names is still worth looking for."""
        return not self._has_failed and record not in self._missing

    def open(self, record: ImageRecord) -> Image | None:
        """Mounts an image for as long as the caller's mount namespace lasts, or returns None if it cannot.

        If the request has no scratch folder to mount in, the file is only checked."""
        target = self._request.scratch and f"{self._request.scratch}/shared"
        with self._optional():
            if target:
                storage.make_folder(target)
            if list(watched(partial(self._mount, self._key(record.id), target), _Present, self._patience)):
                stored = self._store.image(record).stored
                return Image(
                    layers=[target] if target else [], config=record.config, id=record.id, stored=stored
                )
            if self._missing:
                raise Failure("its file has gone again", "Let `gpuexec image gc --shared` keep more.")
            self._missing.append(record)
        return None
