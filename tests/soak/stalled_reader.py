"""Runs a command whose output nobody reads until its task or job is over, which must happen anyway."""

import asyncio
import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

from executor.backends.process_tree import mask, read
from executor.scheduler.store.records import Jobs
from isolators.errors import Failure
from soak.site import HUNG_SECONDS, until

_PIPE_BYTES = 4096
_LOOK_SECONDS = 0.3


def _is_over(site, process):
    """`submit` has its job's journal open. `run` handles SIGTERM for just as long as it supervises."""
    if process.poll() is not None or not (found := read(process.pid)):
        return True
    with suppress(OSError, Failure):
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if (path := link.readlink()).name.startswith("journal"):
                jobs = Jobs(f"{site.folder}/client")
                return path.name != "journal" or jobs.target(path.parent.name).record.progress().is_over
        is_asleep = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[0] == "S"
        return is_asleep and not found.caught & mask(signal.SIGTERM)
    return False


async def call(site, log, *argv, **options):
    """As `Site.call`. The pipe is full from the start."""
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES))
    process = site.host.spawn(*argv, stdout=writer, stderr=writer, **options)
    os.close(writer)
    if not await until(lambda: _is_over(site, process), HUNG_SECONDS, _LOOK_SECONDS):
        site.note_hang(process, log)
    os.set_blocking(reader, False)
    with open(reader, "rb", buffering=0) as pipe, open(site.folder / f"logs/{log}.log", "ab") as file:
        ending = asyncio.create_task(site.wait_for(process, log))
        while not ending.done():
            await asyncio.wait([ending], timeout=0.05)
            file.write(pipe.read() or b"")
    return ending.result()
