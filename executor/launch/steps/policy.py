"""Refuses a framework's job that asks for more than the operator's policy allows."""

from executor.launch import policy
from executor.launch.steps import Launch

UNDONE_BY = ()


def run(launch: Launch) -> None:
    request = launch.request
    assert request.confinement
    policy.check_as_written(
        launch.job, request.has_image, request.confinement, launch.config, request.state_dir
    )
