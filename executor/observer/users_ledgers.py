"""Reads for root the tasks of the host's other users, each of whom has a state folder of their own.

Those folders are hostile data. Each is read by a child with only its owner's rights, and whatever it holds is
billed to that owner.
"""

import os
import pwd
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from executor.config import usual_state_folder
from executor.state.ledger import Entry
from isolators.base import log
from isolators.base.child import Child, Message, Send
from isolators.errors import Failure
from isolators.leasing.shared_leases import state_folders_of_users

_PATIENCE = 10.0
_ENTRIES_IN_A_MESSAGE = 50

Reader = Callable[[str], Iterable[Entry]]


class _Entries(Message):
    entries: list[Entry]


def _folders() -> dict[str, int]:
    """Returns each user's usual state folder, and any other from which a user has shared a lease."""
    usual = ((usual_state_folder(user.pw_dir), user.pw_uid) for user in pwd.getpwall())
    found = {}
    for path, uid in (*usual, *state_folders_of_users()):
        # On NFS, root may be the one user who cannot look.
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            with suppress(PermissionError):
                os.lstat(path)
            found[os.path.normpath(path)] = uid
    return {path: uid for path, uid in found.items() if uid}


def _read_as(uid: int, path: str, read: Reader, send: Send) -> None:
    gid = uid
    with suppress(KeyError):
        gid = pwd.getpwuid(uid).pw_gid
    os.setgroups([])
    os.setgid(gid)
    os.setuid(uid)
    if not os.path.isdir(path) or os.stat(path).st_uid != uid:
        return
    batch = []
    for entry in read(path):
        batch.append(entry)
        if len(batch) == _ENTRIES_IN_A_MESSAGE:
            send(_Entries(batch))
            batch = []
    send(_Entries(batch))


def entries_of_users(read: Reader) -> Iterator[Entry]:
    """Yields what `read` finds in each other user's state folder."""
    for path, uid in _folders().items():
        name, seen = str(uid), set[str]()
        with suppress(KeyError):
            name = pwd.getpwuid(uid).pw_name
        try:
            with Child(partial(_read_as, uid, path, read), "read the ledger", _Entries) as child:
                for entry in (entry for message in child.messages(_PATIENCE) for entry in message.entries):
                    if entry.id not in seen:
                        seen.add(entry.id)
                        yield replace(entry, owner=replace(entry.owner, user=name))
        except (Failure, OSError, ValueError) as error:
            log.warning(
                "the tasks of %s in %s may not all be counted: %s", name, path, error or "it is too slow"
            )
