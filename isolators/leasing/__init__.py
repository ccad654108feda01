"""Records which GPUs are in use or out of use, for every gpuexec on the host."""
