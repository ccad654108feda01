"""Watches a task's GPUs while it runs, and judges their faults."""
