"""Keeps `gpuexec run` inside the cgroup that another scheduler accounts for, limits and kills."""

from collections.abc import Collection, Mapping

from isolators.errors import Failure

_JOB_VARIABLES = {"SLURM_JOB_ID": "Slurm", "LSB_JOBID": "LSF", "PBS_JOBID": "PBS", "NOMAD_ALLOC_ID": "Nomad"}


def scheduler_of(env: Mapping[str, str]) -> str | None:
    return next((name for variable, name in _JOB_VARIABLES.items() if env.get(variable)), None)


def check_stays_inside(env: Mapping[str, str], limited: Collection[str], *, is_v2: bool) -> None:
    """Refuses limits inside another scheduler's job on cgroup v2. There a task with limits goes beside its
    caller, where the job's own limits do not reach."""
    if (scheduler := scheduler_of(env)) and limited and is_v2:
        raise Failure(
            f"on cgroup v2 a {min(limited)} limit would take the task out of its {scheduler} job's cgroup",
            f"Drop the limit from the job and the config, and ask {scheduler} for it.",
        )
