"""The observer's questions about the driver. Each is a short process, which prints its answer as JSON.

The server itself never loads NVML: that can hang, and a process that has a GPU open prevents its reset.
"""

import sys
from functools import partial

import msgspec
from msgspec import Struct

from executor.config import Config, ConfigFlags, load_config
from executor.doctor.findings import Finding, fault
from executor.handles.task.live import live_tasks
from executor.observer.inventory import HostGpus, read_inventory
from isolators.base import log
from isolators.errors import Failure
from isolators.gpu.health.judgement import Sample
from isolators.gpu.inventory.fan_out import fan_out
from isolators.leasing.leases import Leases

_SAMPLE_SECONDS = 5.0


class GpuReading(Struct):
    """The host's GPUs, with a sample of each that no task's monitor is sampling."""

    host: HostGpus
    samples: list[Sample] = []


def _sample_the_rest(host: HostGpus, state_dir: str) -> list[Sample]:
    """Samples the GPUs that no task's monitor samples, except any that is faulty or would have to be
    woken."""
    watched = {uuid for task in live_tasks(state_dir) for uuid in task.gpus}
    held = Leases(state_dir).holders()
    healthy = (gpu for gpu in host.gpus if not (gpu.fault or gpu.mig_enabled or gpu.uuid in watched))
    if not (gpus := [gpu for gpu in healthy if gpu.persistence_mode or gpu.uuid in held]):
        return []
    from isolators.gpu.health.monitor import sample_once

    questions = [partial(sample_once, host.nvml, gpu) for gpu in gpus]
    answers = fan_out(questions, "sample a GPU", Sample, _SAMPLE_SECONDS)
    return [answer for answer in answers if isinstance(answer, Sample)]


def _findings(config_flags: ConfigFlags, state_dir: str) -> list[Finding]:
    from executor.doctor.host import Doctor

    try:
        findings, config = [], load_config(config_flags)
    except Failure as failure:
        findings, config = [fault("config", failure)], Config()
    return findings + Doctor(config, state_dir).examine(starts_a_container=False)


def main(question: str, state_dir: str, *config_flags: str) -> None:
    log.show_from(log.ERROR)
    answer: list[Finding] | GpuReading
    if question == "doctor":
        answer = _findings(list(config_flags) or None, state_dir)
    else:
        host = read_inventory(list(config_flags) or None, state_dir)
        answer = GpuReading(host, _sample_the_rest(host, state_dir) if question == "samples" else [])
    sys.stdout.buffer.write(msgspec.json.encode(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
