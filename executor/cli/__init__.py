"""The `gpuexec` command."""
