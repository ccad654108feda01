"""The scheduler behind `gpuexec submit`: one queue for all jobs, on this host or on a Mesos cluster."""
