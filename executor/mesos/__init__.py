"""The executor side of the Mesos v1 HTTP API."""
