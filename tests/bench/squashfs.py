"""The first launch of a 5 GB squashfs image, beside a warm launch of a stored one."""

import os
import shutil
from statistics import median

from support import images
from support.squashfs import squash

from bench.common import Figure, booted, inside

FILES, FILE_BYTES, SMALL_FILES, RUNS = 20, 250_000_000, 20_000, 15


def large_image(workspace, folder):
    """The small root filesystem, with files enough for a PyTorch image. Its data is random, and so stays 5 GB."""
    tree = shutil.copytree(workspace / "rootfs", folder / "tree", symlinks=True)
    for number in range(SMALL_FILES):
        images.put(tree, f"opt/{number // 100}/{number}", str(number))
    noise = [("-p", f"data{number} f 644 0 0 head -c {FILE_BYTES} /dev/urandom") for number in range(FILES)]
    return squash(tree, folder / "large.sqsh", "-comp", "zstd", "-noD", *(w for pair in noise for w in pair))


def measure(workspace, base_layer):
    with booted(workspace) as host:
        image, archive = (
            large_image(workspace, host.folder),
            images.docker_archive(host.folder / "i.tar", [base_layer]),
        )
        os.sync()
        first, warm = (
            ("gpuexec", "run", "--image", each, "--gpus", "1", "--", "nvidia-smi")
            for each in (image, archive)
        )
        ours, theirs = (
            median(each) * 1000 for each in inside(host, "first_launches", RUNS, image, first, warm)
        )
        image.unlink()
        yield Figure("first launch of a 5 GB squashfs", "ms", ours, "a warm launch", theirs, most_ratio=1.5)
