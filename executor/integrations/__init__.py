"""The same GPUs for other container engines."""
