"""A user namespace in which a user who is not root may make mounts and containers."""

import os

from isolators.base import linux
from isolators.base.storage import read_text
from isolators.errors import Failure

APPARMOR_REMEDY = (
    "To let other users, set the sysctl kernel.apparmor_restrict_unprivileged_userns to 0, or give "
    "gpuexec's Python an AppArmor profile that has the rule `userns,`."
)


def enter() -> None:
    """Moves the caller into new user and mount namespaces, in which it is root.

    No other id is mapped, so that no setuid helper is needed."""
    maps = {"setgroups": "deny", "uid_map": f"0 {os.geteuid()} 1", "gid_map": f"0 {os.getegid()} 1"}
    try:
        linux.unshare(linux.CLONE_NEWUSER)
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        # AppArmor's rule lets the namespace be made, and then denies what it is for.
        linux.unshare(linux.CLONE_NEWNS)
    except OSError as error:
        problem = f"gpuexec is not root, and cannot make a user namespace: {error.strerror}"
        if is_restricted_by_apparmor():
            raise Failure(
                f"{problem}; AppArmor restricts them here", f"Use sudo. {APPARMOR_REMEDY}"
            ) from error
        raise Failure(
            problem,
            "Use sudo, or have the operator allow them with the sysctls user.max_user_namespaces and "
            "kernel.unprivileged_userns_clone.",
        ) from error


def is_restricted_by_apparmor() -> bool:
    """Whether AppArmor restricts user namespaces, as it does by default from Ubuntu 23.10 on."""
    return read_text("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").strip() == "1"


def is_inside() -> bool:
    """Whether this process is in a namespace like the one that `enter` makes."""
    return read_text("/proc/self/uid_map").split()[2:] == ["1"]
