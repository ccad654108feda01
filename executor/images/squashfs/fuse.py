"""Mounts a squashfs file without root, with a squashfuse that ends by itself however the task does.

squashfuse ends when its mount is gone from every mount namespace, and would itself keep ours alive. So we
leave it behind: we go on in a copy of the namespace, and a helper unmounts the image in the old one. The
helper does that as soon as its socket closes, and so also if we are killed first.
"""

import os
import socket
from contextlib import suppress

from executor.images.model import ImageError
from executor.images.squashfs.formats import Filesystem
from isolators.base import linux, programs
from isolators.base.child import close_all_but, end_process, wait_readable
from isolators.errors import Failure

# squashfuse_ll is several times faster, but takes `uid` only from version 0.2.
_PROGRAMS = "squashfuse_ll", "squashfuse"
_PATIENCE = 60.0
_MOUNTED = b"mounted"


def _help(commands: list[list[str]], target: str, parent: socket.socket) -> None:
    os.setsid()
    close_all_but({parent.fileno()})
    try:
        for command in commands:
            if (result := programs.run(command, _PATIENCE)).status == 0:
                break
        parent.send(_MOUNTED if result.status == 0 else str(result).encode(errors="replace"))
        parent.recv(1)
    finally:
        linux.detach(target)


def mount(path: str, found: Filesystem, target: str) -> None:
    """Mounts the file. The caller is root in a user namespace, whose one id will own every file."""
    options = f"offset={found.offset},uid=0,gid=0"
    commands = [[each, "-o", options, path, target] for each in map(programs.find_program, _PROGRAMS) if each]
    if not commands or not os.access("/dev/fuse", os.R_OK | os.W_OK):
        raise Failure(
            f"without root it needs {'access to /dev/fuse' if commands else 'squashfuse'}",
            "Install squashfuse and fuse3, or use sudo.",
        )
    ours, theirs = socket.socketpair()
    if (helper := os.fork()) == 0:
        with suppress(BaseException):
            _help(commands, target, theirs)
        os._exit(0)
    theirs.close()
    with ours:
        said = ours.recv(1 << 16) if wait_readable(ours.fileno(), 3 * _PATIENCE) else b""
        if said == _MOUNTED:
            linux.unshare(linux.CLONE_NEWNS)
        ours.shutdown(socket.SHUT_WR)
        wait_readable(ours.fileno(), _PATIENCE)
    end_process(helper)
    if said != _MOUNTED:
        raise ImageError(
            f"squashfuse cannot mount it: {said.decode(errors='replace') or 'no answer'}",
            f"It is damaged, or this squashfuse lacks its compression, {found.compression}.",
        )
