"""The publisher: a process that claims an image while its launch pulls it, and then writes it to the store.

The publisher leaves its launch's session and cgroups. So it takes nothing from the task's limits, holds up
neither the task's start nor its end, and outlives a Mesos container. It does its work in a child, which it
kills if the store hangs.
"""

import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from executor.images.request import ImageRequest
from executor.images.shared import claims, folder, seal, writing
from executor.images.store.image_store import ImageStore
from executor.images.store.turn import patience_with_a_process
from executor.state import records
from isolators.base import linux, log, storage
from isolators.base.cgroups import host_cgroups
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.child import Child, Message, Send, close_all_but, wait_readable
from isolators.base.units import Size
from isolators.errors import LOOK_IN_DMESG, Failure, as_failure

# What a publisher and its launch say to each other. Anything else that a publisher says is a failure's text.
_CLAIMED, _LOST, _DONE, _PROGRESS, _PULLED = b"claimed", b"lost", b"done", b"progress", b"pulled"
_LAYERS = "layers"
_NICENESS = 10
_TICK_SECONDS = 0.2


class Assignment(NamedTuple):
    """What a publisher is to publish, and under which claim."""

    store: str
    key: str
    reference: str
    number: int
    size: int
    """A guess at the file's size, or 0."""


class _Alive(Message):
    pass


def _say(launch: socket.socket, words: bytes) -> None:
    with suppress(OSError):
        launch.send(words, socket.MSG_DONTWAIT)


def _take_claim(task: Assignment) -> claims.Claim | None:
    if (room := os.statvfs(task.store)).f_blocks and room.f_bfree * room.f_frsize < task.size:
        remedy = "Make room with `gpuexec image gc --shared --max-size SIZE`."
        raise Failure(f"it has no room for another {Size(task.size)}", remedy)
    # The folder vanishes if another host is removing the image just now.
    with suppress(FileExistsError, FileNotFoundError):
        return claims.Claim(folder.image_folder(task.store, task.key), task.number)
    return None


def _is_published(task: Assignment, claim: claims.Claim, on_progress: Callable[[], None]) -> bool:
    """Looks for the image again now that it is claimed, and withdraws a file that is damaged."""
    try:
        with seal.opened(claim.folder) as fd:
            seal.check(fd, task.key, on_progress)
        return True
    except seal.Damaged:
        folder.withdraw(claim.folder)
    except FileNotFoundError:
        pass
    return False


def _work(task: Assignment, scratch: str, launch: socket.socket, send: Send) -> None:
    if (claim := _take_claim(task)) is None:
        return _say(launch, _LOST)

    def show_progress() -> None:
        claim.show_progress()
        send(_Alive())

    with claim:
        try:
            if _is_published(task, claim, show_progress):
                return _say(launch, _LOST)
            _say(launch, _CLAIMED)
            # The pull has bounds of its own, and the socket closes if the launch fails or is killed.
            while True:
                send(_Alive())
                if not wait_readable(launch.fileno(), _TICK_SECONDS):
                    continue
                if (word := launch.recv(16)) == _PULLED:
                    break
                if not word:
                    return None
                claim.show_progress()
            with open(f"{scratch}/{_LAYERS}", "rb") as file:
                layers = os.fsdecode(file.read()).split("\0")
            writing.publish(claim, task.reference, layers, scratch, show_progress)
        except ConnectionResetError:
            return None
        except Exception:
            claim.give_up()
            raise
    return _say(launch, _DONE)


def _watch(task: Assignment, request: ImageRequest, scratch: str, launch: socket.socket) -> None:
    note = ImageStore(request.state_dir).unpublished_note(task.reference)
    patience = patience_with_a_process(request.settings.timeout)
    storage.remove_file(note)
    try:
        with Child(partial(_work, task, scratch, launch), "write there", _Alive, [launch.fileno()]) as child:
            for _ in child.messages(patience):
                pass
        return
    except TimeoutError:
        failure = Failure(
            f"publishing has made no progress for {patience:g} s", "Check its mount and server."
        )
    except (Failure, OSError) as error:
        failure = as_failure(error, "write there")
    _say(launch, text := log.encoded(str(failure)))
    storage.write_atomically(note, text)


