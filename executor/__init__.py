"""Runs a task in a container and supervises it, under Mesos or with no cluster."""

__version__ = "0.3.0"
