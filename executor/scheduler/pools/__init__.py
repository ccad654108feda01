"""The places where the scheduler runs tasks: this host, or a Mesos cluster."""
