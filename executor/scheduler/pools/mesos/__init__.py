"""Runs the scheduler's tasks on a Mesos cluster, as one framework for each role."""
