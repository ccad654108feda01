"""A real Mesos for the simulated host. It imports only the standard library, so scripts can use it."""
