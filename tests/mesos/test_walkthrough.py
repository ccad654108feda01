"""The files and commands of docs/start/run.md and submit.md, on real Mesos with simulated GPUs.

Only the images' names and the master's address are replaced. By default the image's `python` is a script that
stands in for the training. With WALKTHROUGH_PYTHON set to an interpreter that has PyTorch, it is that one.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.cluster import MASTER
from support.images import put

PAGES = "".join(
    (Path(__file__).parents[2] / f"docs/start/{name}.md").read_text() for name in ("run", "submit")
)

STAND_IN = """#!/bin/sh
grep -q GPUEXEC_OUTPUT "$1" && probe cuda >/dev/null || exit 2
[ "$2" != 10 ] || { echo the loss has diverged >&2; exit 1; }
echo "$2" > "$GPUEXEC_OUTPUT/model.pt"; echo loss 0.0"""


def install_python(python, root):
    script = (
        "import sys, sysconfig as s; print(sys._base_executable, s.get_path('stdlib'), s.get_path('purelib'))"
    )
    program, standard, packages = subprocess.check_output([python, "-c", script], text=True).split()
    library = root / "usr/local/lib" / Path(standard).name
    shutil.copytree(standard, library, ignore=shutil.ignore_patterns("site-packages", "test"))
    shutil.copytree(packages, library / "site-packages")
    # A CUDA build warns that it cannot use the simulated driver.
    put(library, "sitecustomize.py", "import warnings; warnings.filterwarnings('ignore', 'CUDA init')")
    put(root, "/usr/local/bin/python", Path(program).read_bytes())
    linked = subprocess.run(["ldd", program, *library.rglob("*.so")], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(/\S+) \(0x", linked)):
        if not path.startswith(str(root)):
            put(root, path, Path(path).read_bytes())


def shape(text):
    """What stays the same from one run to the next."""
    return [re.sub(r"job-\w+|agent-.|\d+", "#", line).split() for line in text.strip().splitlines()]


@pytest.mark.timeout(600)
def test_each_command_prints_what_the_page_shows(fleet, own_rootfs, folder):
    if python := os.environ.get("WALKTHROUGH_PYTHON"):
        install_python(python, own_rootfs)
    else:
        put(own_rootfs, "/usr/local/bin/python", STAND_IN)
    page = re.sub("pytorch/pytorch|ubuntu", str(own_rootfs), PAGES).replace("mesos:5050", MASTER)
    project = folder / "project"
    for name, text in re.findall(r"(?s)This is `(\S+)`[^`]*```\w+\n(.*?)```", page):
        put(project, name, text)
    console = "".join(re.findall(r"(?s)```console\n(.*?)```", page))
    steps = [step.partition("\n")[::2] for step in re.split(r"(?m)^\$ ", console)[1:]]
    assert len(steps) > 8 and len(list(project.iterdir())) == 2
    for command, shown in steps:
        # It also reports an instance that fails before the others have started.
        errors = subprocess.PIPE if "--detach" in command else subprocess.STDOUT
        result = fleet.host.call("sh", "-c", command, cwd=project, stderr=errors)
        print(f"$ {command}\n{result.stdout}", end="")
        assert (result.returncode, shape(result.stdout)) == (0, shape(shown)), command
    models = {path.read_bytes() for path in project.glob("results/sweep/*/model.pt")}
    assert len(models) == 2 and (project / "results/first/model.pt").read_bytes() in models
