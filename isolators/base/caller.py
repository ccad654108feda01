"""Who is running this command, for the ledger."""

import os
import pwd

from isolators.errors import one_line


def caller() -> str:
    """Returns the name of the user who runs this command, or under sudo of the user who called sudo.

    Root is known without a look-up, which could have to ask a server."""
    if (uid := os.geteuid()) == 0:
        return one_line(os.environ.get("SUDO_USER") or "root")
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
