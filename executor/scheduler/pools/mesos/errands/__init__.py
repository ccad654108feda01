"""Short tasks that gpuexec runs on chosen agents for its own needs, outside the queue."""
