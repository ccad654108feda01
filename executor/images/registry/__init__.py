"""Pulls images from OCI and Docker registries, and pushes a job's code to one."""
