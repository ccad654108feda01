"""Finds out which GPUs the host has, from the kernel and from NVML."""
