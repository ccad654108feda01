"""Who is running this command, for the ledger."""

import os
import pwd
from contextlib import suppress

from isolators.errors import one_line


def callers_ids() -> tuple[int, int]:
    """Returns the uid and gid of the user who runs this command, or under sudo of the user who called
    sudo."""
    uid, gid = (os.environ.get(name, "") for name in ("SUDO_UID", "SUDO_GID"))
    is_sudo = os.getuid() == 0 and uid.isdecimal() and gid.isdecimal()
    return (int(uid), int(gid)) if is_sudo else (os.getuid(), os.getgid())


def sudo_user() -> str | None:
    """Returns the name of the user who has called sudo to run this command, or None if nobody has."""
    if (uid := callers_ids()[0]) == os.getuid():
        return None
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def caller() -> str:
    """Returns the name of the user who runs this command, or under sudo of the user who called sudo.

    Root is known without a look-up, which could have to ask a server."""
    if (uid := os.geteuid()) == 0:
        return one_line(os.environ.get("SUDO_USER") or "root")
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
