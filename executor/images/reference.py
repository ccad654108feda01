"""Registry references, read as Docker reads them."""

import os
import re
from typing import NamedTuple

from executor.images.model import ImageError

try:
    # The same function as hashlib's, without loading OpenSSL on each launch.
    from _blake2 import blake2b
except ImportError:
    from hashlib import blake2b

DOCKER_HUB = "docker.io"

# Each part has its own limit, so that a reference stays valid when its defaults are written out.
_MAX_NAME, _MAX_LENGTH = 255, 1024
_HOST = r"([a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_TAG = r"(?a)\w[\w.-]{0,127}"
_DIGEST = r"sha256:[0-9a-f]{64}"


def short_digest(text: str) -> str:
    """Returns a hash of the text that is short enough for a folder's name or a label."""
    return blake2b(os.fsencode(text), digest_size=16).hexdigest()


def _is_host(word: str) -> bool:
    """Says whether a name's first part is a host. Capitals suffice: `Build` is a host, but `build` is not."""
    return "." in word or ":" in word or word == "localhost" or word != word.lower()


class Reference(NamedTuple):
    """An image's name, split into its registry, its repository, and its tag or digest."""

    registry: str
    repository: str
    version: str
    """The digest if the reference has one, and otherwise the tag."""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, at, digest = text[: _MAX_LENGTH + 1].strip().removeprefix("docker://").partition("@")
        first, slash, rest = name.partition("/")
        if first.isascii() and _is_host(first.lower()):
            first = first.lower()
        registry, path = (first, rest) if slash and _is_host(first) else (DOCKER_HUB, name)
        repository, colon, tag = path.partition(":")
        if registry in ("index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        if (
            len(text) > _MAX_LENGTH
            or max(len(registry), len(repository)) > _MAX_NAME
            or not re.fullmatch(_HOST, registry)
            or not all(re.fullmatch(_COMPONENT, part) for part in repository.split("/"))
            or (colon and not re.fullmatch(_TAG, tag))
            or (at and not re.fullmatch(_DIGEST, digest))
        ):
            raise ImageError(
                "it is not an image reference",
                "Write [HOST/]name[:tag][@DIGEST] in lower case; a path starts with / or . "
                "or ends in .tar, .sqsh or .sif.",
            )
        return cls(registry, repository, digest or tag or "latest")

    @property
    def is_pinned(self) -> bool:
        return ":" in self.version

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    def __str__(self) -> str:
        return f"{self.name}{'@' if self.is_pinned else ':'}{self.version}"
