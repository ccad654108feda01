"""Gets a job's project folder to where agents can have it: into the job itself, or into the code store."""

import hashlib
import io
import os
from contextlib import suppress

from msgspec.structs import replace

from executor.config.images import ImageSettings
from executor.job import project
from executor.job.keys.program import Code
from executor.job.model import Job
from executor.job.project_choice import chosen_entries
from isolators.base import log, storage
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Failure, Invalid, step

# The largest archive that travels in the job. Every instance's TaskInfo carries it through the master.
MAX_CARRIED = Size(256 << 10)


def _in_folder(store: str, archive: bytes, is_dry_run: bool) -> Code:
    digest = hashlib.sha256(archive).hexdigest()
    path = os.path.join(store, f"sha256-{digest}.tar.gz")
    with step(f"write to the code store {store}"):
        if not is_dry_run and not (os.path.isfile(path) and os.path.getsize(path) == len(archive)):
            storage.write_atomically(path, archive)
            # To NFS an agent's root is often nobody. The folder's own mode says who may read.
            os.chmod(path, 0o644)
        elif not is_dry_run:
            # The archive's time is renewed, so that an operator can remove unused archives by their age.
            with suppress(OSError):
                os.utime(path)
    return Code(archive=path, digest=f"sha256:{digest}")


def _in_registry(store: str, archive: bytes, settings: ImageSettings) -> Code:
    from executor.images.registry.push import push_layer

    try:
        return Code(image=push_layer(store, archive, settings))
    except Failure as failure:
        raise Failure(f"cannot push the code to {store}: {failure.problem}", failure.remedy) from failure


def put_in_store(store: str, archive: bytes, settings: ImageSettings, *, is_dry_run: bool = False) -> Code:
    """`store` is a folder that the agents share, or a repository in a registry."""
    if store.startswith("/"):
        return _in_folder(store, archive, is_dry_run)
    return Code(image=store) if is_dry_run else _in_registry(store, archive, settings)


def packed(code: Code) -> tuple[bytes, list[project.Entry]]:
    """Returns the archive of a project folder, and what is in it."""
    assert code.source
    entries, buffer = chosen_entries(code.source, code.left_out), io.BytesIO()
    with step(f"read the code in {code.source}"):
        project.write_archive(code.source, entries, buffer)
    log.info("the code has %d files and folders, and packs to %s", len(entries), Size(buffer.tell()))
    return buffer.getvalue(), entries


def with_code_sent(job: Job, store: str | None, settings: ImageSettings, *, is_dry_run: bool = False) -> Job:
    """Packs the job's project folder, and returns the job with the archive, or its place, as `code`.

    `store` takes an archive that is too large to carry."""
    if (code := job.project) is None or code.source is None:
        return job
    archive, entries = packed(code)
    if (size := Size(len(archive))) <= MAX_CARRIED:
        return replace(job, code=Code(base64=archive))
    if not store:
        raise Invalid(
            f"the code in {code.source} packs to {size}, and a job can carry {MAX_CARRIED}; "
            f"most is in {project.largest(entries)}",
            "Set submit.code_store in the config to a shared folder or a registry's repository, "
            "or leave more out with .gitignore or `code.without`.",
            EXIT_USAGE,
        )
    return replace(job, code=put_in_store(store, archive, settings, is_dry_run=is_dry_run))
