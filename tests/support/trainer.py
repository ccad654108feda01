"""Builds trainer.c, which needs no library and so runs in any image."""

import subprocess
from pathlib import Path


def build_trainer(workspace):
    """Returns its path, which is in a folder of its own."""
    if not (program := workspace / "trainer/trainer").exists():
        program.parent.mkdir(exist_ok=True)
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-static", "-pthread", "-w", "-o", program, source], check=True)
    return program
