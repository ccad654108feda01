"""Puts a job's project folder in its sandbox, from the job itself, a folder, an archive or a registry."""

import io
import os
import shutil
import stat
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from executor import cleanup
from executor.images.model import Image
from executor.job import project
from executor.job.keys.program import CODE_FOLDER, Code, is_local_image
from executor.launch.steps import Launch
from executor.state import records
from isolators.base import storage
from isolators.edits import User
from isolators.errors import Invalid, step

UNDONE_BY = (cleanup.keep_files, cleanup.remove_folders)
"""The copy is part of the sandbox. An archive is unpacked in the task's scratch folder first."""


def _copy(
    source: str,
    entries: Sequence[project.Entry],
    target: str,
    owner: User,
    path_in_source: Callable[[str], str],
) -> None:
    """Copies the entries to `target`. Only contents and permissions come along, so that no archive can plant
    a setuid file or a device."""
    os.mkdir(target, 0o700)
    with project.Folder(source) as old, project.Folder(target) as new:
        for path, mode, _ in entries:
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(path_in_source(path), dir_fd=old.fd), path, dir_fd=new.fd)
                continue
            if stat.S_ISDIR(mode):
                os.mkdir(path, dir_fd=new.fd)
            else:
                with old.open(path_in_source(path)) as original, new.open(path, "xb") as copy:
                    shutil.copyfileobj(original, copy)
            os.chmod(path, stat.S_IMODE(mode), dir_fd=new.fd)
        # The user gets the folders last, when nothing more is written through them.
        for path in (*(entry.path for entry in reversed(entries)), "."):
            os.chown(path, owner.uid, owner.gid, dir_fd=new.fd, follow_symlinks=False)
        os.chmod(new.fd, 0o755)


def _copy_unpacked(source: str, target: str, owner: User) -> None:
    _copy(source, project.unpacked_entries(source), target, owner, project.packed_path)


def _unpack(archive: io.BufferedIOBase, digest: str | None, folder: str) -> None:
    from executor.images.store.unpack import unpack
    from executor.images.streams import Hashed, buffered, decompressed

    def check_size(size: int) -> None:
        # Each entry has headers and padding besides its content.
        if size > project.MAX_BYTES + 4096 * project.MAX_ENTRIES:
            raise Invalid(f"it unpacks to more than {project.MAX_BYTES}", "")

    packed = Hashed(archive)
    try:
        plain = Hashed(decompressed(buffered(packed)), check_size)
        unpack(buffered(plain), storage.make_folder(folder))
        if digest not in (None, packed.digest()):
            raise Invalid("it does not have the digest that the job names", "")
    except Invalid as error:
        remedy = "Remove it from the code store, if it is in one, and submit the job again."
        raise Invalid(f"the archive of the job's code is damaged: {error.problem}", remedy) from error


def pull(launch: Launch, reference: str) -> Image:
    """Pulls the image that holds the code. It goes in gpuexec's own store whatever the backend, so an agent
    fetches it once for a whole sweep."""
    from executor.images.reference import Reference
    from executor.images.request import ImageRequest
    from executor.images.resolve import resolve_image

    job, state_dir = launch.job, launch.request.state_dir
    if is_local_image(reference):
        raise Invalid("`code.image` is a path", "Name an image in a registry, or use `code.archive`.")
    own = job.image and not is_local_image(job.image) and Reference.parse(job.image).registry
    return resolve_image(
        ImageRequest(
            reference=reference,
            state_dir=state_dir,
            # The code is copied from an unpacked layer, which the shared store would not give.
            settings=replace(launch.config.images, shared_store=None),
            hold=records.gc_protector(state_dir, launch.record.id),
            pull="missing",
            auth=job.registry_auth if own == Reference.parse(reference).registry else None,
            host_credentials=launch.may_use_host_credentials(reference),
            trusted=launch.is_trusted,
            is_early=launch.request.only_fetches,
        )
    )


def _deliver(launch: Launch, code: Code, target: str) -> None:
    owner = launch.owner
    if code.source is not None:
        if not launch.is_trusted:
            remedy = "Send its content, as `gpuexec submit` and executor.api do."
            raise Invalid("`code` names a folder, and an executor reads none of its host's", remedy)
        from executor.job.project_choice import chosen_entries

        _copy(code.source, chosen_entries(code.source, code.left_out), target, owner, lambda path: path)
    elif code.image is not None:
        _copy_unpacked(pull(launch, code.image).layers[0], target, owner)
    else:
        path = launch.request.code_archive or (
            code.archive and launch.host_path(code.archive, writable=False)
        )
        if path and not os.path.isfile(path):
            raise Invalid(f"the job's code, {code.archive}, is not a file", "Submit the job again.")
        unpacked = f"{launch.record.scratch}/code"
        with open(path, "rb") if path else io.BytesIO(code.base64 or b"") as archive:
            _unpack(archive, code.digest, unpacked)
        _copy_unpacked(unpacked, target, owner)
        storage.remove_tree(unpacked)


def run(launch: Launch) -> None:
    assert launch.job.project
    with step("make the task's sandbox"):
        _deliver(launch, launch.job.project, f"{launch.record.sandbox}/{CODE_FOLDER}")
