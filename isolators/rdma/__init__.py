"""Joins a task to the host's RDMA fabric: InfiniBand, RoCE or EFA."""
