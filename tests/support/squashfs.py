"""Squashfs and SIF images, made by the real mksquashfs and Apptainer."""

import shutil
import subprocess
from pathlib import Path

from support import need

APPTAINER = Path(__file__).parents[2] / ".lab/apptainer/bin"


def squash(folder, path, *options):
    need(shutil.which("mksquashfs"), "mksquashfs")
    subprocess.run(["mksquashfs", folder, path, "-quiet", "-no-progress", "-noappend", *options], check=True)
    return path


def apptainer(host, *argv):
    need((APPTAINER / "apptainer").exists(), "Apptainer")
    env = {"PATH": f"{host.env['PATH']}:{APPTAINER}", "APPTAINER_TMPDIR": str(host.folder)}
    return host.output("apptainer", "--silent", *argv, env=env)


def loop_devices(image):
    """Those that hold this file, by the word of util-linux. The kernel has one set for all namespaces."""
    listed = subprocess.check_output(["losetup", "-lnO", "NAME,BACK-INO"], text=True)
    return [line for line in listed.splitlines() if line.split()[1:] == [str(image.stat().st_ino)]]
