"""Loads the operator's own isolators. This comes early, so that a broken plugin costs no pull and no wait."""

from executor.launch.plugins import load_isolators
from executor.launch.steps import Launch

UNDONE_BY = ()


def run(launch: Launch) -> None:
    launch.plugins = load_isolators(launch.config.isolators)
