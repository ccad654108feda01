"""gpuexec as the agent's `mesos-executor`, which runs every task that has a plain command and no executor."""
