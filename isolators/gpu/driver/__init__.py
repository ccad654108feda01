"""Finds the host's NVIDIA driver, copies it into a volume, and shows it to a task."""
