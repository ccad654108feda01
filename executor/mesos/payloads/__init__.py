"""Works out what a framework wants run, from whatever it put in TaskInfo.data.

Each framework that has a form of its own has a file here, and a branch in `read_payload`. Aurora's is in
executor/aurora. A file is imported only when its payload has been recognised.
"""

import re
from collections.abc import Collection

from executor import documents
from executor.job.model import Job
from executor.mesos.payloads.model import SOURCE, Payload


def _from_json(data: bytes, declared: Collection[str]) -> Payload:
    document = documents.parse(data, "json", SOURCE)
    if "MARATHON_APP_ID" in declared and {"id", "executor"} <= document.keys():
        # An old Marathon adds the whole app, whose parts are all in the TaskInfo too.
        return Payload.foreign(Job())
    # Singularity's `user` is the one key that it shares with a job of ours.
    ours = set(Job.__struct_fields__) - {"user"}
    if {"cmd", "extraCmdLineArgs"} & document.keys() and not ours & document.keys():
        from executor.mesos.payloads import singularity

        return singularity.read(document)
    job = documents.convert(document, Job, SOURCE)
    # Cook's payload is also a job of ours, and only its variables tell them apart.
    is_cooks = "COOK_JOB_UUID" in declared and document.keys() == {"command"}
    return Payload.foreign(job) if is_cooks else Payload(job)


def read_payload(data: bytes, declared: Collection[str]) -> Payload:
    """Reads TaskInfo.data in any known form. `declared` names the variables that the executor was given."""
    if not data.strip():
        return Payload.foreign(Job())
    if data.startswith(b'{"'):
        return _from_json(data, declared)
    from executor.mesos.payloads import chronos, text

    if (line := text.as_command_line(data)) is None:
        return _from_json(data, declared)
    # What Cook sends a job that brings its own executor: the attempt's number, in Clojure's notation.
    if re.fullmatch(r'\{:instance "[0-9]+"\}', line):
        return Payload.foreign(Job())
    return chronos.read(line) or Payload.foreign(documents.convert({"command": line}, Job, SOURCE))
