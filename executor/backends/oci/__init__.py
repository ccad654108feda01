"""The `oci` and `host` backends, where root has crun or runc make the container."""
