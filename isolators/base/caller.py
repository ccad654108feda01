"""Who is running this command, for the ledger."""

import os
import pwd

from isolators.errors import one_line


def caller() -> str:
    """Behind sudo, the user who called it. Root is known without a look-up, which can ask a server."""
    if (uid := os.geteuid()) == 0:
        return one_line(os.environ.get("SUDO_USER") or "root")
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
