"""What all of gpuexec stands on: system calls, cgroups, children, storage, units and logging."""
