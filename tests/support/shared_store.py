"""Hosts that share a store. Each has a state folder of its own, and all are on one simulated host."""

import fcntl
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from support import eventually, need


def bytes_served(registry):
    """The bodies that gpuexec has had, by the registry's own access log."""
    lines = (line for line in registry.log.read_text().splitlines() if "gpuexec" in line)
    return sum(
        int(found[1]) for line in lines if (found := re.search(r'"GET /v2/\S* \S+" 20[06] (\d+)', line))
    )


def publishers(host):
    """The PIDs of every publisher and of its working child, as the simulated host numbers them."""

    def is_one(pid):
        try:
            return host.path(f"/proc/{pid}/comm").read_text() == "gpuexec-publish\n"
        except OSError:
            return False

    return sorted(filter(is_one, host.processes()))


def is_locked(path):
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class Store:
    def __init__(self, host, folder, config=""):
        need(shutil.which("mksquashfs"), "mksquashfs")
        self.host, self.path = host, folder / "shared"
        self.path.mkdir(0o755)
        self.configure(config)

    def configure(self, more=""):
        self.host.configure(f'images.shared_store = "{self.path}"\n{more}')

    def new_host(self, **env):
        return Member(self.host, Path(tempfile.mkdtemp(dir=self.path.parent)), env)

    def files(self, pattern="image.sqsh"):
        return sorted(self.path.glob(f"*/{pattern}"))

    def settle(self):
        eventually(lambda: not publishers(self.host), "the publishers to end")

    def fill(self, image):
        """Has another host publish the image, and returns the file."""
        before = self.files()
        result = self.new_host().gpuexec("image", "pull", image)
        assert (result.returncode, result.stderr) == (0, "")
        [file] = set(self.files()) - set(before)
        return file


class Member:
    """One of the hosts that share a store."""

    def __init__(self, host, state, env):
        self._host, self.state, self.env = host, state, {"GPUEXEC_STATE_DIR": os.fspath(state), **env}

    def gpuexec(self, *argv):
        return self._host.gpuexec(*argv, env=self.env)

    def json(self, *argv):
        return json.loads(self.gpuexec(*argv, "--json").stdout)

    def run(self, image, script, *flags):
        return self._host.run(image, script, *flags, env=self.env)

    def says(self, image, script, *flags):
        return self._host.says(image, script, *flags, env=self.env)

    def spawn(self, image, script, *flags, **options):
        argv = "gpuexec", "run", "--image", image, *flags, "--", "sh", "-c", script
        return self._host.spawn(*argv, env=self.env, **options)

    @property
    def has_layers(self):
        return any(self.state.glob("images/layers/*/layer.json"))
