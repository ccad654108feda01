"""Reads a job file, and makes the job's relative paths absolute."""

import os

from msgspec.structs import replace

from executor import documents
from executor.job.keys.program import is_local_image
from executor.job.model import Job
from executor.job.packing import as_file
from isolators.base.volumes import Volume, is_volume_name
from isolators.errors import not_text


def with_absolute_paths(job: Job, folder: str) -> Job:
    """Returns the job with each relative path made absolute, starting from `folder`."""

    def anchor(path: str) -> str:
        full = os.path.abspath(os.path.join(folder, os.path.expanduser(path)))
        try:
            full.encode()
        except UnicodeEncodeError:
            raise not_text(full) from None
        return full

    def placed(volume: Volume) -> Volume:
        """A bare name means a named volume, unless `folder` holds a file or folder of that name."""
        if volume.is_managed:
            return volume
        on_host = volume.at(anchor(volume.host_path))
        if is_volume_name(volume.host_path) and "bind" not in volume.options:
            if not os.path.lexists(on_host.host_path):
                return volume.managed()
            on_host.bare_name = volume.host_path
        return on_host

    image = anchor(job.image) if job.image and is_local_image(job.image) else job.image
    if code := job.project:
        paths = {key: anchor(path) for key in ("source", "archive") if (path := getattr(code, key))}
        job = replace(job, code=replace(code, **paths, without=tuple(map(anchor, code.left_out)) or None))
    return replace(
        job,
        resume=job.resume and anchor(job.resume),
        image=image,
        volumes=tuple(map(placed, job.volumes)),
        files=tuple(replace(f, source=f.source and anchor(f.source)) for f in map(as_file, job.files)),
        secrets={
            name: f"file:{anchor(source.removeprefix('file:'))}" if source.startswith("file:") else source
            for name, source in job.secrets.items()
        },
    )


def read_job(path: str) -> Job:
    return with_absolute_paths(documents.convert(documents.read(path), Job, path), os.path.dirname(path))
