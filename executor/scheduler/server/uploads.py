"""Receives a project that is too large to go inside its job."""

import hashlib
import os
import threading

from executor.config import Config
from executor.job import project
from executor.job.keys.program import Code
from executor.results.room import check_room
from executor.scheduler.store import code
from executor.scheduler.store.records import folder_of
from executor.scheduler.whereabouts import folder_of_scheduler
from isolators.base import storage
from isolators.errors import EXIT_USAGE, Failure, Invalid, step

# An archive is read whole on its way to the code store, so only one goes at a time.
_storing = threading.Lock()


def uploads_folder(state_dir: str) -> str:
    return f"{folder_of_scheduler(state_dir)}/uploads"


class Upload:
    """The archive that one connection has sent so far."""

    def __init__(self, state_dir: str) -> None:
        self._state_dir, self._path = state_dir, f"{uploads_folder(state_dir)}/{storage.random_name()}"
        self._size, self._digest, self._turn = 0, hashlib.sha256(), threading.Lock()

    def add(self, offset: int, data: bytes) -> None:
        with self._turn, step("receive the job's code"):
            if offset == 0:
                self.discard()
            if offset != self._size:
                raise self._broken_off()
            if offset + len(data) > project.MAX_BYTES:
                raise Invalid(f"the code packs to more than {project.MAX_BYTES}", "Send less.", EXIT_USAGE)
            check_room(self._state_dir, names_holders=False)
            storage.make_folder(os.path.dirname(self._path))
            with open(self._path, "ab") as file:
                self._size += file.write(data)
            self._digest.update(data)

    @staticmethod
    def _broken_off() -> Failure:
        return Failure("the sending of the job's code was broken off", "Submit it again.")

    def planned(self, digest: str, job_id: str) -> Code:
        """Returns the code as a job on this host has it, once `keep` has put it there."""
        if not self._size or digest != self._digest.hexdigest():
            raise self._broken_off()
        return Code(archive=f"{folder_of(self._state_dir, job_id)}/code.tar.gz", digest=f"sha256:{digest}")

    def keep(self, planned: Code) -> None:
        assert planned.archive
        with self._turn, step("keep the job's code"), open(self._path, "rb") as file:
            os.fsync(file.fileno())
            storage.make_folder(os.path.dirname(planned.archive))
            os.rename(self._path, planned.archive)

    def send_to_store(self, config: Config) -> Code:
        """Puts the archive where the agents can have it."""
        if not config.submit.code_store:
            raise Invalid(
                f"the code is too large for a job, which can carry {code.MAX_CARRIED}",
                "Have the scheduler's operator set submit.code_store, or leave more out with .gitignore.",
                EXIT_USAGE,
            )
        with _storing, self._turn, step("read the job's code"), open(self._path, "rb") as file:
            return code.put_in_store(config.submit.code_store, file.read(), config.images)

    def discard(self) -> None:
        storage.remove_file(self._path)
        self._size, self._digest = 0, hashlib.sha256()
