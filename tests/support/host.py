"""The test kit's host, with shorthands for gpuexec's own commands and a check for what they leave behind."""

import copy
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from executor.testing import GpuHost
from isolators.base.cgroups import host_cgroups
from support import eventually

BIN = Path(sys.executable).parent
STATE = "/var/lib/gpuexec"


def _children(pid):
    stats = (_read(f"/proc/{name}/stat") for name in os.listdir("/proc") if name.isdecimal())
    return [int(stat.split()[0]) for stat in stats if stat and int(stat.rpartition(")")[2].split()[1]) == pid]


def _read(path):
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


# Covers a folder, in the simulated host alone, with an open one that holds just one of its entries.
_EXPOSE = """import os, sys
from isolators.base.shadow import shadow
shadow(sys.argv[1], set(os.listdir(sys.argv[1])) - set(sys.argv[2:]))"""


def opening_gpuexec_to_users(reach=Path):
    """Yields the commands that let every user of a simulated host read gpuexec and its Python."""
    needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, host_cgroups.__file__)]
    for folder in sorted({folder for path in needed for folder in path.parents}):
        if not reach(folder).stat().st_mode & 0o001:
            names = [path.relative_to(folder).parts[0] for path in needed if folder in path.parents]
            yield "python", "-c", _EXPOSE, str(folder), *names


class Host(GpuHost):
    """Here `run` runs a task, and `call` a command."""

    _as_user = ()
    call = GpuHost.run

    def __init__(self, folder, *flags, **scenario):
        assert set(flags) <= {"--cgroup-v1"}
        super().__init__(folder, scenario, for_mesos=bool(flags))

    def as_user(self, uid):
        """The same host for a user who is not root, and whose home is the copy's `folder`."""
        for command in opening_gpuexec_to_users(self.path):
            self.output(*command)
        user = copy.copy(self)
        user.folder = self.folder / f"home-{uid}"
        user.folder.mkdir(exist_ok=True), os.chown(user.folder, uid, uid)
        user.env = {k: v for k, v in self.env.items() if not k.startswith("XDG_")} | {
            "HOME": str(user.folder)
        }
        user._as_user = "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
        return user

    def spawn(self, *argv, **options):
        return super().spawn(*self._as_user, *argv, **options)

    def output(self, *argv, **options):
        return self.call(*argv, check=True, **options).stdout

    def sh(self, script):
        return self.output("sh", "-ec", script)

    def gpuexec(self, *argv, **options):
        return self.call("gpuexec", *argv, **options)

    def json(self, *argv):
        return json.loads(self.gpuexec(*argv, "--json").stdout)

    def run(self, image, script, *flags, **options):
        image_flags = ("--image", image) if image else ()
        return self.gpuexec("run", *image_flags, *flags, "--", "/bin/sh", "-c", script, **options)

    def says(self, image, script, *flags, **options):
        """The lines that a successful task prints."""
        result = self.run(image, script, *flags, **options)
        assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
        return result.stdout.splitlines()

    def start(self, image, *flags, before=":", after="read _"):
        """A task that has run `before`, and now waits for a line on its standard input."""
        script = f"{before}; echo ready; {after}"
        process = self.spawn(
            "gpuexec", "run", "-i", "--image", image, *flags, "--", "sh", "-c", script, stdin=subprocess.PIPE
        )
        process.lines = []
        while (line := process.stdout.readline()) != "ready\n":
            assert line, process.stderr.read()
            process.lines.append(line.strip())
        return process

    def kill_scheduler(self):
        """Kills every scheduler as a crash would. The next command that needs a user's own starts it again."""

        def schedulers():
            lines = self.processes().items()
            return [
                pid
                for pid, line in lines
                if re.search(r"scheduler\.server\.main|gpuexec scheduler(?! --relay)", line)
            ]

        victims = schedulers()
        self.call("kill", "-9", *victims)
        eventually(lambda: not set(victims) & set(schedulers()), "the scheduler to end")

    def processes(self):
        """Maps the PIDs of live processes, as the simulated host numbers them, to their command lines."""
        folders = (p for p in self.path("/proc").iterdir() if p.name.isdecimal())
        lines = {int(folder.name): _read(folder / "cmdline").replace("\0", " ") for folder in folders}
        return {pid: line for pid, line in lines.items() if line}

    def mounts(self):
        """Mount points in every mount namespace that a process holds."""
        tables = (_read(self.path(f"/proc/{pid}/mountinfo")) for pid in self.processes())
        return {" ".join(line.split()[2:5]) for table in tables for line in table.splitlines()}

    def cgroups(self):
        return {folder for folder, _, _ in os.walk(self.path(host_cgroups.TOP))}

    def snapshot(self):
        files = {str(p) for name in ("tasks", "leases") for p in self.path(f"{STATE}/{name}").glob("*")}
        return {
            "processes": set(self.processes()),
            "mounts": self.mounts(),
            "cgroups": self.cgroups(),
            "files": files,
        }

    def added_since(self, before, kinds=("processes", "mounts", "cgroups", "files")):
        now = self.snapshot()
        return {kind: added for kind in kinds if (added := now[kind] - before[kind])}

    def wait_until_like(self, before, *kinds):
        kinds = kinds or tuple(before)
        try:
            eventually(lambda: not self.added_since(before, kinds))
        except AssertionError:
            raise AssertionError(f"left behind: {self.added_since(before, kinds)}") from None
