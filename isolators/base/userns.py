"""A user namespace in which a user who is not root may make mounts and containers."""

import os

from isolators.base import linux
from isolators.base.storage import read_text
from isolators.errors import Failure


def enter() -> None:
    """The caller becomes root there. No other id is mapped, so that no setuid helper is needed."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    try:
        linux.unshare(linux.CLONE_NEWUSER)
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    except OSError as error:
        raise Failure(
            f"gpuexec is not root, and cannot make a user namespace: {error.strerror}",
            "Use sudo, or have the operator allow them with the sysctls user.max_user_namespaces, "
            "kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns.",
        ) from error


def is_inside() -> bool:
    """Whether this process is in a namespace like the one that `enter` makes."""
    return read_text("/proc/self/uid_map").split()[2:] == ["1"]
