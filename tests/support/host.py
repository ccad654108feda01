"""A simulated host that a test starts with the real `gpuexec simulate`, and then runs commands in."""

import copy
import ctypes
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from isolators.base import cgroups
from support import eventually

BIN = Path(sys.executable).parent
STATE = "/var/lib/gpuexec"

_libc = ctypes.CDLL(None, use_errno=True)


def _setns(fd):
    if _libc.setns(fd, 0):
        raise OSError(ctypes.get_errno(), "setns")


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


class Host:
    def __init__(self, folder, *flags, **scenario):
        self.folder = folder
        (folder / "scenario.json").write_text(json.dumps(scenario))
        self.env = {
            k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and "GPUEXEC" not in k
        }
        self.env |= {"PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin:/sbin", "HOME": str(folder)}
        command = [
            BIN / "gpuexec",
            "simulate",
            "--private-network",
            "--scenario",
            folder / "scenario.json",
            *flags,
        ]
        self._simulator = subprocess.Popen(
            [*command, "--", "sh", "-c", "echo; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.env,
        )
        assert self._simulator.stdout.readline(), "the simulator did not start"
        [self.pid] = _children(self._simulator.pid)
        self._namespaces = {
            n: os.open(f"/proc/{self.pid}/ns/{n}", os.O_RDONLY) for n in ("pid", "net", "cgroup", "mnt")
        }
        self._started = []
        self._as_user = ()

    def close(self):
        for process in self._started:
            # The simulation's PID namespace cannot end while its processes are our unreaped children.
            with process:
                process.kill()
        self._simulator.communicate(timeout=60)
        for fd in self._namespaces.values():
            os.close(fd)

    def as_user(self, uid):
        """The same host for a user who is not root, and whose home is the copy's `folder`."""
        needed = [Path(path).resolve() for path in (sys.base_prefix, sys.prefix, cgroups.__file__)]
        for folder in sorted({folder for path in needed for folder in path.parents}):
            if not self.path(folder).stat().st_mode & 0o001:
                names = [path.relative_to(folder).parts[0] for path in needed if folder in path.parents]
                self.output("python", "-c", _EXPOSE, folder, *names)
        user = copy.copy(self)
        user.folder = self.folder / f"home-{uid}"
        user.folder.mkdir(exist_ok=True), os.chown(user.folder, uid, uid)
        user.env = {k: v for k, v in self.env.items() if not k.startswith("XDG_")} | {
            "HOME": str(user.folder)
        }
        user._as_user = "setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
        return user

    def path(self, inside):
        """A path of the simulated host, as this process can reach it."""
        return Path(f"/proc/{self.pid}/root{inside}")

    @contextmanager
    def _joined(self, namespace):
        own = os.open(f"/proc/thread-self/ns/{namespace}", os.O_RDONLY)
        _setns(self._namespaces[namespace])
        try:
            yield
        finally:
            _setns(own)
            os.close(own)

    def network(self):
        """Sockets and threads made inside this block are on the simulated host's loopback."""
        return self._joined("net")

    def spawn(self, *argv, env=None, cwd=None, **options):
        top = self.path(cgroups.TOP)
        leaves = (
            [top / "init"] if (top / "init").exists() else [p for p in top.iterdir() if not p.is_symlink()]
        )

        def enter():
            for leaf in leaves:
                (leaf / "cgroup.procs").write_text("0")
            for name in ("net", "cgroup", "mnt"):
                _setns(self._namespaces[name])
            os.chdir(cwd or self.folder)

        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        with self._joined("pid"):
            process = subprocess.Popen(
                [str(word) for word in (*self._as_user, *argv)],
                preexec_fn=enter,
                env=self.env | (env or {}),
                **(streams | options),
            )
        self._started.append(process)
        return process

    def call(self, *argv, input=None, **options):
        process = self.spawn(*argv, **({"stdin": subprocess.PIPE} if input else {}), **options)
        stdout, stderr = process.communicate(input, timeout=100)
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def output(self, *argv, **options):
        result = self.call(*argv, **options)
        assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
        return result.stdout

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
            "gpuexec", "run", "--image", image, *flags, "--", "sh", "-c", script, stdin=subprocess.PIPE
        )
        process.lines = []
        while (line := process.stdout.readline()) != "ready\n":
            assert line, process.stderr.read()
            process.lines.append(line.strip())
        return process

    def configure(self, toml):
        self.path("/etc/gpuexec").mkdir(exist_ok=True)
        self.path("/etc/gpuexec/config.toml").write_text(toml)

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
        return {folder for folder, _, _ in os.walk(self.path(cgroups.TOP))}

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
