"""The [images] table of the operator's config."""

from executor.job.parts import PullPolicy
from isolators.base.units import Duration, Size
from isolators.contract import Settings


class RegistrySettings(Settings, frozen=True):
    mirrors: tuple[str, ...] = ()
    ca_file: str | None = None
    plain_http: bool = False


class ImageSettings(Settings, frozen=True):
    """How images are pulled, and how much room they may take."""

    pull: PullPolicy = "missing"
    max_size: Size = Size(200 << 30)
    parallel: int = 4
    timeout: Duration = Duration(60)
    retry_for: Duration = Duration(75)
    proxy: str | None = None
    registries: dict[str, RegistrySettings] = {}  # noqa: RUF012

    def __post_init__(self) -> None:
        if not 1 <= self.parallel <= 64 or not self.timeout or not self.max_size:
            raise ValueError("parallel must be from 1 to 64, and timeout and max_size more than zero")
