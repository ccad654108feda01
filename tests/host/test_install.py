"""The package as users install it, outside the checkout."""

import subprocess

import pytest
from support import images, need
from support.host import BIN
from support.packaging import CHECKOUT, PINNED, copy_source


def find_python(version):
    lab = CHECKOUT / f".lab/python{version}/bin/python"
    return lab if lab.exists() else None


@pytest.fixture(scope="module")
def repository(workspace):
    copy = copy_source(workspace / "repository")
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
    subprocess.run(["env", "CC=false", *pip, "install", PINNED, "--no-compile", package], check=True)
    images.docker_archive(folder / "FILE.tar", [base_layer])
    script = """gpuexec simulate -- gpuexec run --image FILE.tar --gpus 1 -- nvidia-smi
        gpuexec bundle image -o executor.tar
        gpuexec simulate -- gpuexec run --image executor.tar --gpus 1 -- gpuexec run --help"""
    env = {"PATH": f"{folder}/venv/bin:/usr/bin:/bin"}
    output = subprocess.check_output(["sh", "-ec", script], cwd=folder, env=env, text=True)
    assert "Running from /usr/local/nvidia/bin/nvidia-smi" in output and "--gpus N|all" in output
