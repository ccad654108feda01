"""The package as users install it, outside the checkout."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import images, need
from support.host import BIN

CHECKOUT = Path(__file__).parents[2]


def find_python(version):
    lab = CHECKOUT / f".lab/python{version}/bin/python"
    return lab if lab.exists() else None


@pytest.fixture(scope="module")
def repository(workspace):
    """The working tree as a repository of its own, so that a build leaves nothing in the checkout."""
    copy = workspace / "repository"
    for name in ("executor", "isolators"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, copy)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm test"
    subprocess.run(commit, shell=True, cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.run(
        [BIN / "pip", "-q", "wheel", "--no-deps", "-w", repository / "dist", repository], check=True
    )
    return next((repository / "dist").glob("*.whl"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("version", ["3.11", "3.13"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_runs_a_gpu_task(folder, base_layer, repository, wheel, version, source):
    need(python := find_python(version), f"Python {version}")
    subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    package = wheel if source == "wheel" else f"git+file://{repository}"
    # With no compiler, a dependency that has no wheel fails.
    pip = BIN / "pip", "--python", folder / "venv", "-q"
    subprocess.run(["env", "CC=false", *pip, "install", "--no-compile", package], check=True)
    images.docker_archive(folder / "FILE.tar", [base_layer])
    script = """gpuexec simulate -- gpuexec run --image FILE.tar --gpus 1 -- nvidia-smi
        gpuexec bundle image -o executor.tar
        gpuexec simulate -- gpuexec run --image executor.tar --gpus 1 -- gpuexec run --help"""
    env = {"PATH": f"{folder}/venv/bin:/usr/bin:/bin"}
    output = subprocess.check_output(["sh", "-ec", script], cwd=folder, env=env, text=True)
    assert "Running from /usr/local/nvidia/bin/nvidia-smi" in output and "--gpus N|all" in output
