"""What a GPU's trouble means: NVIDIA's XID errors, and the recovery actions that its driver asks for."""

# The XID catalogue's immediate action for each of these is a reset or a reboot, or a procedure that ends in
# one. Whether 144 to 150 need one depends on details that NVML does not pass on; the recovery action tells.
_NEEDING_RESET = {
    46: "the GPU timed out",
    48: "a double-bit ECC error",
    62: "an internal controller halted",
    64: "a row remapping failure",
    74: "an NVLink error",
    79: "the GPU fell off the bus",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    110: "a security fault",
    119: "a GSP timeout",
    120: "a GSP error",
    136: "an NVLink failed to train",
    140: "an unrecovered ECC error",
    143: "the GPU failed to initialise",
    151: "a key rotation error",
    155: "an NVLink error that software raised",
    156: "a part of the GPU was retired",
    158: "a fatal timeout",
}
RESET_XIDS = tuple(_NEEDING_RESET)
MEANINGS = {
    13: "a graphics engine exception",
    31: "a memory page fault",
    43: "the GPU stopped processing",
    94: "a contained memory error",
    **dict.fromkeys(range(144, 151), "an NVLink 5 error"),
    154: "the recovery action has changed",
    **_NEEDING_RESET,
}

# The recovery actions, by NVML's numbers. After a stopping action nothing can run on the GPU. After a
# draining action, what runs may go on, but nothing new should start.
_STOPPING = {1: "a reset", 2: "a reboot", 6: "a reset of its bus", 7: "a reboot of the whole system"}
PENDING_REMAP = -1
"""Stands for a recovery action where the driver has none, but a row of the GPU's memory is bad."""
_DRAINING = {
    3: "its peer-to-peer traffic to end",
    4: "a reset once its work has ended",
    PENDING_REMAP: "a reset, to remap a bad row of its memory",
}
HANG = "NVML did not answer for it"


def stops_work(action: int) -> bool:
    return action in _STOPPING


def bars_new_work(action: int) -> bool:
    return action in _STOPPING or action in _DRAINING


def describe_action(action: int) -> str:
    return f"the driver asks for {(_STOPPING | _DRAINING).get(action, f'recovery action {action}')}"


def describe_hang(seconds: float) -> str:
    return f"{HANG} within {seconds:g} s"
