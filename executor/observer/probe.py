"""The questions that the observer asks in a short process, which prints its answer as JSON.

The server itself never loads NVML: that can hang, and a process that has a GPU open prevents its reset. Nor
does it fork, because it has threads.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from isolators.base import log
from isolators.errors import Failure

# Each question imports only what it needs, because a page waits for the answer.
if TYPE_CHECKING:
    from executor.doctor.findings import Finding
    from executor.observer.inventory import HostGpus
    from isolators.gpu.health.judgement import Sample

_SAMPLE_SECONDS = 5.0


def _sample_the_rest(host: "HostGpus", state_dir: str) -> list["Sample"]:
    """Samples the GPUs that no task's monitor samples, except any that is out of use or would have to be
    woken."""
    from executor.handles.task.live import live_tasks
    from isolators.gpu.health.judgement import Sample
    from isolators.gpu.health.monitor import sample_once
    from isolators.gpu.inventory.fan_out import fan_out
    from isolators.leasing.leases import Leases

    watched = {uuid for task in live_tasks(state_dir) for uuid in task.gpus}
    held = Leases(state_dir).holders()
    healthy = (
        gpu for gpu in host.gpus if not (gpu.fault or gpu.drained or gpu.mig_enabled or gpu.uuid in watched)
    )
    gpus = [gpu for gpu in healthy if gpu.persistence_mode or gpu.uuid in held]
    questions = [partial(sample_once, host.nvml, gpu) for gpu in gpus]
    answers = fan_out(questions, "sample a GPU", Sample, _SAMPLE_SECONDS)
    return [answer for answer in answers if isinstance(answer, Sample)]


def _gpus(state_dir: str, *config_flags: str) -> tuple["HostGpus", list["Sample"]]:
    from executor.observer.inventory import read_inventory

    host = read_inventory(config_flags, state_dir)
    return host, _sample_the_rest(host, state_dir)


def _findings(state_dir: str, *config_flags: str) -> list["Finding"]:
    from executor.config import Config, load_config
    from executor.doctor.findings import fault
    from executor.doctor.host import Doctor

    try:
        findings, config = [], load_config(config_flags)
    except Failure as failure:
        findings, config = [fault("config", failure)], Config()
    return findings + Doctor(config, state_dir).examine(starts_a_container=False)


def _usage(state_dir: str, period: str) -> object:
    from executor.observer import usage_view

    log.show_from(log.WARNING)
    return usage_view.report(state_dir, msgspec.json.decode(period, type=usage_view.Period))


def main(question: str, *arguments: str) -> None:
    log.show_from(log.ERROR)
    answerers: dict[str, Callable[..., object]] = {"gpus": _gpus, "doctor": _findings, "usage": _usage}
    sys.stdout.buffer.write(msgspec.json.encode(answerers[question](*arguments)))


if __name__ == "__main__":
    main(*sys.argv[1:])
