"""Runs a command whose output nobody reads until its task or job is over, which must happen anyway."""

import asyncio
import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

from executor.backends.process_tree import mask, read
from soak.site import HUNG_SECONDS

_PIPE_BYTES = 4096
_LOOK_SECONDS = 1


async def _is_over(site, process, name, uid):
    """A job's scheduler knows. `run` handles SIGTERM for just as long as it supervises, and a `submit` that was
    refused has no job and handles none either."""
    if process.poll() is not None or not (found := read(process.pid)):
        return True
    if "submit" in process.args and (job := (await site.jobs_of(uid)).get(name)):
        return set(job["instances"]) <= {"finished", "failed", "killed"}
    with suppress(OSError):
        is_asleep = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"
        return is_asleep and not found.caught & mask(signal.SIGTERM)
    return False


async def call(site, log, *argv, uid, **options):
    """As `Site.call`. The pipe is full from the start."""
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES))
    process = site.users[uid].spawn(*argv, stdout=writer, stderr=writer, **options)
    os.close(writer)
    try:
        async with asyncio.timeout(HUNG_SECONDS):
            await asyncio.sleep(_LOOK_SECONDS)
            while not await _is_over(site, process, log, uid):
                await asyncio.sleep(_LOOK_SECONDS)
    except TimeoutError:
        site.note_hang(process, log)
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe, open(site.folder / f"logs/{log}.log", "ab") as file:
        ending = asyncio.create_task(site.wait_for(process, log))
        while not ending.done():
            await asyncio.wait([ending], timeout=0.05)
            file.write(pipe.read() or b"")
    return ending.result()
