"""Gives the containers of other engines, such as Docker and Podman, the same GPUs as gpuexec's own tasks."""
