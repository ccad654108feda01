"""The config's table for `gpuexec submit`."""

from isolators.contract import Settings


class SubmitSettings(Settings, frozen=True):
    """The [submit] table: defaults for the flags of the same names."""

    master: str | None = None
    executor_image: str | None = None
    executor_command: str | None = None
    role: str = "*"
    credential: str | None = None
    tls: bool = False
    ca_file: str | None = None
