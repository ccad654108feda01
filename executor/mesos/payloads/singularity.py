"""Reads Singularity's payload for a deploy that has `executorData`. Any other deploy is a plain command."""

import hashlib
import os
from typing import Any

import msgspec

from executor import documents
from executor.job.keys.program import CarriedFile
from executor.job.model import Job
from executor.mesos.payloads.model import SOURCE, Payload
from isolators.base import log
from isolators.errors import Invalid, brief


class _Embedded(msgspec.Struct, rename="camel"):
    filename: str
    content: bytes
    md5sum: str | None = None
    target_folder_relative_to_task: str | None = None


class _ExecutorData(msgspec.Struct, rename="camel"):
    """The fields of `executorData` that gpuexec honours."""

    cmd: str = ""
    extra_cmd_line_args: tuple[str, ...] = ()
    successful_exit_codes: tuple[int, ...] = ()
    embedded_artifacts: tuple[_Embedded, ...] = ()
    user: str | None = None
    sig_kill_processes_after_millis: int | None = None
    max_task_threads: int | None = None
    max_open_files: int | None = None


# gpuexec neither cleans the sandbox nor rotates stdout, which is all that these two can ask for.
_TRUE_ANYWAY = ("preserveTaskSandboxAfterFinish", "skipLogrotateAndCompress")
# The scheduler adds the fields below from its own config, so no deploy can leave them out.
_ABOUT_UPLOADS = (
    "s3UploaderKeyPattern",
    "s3UploaderAdditionalFiles",
    "s3StorageClass",
    "applyS3StorageClassAfterBytes",
    "serviceFinishedTailLog",
    "requestGroup",
)
# These fields are not honoured. Each has a log level, and what the log says happens instead.
_PASSED_OVER = {
    "serviceLog": (log.INFO, "the task's output is in stdout and stderr"),
    "defaultS3Bucket": (log.WARNING, "gpuexec uploads nothing"),
    "cpuHardLimit": (log.WARNING, "the agent alone decides how CPU is shared"),
}
# The scheduler makes an HTTP check itself, and leaves only the check of a file to the executor.
_HEALTH_CHECK, _HEALTH_FILE = "healthcheckOptions", "healthcheckResultFilePath"


def _refuse_the_rest(document: dict[str, Any]) -> None:
    honoured = _ExecutorData.__struct_encode_fields__
    known = {*honoured, *_TRUE_ANYWAY, *_ABOUT_UPLOADS, *_PASSED_OVER, _HEALTH_CHECK}
    asked = [key for key, value in document.items() if value and key not in known]
    if isinstance(check := document.get(_HEALTH_CHECK), dict) and check.get(_HEALTH_FILE):
        asked.append(f"{_HEALTH_CHECK}.{_HEALTH_FILE}")
    if asked:
        raise Invalid(
            f"Singularity's executorData has {brief(', '.join(asked))}, which gpuexec cannot honour",
            "Take it out of the deploy. docs/frameworks/singularity.md says what to use instead.",
        )


def _file(artifact: _Embedded) -> CarriedFile:
    digest = hashlib.md5(artifact.content, usedforsecurity=False).hexdigest()
    if artifact.md5sum and artifact.md5sum.lower() != digest:
        raise ValueError(f"the embedded artifact {artifact.filename!r} does not match its md5sum")
    path = os.path.join(artifact.target_folder_relative_to_task or "", artifact.filename)
    return CarriedFile(path=path, base64=artifact.content)


def read(document: dict[str, Any]) -> Payload:
    _refuse_the_rest(document)
    for key, (level, instead) in _PASSED_OVER.items():
        if value := document.get(key):
            log.at(level, "%s is %s, but %s", key, brief(str(value)), instead)
    given = {key: value for key, value in document.items() if value is not None}
    data = msgspec.convert(given, _ExecutorData, strict=False)
    grace = data.sig_kill_processes_after_millis
    keys = {
        # Singularity's own executor joins the arguments unquoted, and its users write `--rate 3` as one.
        "command": " ".join((data.cmd, *data.extra_cmd_line_args)).strip() or None,
        "user": data.user,
        "kill_grace": None if grace is None else f"{grace}ms",
        "pids": data.max_task_threads,
        "rlimits": {"nofile": data.max_open_files} if data.max_open_files else None,
    }
    job = documents.convert(keys, Job, SOURCE)
    job = msgspec.structs.replace(job, files=tuple(map(_file, data.embedded_artifacts)))
    return Payload.foreign(job, successful_codes=data.successful_exit_codes or (0,))
