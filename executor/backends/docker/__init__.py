"""The `docker` backend, for images that only Docker has and for tasks that should show in `docker ps`."""
