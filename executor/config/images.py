"""The [images] table of the operator's config."""

import os

from executor.job.keys.program import PullPolicy
from isolators.base.units import Duration, Size
from isolators.contract import Settings


def _check_connections(count: int | None) -> None:
    if count is not None and not 1 <= count <= 64:
        raise ValueError("connections must be from 1 to 64")


class RegistrySettings(Settings, frozen=True):
    """The settings of one registry, in [images.registries]."""

    mirrors: tuple[str, ...] = ()
    ca_file: str | None = None
    plain_http: bool = False
    connections: int | None = None

    def __post_init__(self) -> None:
        _check_connections(self.connections)


class ImageSettings(Settings, frozen=True):
    """How images are pulled, and how much room they may take."""

    pull: PullPolicy = "missing"
    max_size: Size = Size(200 << 30)
    parallel: int = 4
    connections: int = 8
    timeout: Duration = Duration(60)
    retry_for: Duration = Duration(75)
    proxy: str | None = None
    registries: dict[str, RegistrySettings] = {}  # noqa: RUF012
    shared_store: str | None = None
    shared_timeout: Duration = Duration(10)

    def __post_init__(self) -> None:
        if not 1 <= self.parallel <= 64 or not self.timeout or not self.max_size:
            raise ValueError("parallel must be from 1 to 64, and timeout and max_size more than zero")
        _check_connections(self.connections)
        store = self.shared_store
        if store is not None and (not store.startswith("/") or store.rstrip("/") != os.path.normpath(store)):
            raise ValueError("shared_store must be a folder's absolute path, such as /shared/gpuexec")
        if not self.shared_timeout:
            raise ValueError("shared_timeout must be more than zero")

    def connections_to(self, host: str) -> int:
        own = self.registries.get(host)
        return (own and own.connections) or self.connections
