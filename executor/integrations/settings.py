"""The config's table for `gpuexec-runtime`."""

from isolators.container import Settings


class WrapperSettings(Settings, frozen=True):
    pass
