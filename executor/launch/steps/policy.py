"""Refuses a framework's job that asks for more than the operator's policy allows."""

from msgspec.structs import replace

from executor.launch import policy
from executor.launch.steps import Launch

UNDONE_BY = ()


def run(launch: Launch) -> None:
    request = launch.request
    assert request.confinement
    policy.check_as_written(
        replace(launch.job, code=None) if request.code_archive else launch.job,
        request.has_image,
        request.confinement,
        launch.config,
        request.state_dir,
    )
