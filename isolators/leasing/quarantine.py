"""GPUs that have shown a hardware fault. They stay out of use until cleared, or until the next boot."""

import time

from isolators.base import linux, storage


class _Entry(storage.Record):
    uuid: str
    fault: str
    since: float
    boot_id: str


class Quarantine:
    """The list of faulty GPUs in one state folder."""

    def __init__(self, state_dir: str) -> None:
        self._folder = f"{state_dir}/quarantine"

    def _path(self, uuid: str) -> str:
        # Older MIG UUIDs hold slashes.
        return f"{self._folder}/{uuid.replace('/', '_')}.json"

    def faults(self) -> dict[str, str]:
        paths = [f"{self._folder}/{name}" for name in storage.list_folder(self._folder)]
        entries = (storage.read_record(path, _Entry) for path in paths)
        return {
            entry.uuid: f"{entry.fault}, quarantined since {time.ctime(entry.since)}"
            for entry in entries
            if entry and entry.boot_id == linux.boot_id()
        }

    def add(self, uuid: str, fault: str) -> None:
        storage.make_folder(self._folder)
        entry = _Entry(uuid=uuid, fault=fault, since=time.time(), boot_id=linux.boot_id())
        storage.write_record(self._path(uuid), entry)

    def clear(self, uuid: str) -> None:
        storage.remove_file(self._path(uuid))
