"""Names the resources by which a Mesos agent offers its GPUs in shares.

Mesos grants only whole GPUs. So a GPU that is to be shared is kept from the agent's own list, every executor
may open it, and its memory is offered in MiB as a resource of its own, such as `gpumem_1` for GPU 1.
"""

PREFIX = "gpumem_"


def gpu_of(resource: str) -> int | None:
    """Returns the number of the GPU whose memory a resource stands for, or None for any other resource."""
    number = resource.removeprefix(PREFIX)
    return int(number) if number != resource and number.isascii() and number.isdecimal() else None
