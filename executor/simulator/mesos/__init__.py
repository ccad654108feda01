"""A real Mesos for the simulated host. It needs no third-party package, so set-up scripts can use it."""
