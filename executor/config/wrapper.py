"""The config's table for `gpuexec-runtime`."""

from isolators.contract import Settings


class WrapperSettings(Settings, frozen=True):
    """The [wrapper] table: how other engines' containers may ask for GPUs, and whether they may share."""

    accept_ids: bool = False
    accept_all: bool = False
    share: bool = False

    def __post_init__(self) -> None:
        if self.accept_all and not self.accept_ids:
            raise ValueError("accept_all needs accept_ids too")
