"""Runs the scheduler's tasks on its own host, each under a supervisor that outlives the scheduler."""
