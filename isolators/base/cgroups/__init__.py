"""Finds, makes, reads and removes cgroups, on v1 and v2."""
