"""Which GPUs a task gets, and the driver that goes with them."""
