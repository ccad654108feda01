"""The pinned releases. Each has a folder here, named for its commit, with two files that record.py wrote.

`interface.json` has the release's names and its answers. `state.tar.xz` has the files that it stored.
"""

import json
import subprocess
import sys
import sysconfig
import tomllib
from functools import cached_property
from pathlib import Path

import pytest
from support.host import BIN
from support.images import put
from support.packaging import CHECKOUT

SCENARIO = {"gpus": 2, "nvlinks": [[0, 1, 4]]}
"""The simulated host on which each release was recorded."""
PREFIX = "/usr/local/gpuexec"
"""Where the release was installed. The CDI spec's hooks name its Python, and the jobs its executor."""
SOURCE = f"{PREFIX}/source"
IMAGE = "127.0.0.1:5000/released:1"
SPEC = "/etc/cdi/gpuexec.json"
EXAMPLES = "/etc/gpuexec/examples"
WORK = "/usr/local/work"
"""The user's own folder, with the project, the fetched results and the checkpoints."""
TAR = "tar", "--xattrs", "--xattrs-include=*", "--numeric-owner", "-C", "/"

_GIT = "git", "-c", "safe.directory=*", "-C", CHECKOUT


def stay_in_one_boot(host):
    """Gives the host a fixed boot id, because a quarantine ends with the boot that it began in."""
    put(host.path("/run"), "boot_id", "00000000-0000-4000-8000-000000000001\n", 0o444)
    host.output("mount", "--bind", "/run/boot_id", "/proc/sys/kernel/random/boot_id")


class Release:
    def __init__(self, commit):
        self.commit, self.folder = commit, Path(__file__).parent / commit
        self.archive, self.interface_file = self.folder / "state.tar.xz", self.folder / "interface.json"

    @cached_property
    def _interface(self):
        return json.loads(self.interface_file.read_text())

    def __getitem__(self, part):
        return self._interface[part]

    def restore(self, host):
        """Leaves the host as if today's gpuexec had just been installed over the release."""
        stay_in_one_boot(host)
        host.output(*TAR, "-xf", self.archive)
        for name in "python", "gpuexec-executor":
            put(host.path(PREFIX), f"bin/{name}", f'#!/bin/sh\nexec "{BIN / name}" "$@"\n')
        return host

    def is_in_git(self):
        return subprocess.run([*_GIT, "cat-file", "-e", self.commit], capture_output=True).returncode == 0

    def install(self, host):
        """Installs the release's own code from git under PREFIX, and returns the entry point of each script.

        The release borrows its dependencies from the environment that runs the tests."""
        host.output(sys.executable, "-m", "venv", "--without-pip", PREFIX)
        host.path(SOURCE).mkdir()
        source = subprocess.check_output([*_GIT, "archive", self.commit])
        subprocess.run(["tar", "-x", "-C", host.path(SOURCE)], input=source, check=True)
        [packages] = host.path(PREFIX).glob("lib/python*/site-packages")
        (packages / "release.pth").write_text(f"{SOURCE}\n{sysconfig.get_path('purelib')}\n")
        scripts = tomllib.loads(host.path(f"{SOURCE}/pyproject.toml").read_text())["project"]["scripts"]
        for name, target in scripts.items():
            module, function = target.split(":")
            text = f"#!{PREFIX}/bin/python\nfrom {module} import {function}\n{function}()\n"
            put(host.path(PREFIX), f"bin/{name}", text)
        found = host.output(f"{PREFIX}/bin/python", "-c", "import executor; print(executor.__file__)")
        assert found.startswith(SOURCE), found
        return scripts


FIRST, SECOND = RELEASES = Release("1c992cc"), Release("fec3606")

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.commit)
