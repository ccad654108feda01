"""The supervisor: the process that launches one task, watches it to its end, and cleans up after it."""
