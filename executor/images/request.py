"""What a launch asks of an image source."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from msgspec import Struct

from executor.config.images import ImageSettings
from executor.job.keys.program import PullPolicy, RegistryAuth


class ImageRequest(Struct, frozen=True, kw_only=True):
    """Which image a launch wants, and what it may do to get it."""

    reference: str
    state_dir: str
    settings: ImageSettings
    hold: Callable[[Sequence[str]], None]
    """Keeps stored folders from garbage collection for as long as the caller lives."""
    path: str | None = None
    """Where to read a local image, if not at its own path."""
    pull: PullPolicy | None = None
    repair: bool = False
    """Whether an image whose stored record is incomplete is imported again, however long that takes."""
    auth: RegistryAuth | None = None
    host_credentials: bool = True
    trusted: bool = True
    """Root's own commands may use any stored image."""
    scratch: str | None = None
    """Where a squashfs image may be mounted, by a caller that has a mount namespace of its own."""
    permit_mount: Callable[[], AbstractContextManager[str]] | None = None
    """For a job that may not mount just any file. It gives the path to use, or refuses."""
