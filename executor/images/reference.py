"""Registry references, read as Docker reads them."""

import re
from typing import NamedTuple

from executor.images.model import ImageError

DOCKER_HUB = "docker.io"

_MAX_LENGTH = 512
_HOST = re.compile(r"([a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")


class Reference(NamedTuple):
    registry: str
    repository: str
    version: str
    """A digest, or else a tag."""

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, at, digest = text[: _MAX_LENGTH + 1].strip().removeprefix("docker://").partition("@")
        first, slash, rest = name.partition("/")
        has_host = slash and (set(first) & set(".:") or first == "localhost" or first != first.lower())
        registry, path = (first.lower(), rest) if has_host else (DOCKER_HUB, name)
        repository, colon, tag = path.partition(":")
        if (
            len(text) > _MAX_LENGTH
            or not _HOST.fullmatch(registry)
            or not all(map(_COMPONENT.fullmatch, repository.split("/")))
            or (colon and not _TAG.fullmatch(tag))
            or (at and not _DIGEST.fullmatch(digest))
        ):
            raise ImageError(
                "it is not an image reference",
                "Write [HOST/]name[:tag][@DIGEST] in lower case; a path starts with / or . or ends in .tar.",
            )
        if registry in ("index.docker.io", "registry-1.docker.io"):
            registry = DOCKER_HUB
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, digest or tag or "latest")

    @property
    def is_pinned(self) -> bool:
        return ":" in self.version

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    def __str__(self) -> str:
        return f"{self.name}{'@' if self.is_pinned else ':'}{self.version}"
