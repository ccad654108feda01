"""GPUs that no new task may have: those in quarantine after a hardware fault, and those that are drained.

Each list is a folder in the state folder. Where leases are shared, root's two lists are copied beside them,
and bind every user. A user's own lists bind only that user.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

import msgspec

from isolators.base import linux, storage
from isolators.leasing.record import ROOTS_STATE, SHARED_FOLDER


class _Entry(storage.Record):
    uuid: str
    fault: str
    """Why the GPU is out of use."""
    since: float
    boot_id: str


class _List:
    _name: ClassVar[str]

    def __init__(self, state_dir: str) -> None:
        self._folder = f"{state_dir}/{self._name}"
        # An executor in its own root filesystem reaches both of root's folders below one mount.
        self._is_roots = state_dir.endswith(ROOTS_STATE)
        self._shared = f"{state_dir.removesuffix(ROOTS_STATE) * self._is_roots}{SHARED_FOLDER}"
        self._copies = f"{self._shared}/{self._name}"

    @staticmethod
    def _file(uuid: str) -> str:
        # Older MIG UUIDs hold slashes.
        return f"{uuid.replace('/', '_')}.json"

    @staticmethod
    def _in(folder: str) -> Iterator[_Entry]:
        return filter(
            None, (storage.read_record(f"{folder}/{n}", _Entry) for n in storage.list_folder(folder))
        )

    def _entries(self) -> Iterator[_Entry]:
        yield from self._in(self._folder)
        if not self._is_roots:
            # The operator may have limited the shared folder to a group.
            with suppress(PermissionError):
                yield from self._in(self._copies)

    def _publish(self, entry: _Entry) -> None:
        if self._is_roots and os.path.isdir(self._shared):
            os.chmod(storage.make_folder(self._copies), 0o755)
            with open(partial := f"{self._copies}/.{storage.random_name()}", "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(msgspec.json.encode(entry))
            os.rename(partial, f"{self._copies}/{self._file(entry.uuid)}")

    def publish_all(self) -> None:
        """Shows root's entries to all users. This is for those that were made before sharing began."""
        for entry in self._in(self._folder):
            self._publish(entry)

    def add(self, uuid: str, why: str) -> None:
        entry = _Entry(uuid=uuid, fault=why, since=time.time(), boot_id=linux.boot_id())
        storage.write_record(f"{storage.make_folder(self._folder)}/{self._file(uuid)}", entry)
        self._publish(entry)

    def clear(self, uuid: str) -> None:
        """Removes the caller's own entry, which leaves any of root's in force."""
        if self._is_roots:
            storage.remove_file(f"{self._copies}/{self._file(uuid)}")
        storage.remove_file(f"{self._folder}/{self._file(uuid)}")


class Quarantine(_List):
    """The GPUs that have shown a hardware fault. They stay out of use until cleared, or until a reboot."""

    _name = "quarantine"

    def faults(self) -> dict[str, str]:
        return {
            entry.uuid: f"{entry.fault}, quarantined since {time.ctime(entry.since)}"
            for entry in self._entries()
            if entry.boot_id == linux.boot_id()
        }

    def times(self) -> dict[str, float]:
        """Returns when each GPU was quarantined."""
        return {entry.uuid: entry.since for entry in self._entries() if entry.boot_id == linux.boot_id()}


class Drains(_List):
    """The GPUs that someone has taken out of use. They stay so until cleared."""

    _name = "drains"

    def reasons(self) -> dict[str, str]:
        return {entry.uuid: f"{entry.fault}, since {time.ctime(entry.since)}" for entry in self._entries()}

    def add(self, uuid: str, why: str) -> None:
        super().add(uuid, why)
        # A drain must outlast a power cut.
        for path in f"{self._folder}/{self._file(uuid)}", self._folder:
            os.fsync(fd := os.open(path, os.O_RDONLY))
            os.close(fd)
