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
    """Whether a stored image is imported again if its record is incomplete, however long that takes, and is
    published if the shared store lacks it."""
    waits_for_publisher: bool = False
    """Whether to return only once an image that this request publishes is in the shared store."""
    is_early: bool = False
    """Whether no task needs the image yet, so that it is fetched only if there is plenty of room."""
    auth: RegistryAuth | None = None
    host_credentials: bool = True
    trusted: bool = True
    """Whether the caller may use any stored image, without showing that it could pull that image."""
    scratch: str | None = None
    """Where a squashfs image may be mounted, by a caller that has a mount namespace of its own."""
    permit_mount: Callable[[], AbstractContextManager[str]] | None = None
    """Gives the path of the squashfs file to mount, or refuses. Only an untrusted job has this."""
