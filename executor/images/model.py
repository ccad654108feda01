"""An image, ready to be mounted."""

import signal
from contextlib import suppress
from typing import Any

from msgspec import Struct

from isolators.errors import Failure, Invalid

MAX_LAYERS = 128
MAX_METADATA_BYTES = 8 << 20
UNKNOWN_CONFIG = "an earlier release stored the image without its ports, volumes and health check"


class ImageError(Invalid):
    def __init__(self, problem: str, remedy: str = "Save or push the image again.") -> None:
        super().__init__(problem, remedy)


class TooLarge(ImageError):
    """A layer unpacks to more than the limit, so fetching it again would not help."""


class ImageConfig(Struct, frozen=True, rename="pascal"):
    """The `config` object of an OCI or Docker image."""

    env: list[str] | None = None
    entrypoint: list[str] | None = None
    cmd: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    stop_signal: str | None = None
    # Builders write these in several shapes, and an odd one is no reason to refuse an image.
    exposed_ports: Any = None
    volumes: Any = None
    healthcheck: Any = None

    def __post_init__(self) -> None:
        texts = (*(self.env or ()), *(self.entrypoint or ()), *(self.cmd or ()), self.user, self.working_dir)
        if any("\0" in text for text in texts if text):
            raise ValueError("it holds a NUL character")

    @property
    def variables(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in self.env or ())
        return {name: value for name, equals, value in pairs if name and equals}

    @property
    def stop_signal_number(self) -> int | None:
        if not self.stop_signal:
            return None
        name, _, offset = self.stop_signal.upper().removeprefix("SIG").partition("+")
        with suppress(KeyError, ValueError):
            number = (int(name) if name.isdecimal() else signal.Signals[f"SIG{name}"]) + int(offset or 0)
            if 0 < number <= signal.SIGRTMAX:
                return int(number)
        raise ImageError(f"the image's STOPSIGNAL {self.stop_signal[:40]!r} is not a signal", "Correct it.")


class Image(Struct, frozen=True, kw_only=True):
    """The folders that make up an image's files, and its defaults for running a command."""

    layers: list[str]
    """The folders to lay over each other, from the lowest up."""
    config: ImageConfig = ImageConfig()
    id: str | None = None
    """What identifies the image's content. It is None for a rootfs folder, whose files can change."""
    stored: list[str] = []
    """The folders of the store that must be kept from garbage collection while the image is in use."""
    wrapper: list[str] = []
    """Words that go before every command, to run the scripts that complete the image's environment."""
    config_remedy: str | None = None
    """Set only if `config` lacks the image's ports, volumes and health check. It says how to get them."""

    def require_whole_config(self, purpose: str) -> None:
        """Refuses work that depends on the image's ports, volumes or health check while those are unknown."""
        if self.config_remedy:
            raise Failure(f"cannot {purpose}: {UNKNOWN_CONFIG}", self.config_remedy)
