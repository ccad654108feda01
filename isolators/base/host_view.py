"""Where a path of the host's is, for an executor that has a root filesystem of its own."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from isolators.base.paths import is_within
from isolators.base.rootfs import Root

HOST_ROOT = "/host"
"""Where an executor in its own root filesystem is given the host's `/`."""


class HostView(NamedTuple):
    """Turns a path on the host into the path by which this process reaches it."""

    mounts: Mapping[str, str | None]
    """The executor's volumes: each one's path here, and its path on the host if it has one. On the host's
    own filesystem there are none, and every path is itself."""

    def has_mounted(self, path: str) -> bool:
        return any(is_within(os.path.normpath(path), os.path.normpath(here)) for here in self.mounts)

    def reach(self, path: str, *, follows_links: bool = True) -> str:
        """Returns the path by which this process reaches the host's `path`.

        A path that is in a volume already, or that no volume leads to, comes back as it is. Without
        `follows_links` no file is looked at, which suits a filesystem that may hang."""
        return path if self.has_mounted(path) else self.elsewhere(path, follows_links=follows_links) or path

    def elsewhere(self, path: str, *, follows_links: bool = True) -> str | None:
        """Returns the host's `path` as seen through the widest volume that holds it, or None if none does."""
        sources = {os.path.normpath(there): here for here, there in self.mounts.items() if there}
        if not (covering := [there for there in sources if is_within(os.path.normpath(path), there)]):
            return None
        there = min(covering, key=len)
        inside = os.path.relpath(path, there)
        if there == "/" and follows_links:
            # An absolute link on the host means the host's file, and not ours.
            with Root(sources[there]) as root:
                inside = found[0].lstrip("/") if (found := root.find(path)) else inside
        return os.path.normpath(os.path.join(sources[there], inside))