def _detach(keep: Sequence[int]) -> None:
    """Lets go of all that the launch has, so that nobody who waits for the task's output waits for us."""
    os.setsid()
    os.chdir("/")
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
    close_all_but({*keep, *log.descriptors()})
    linux.name_process("gpuexec-publish")
    os.nice(_NICENESS)


class Publisher:
    """A launch's handle on its publisher. Closing the handle before `publish` ends the publisher."""

    def __init__(self, task: Assignment, request: ImageRequest) -> None:
        writing.find_mksquashfs()
        self._state_dir, self._told = request.state_dir, 0.0
        # As a task's record would, this one keeps `gc` off the layers, and is cleaned up after a crash.
        holder = f"the publishing of {task.reference}"
        self._record = records.new_record(self._state_dir, storage.random_name(), holder, TaskCgroups.none())
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        locks = [records.store(self._state_dir, self._record)]
        if request.scratch:
            locks.append(
                os.open(f"{request.scratch}/{records.PUBLISHER_LOCK}", os.O_RDONLY | os.O_CREAT, 0o600)
            )
            storage.take_lock(locks[1], request.scratch, shared=True, patience=storage.BRIEF_LOCK_SECONDS)
        if (middle := os.fork()) == 0:
            try:
                # The mounts are copied before the launch goes on, so that the copy has none of the task's.
                linux.enter_private_mounts()
                _detach([theirs.fileno(), *locks])
                if os.fork() == 0:
                    self._live(task, request, theirs, locks[1:])
            finally:
                os._exit(0)
        for fd in (theirs.detach(), *locks):
            os.close(fd)
        os.waitpid(middle, 0)

    def _live(self, task: Assignment, request: ImageRequest, launch: socket.socket, ties: list[int]) -> None:
        try:
            # An executor waits for this lock before it exits, so it is kept only if that exit would kill us.
            if host_cgroups.leave_container():
                for fd in ties:
                    os.close(fd)
            _watch(task, request, self._record.scratch, launch)
        finally:
            storage.remove_tree(self._record.folder)

    def _hear(self) -> bytes:
        words = b""
        with suppress(ConnectionResetError):
            words = self._socket.recv(1 << 16)
        if words not in (_CLAIMED, _LOST, _DONE):
            raise (
                Failure(words.decode().strip(), "")
                if words
                else Failure("the publisher has died", LOOK_IN_DMESG)
            )
        return words

    def has_claimed(self, patience: float) -> bool:
        """Waits to hear whether the claim is ours. Raises Failure or TimeoutError if none can be made."""
        if not wait_readable(self._socket.fileno(), patience):
            raise TimeoutError
        return self._hear() == _CLAIMED

    def show_progress(self) -> None:
        if time.monotonic() - self._told >= _TICK_SECONDS:
            self._told = time.monotonic()
            _say(self._socket, _PROGRESS)

    def publish(self, layers: Sequence[str], stored: Sequence[str]) -> None:
        """Hands over the pulled image, and returns at once. `stored` is what `gc` must spare meanwhile."""
        # A publisher that has given up during the pull has taken its folder with it.
        with suppress(FileNotFoundError):
            records.gc_protector(self._state_dir, self._record.id)(stored)
            storage.write_atomically(f"{self._record.scratch}/{_LAYERS}", os.fsencode("\0".join(layers)))
        _say(self._socket, _PULLED)

    def wait(self) -> None:
        """Waits until the image is published and the publisher has gone, or raises why it is not published.

        The publisher bounds this wait, since it ends once its work stands still."""
        try:
            self._hear()
        finally:
            records.supervisor_is_gone(self._state_dir, self._record.id, storage.BRIEF_LOCK_SECONDS)

    def close(self) -> None:
        self._socket.close()
