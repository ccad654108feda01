"""Refuses a framework's job that asks for more than the operator's policy allows."""

from executor.launch import policy
from executor.launch.steps import Launch

UNDONE_BY = ()


def run(launch: Launch) -> None:
    policy.check_job(launch.job, launch.request.has_image, launch.config)
