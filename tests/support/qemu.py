"""Boots an unpacked Debian kernel under QEMU's emulation, which needs no KVM."""

import shlex
import shutil
import subprocess
from pathlib import Path

from support import need
from support.images import put

# With `norandmaps`, QEMU translates Python's code once, and not again for each process.
_KERNEL_LINE = "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off norandmaps"
_PROLOGUE = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
"""


def _modules_in_order(kernel, names):
    """Each after those that it needs. Some kernels have one or another built in."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in kernel.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in files and name not in ordered:
            unpack = {".xz": "xz", ".zst": "zstd"}.get(files[name].suffix)
            data = (
                subprocess.check_output([unpack, "-dc", files[name]]) if unpack else files[name].read_bytes()
            )
            for needed in data.partition(b"\0depends=")[2].partition(b"\0")[0].decode().split(","):
                add(needed.replace("-", "_"))
            ordered[name] = data

    for name in names:
        add(name)
    return ordered


def command(folder, kernel, modules, init, shares, writable=()):
    """The guest loads the modules and runs the script `init`. `shares` maps 9p tags to folders."""
    image = next(kernel.glob("boot/vmlinuz*"), None)
    need(shutil.which("qemu-system-x86_64") and image, "QEMU and a kernel")
    put(root := folder / "initramfs", "init", _PROLOGUE + init)
    put(root, "bin/busybox", Path(shutil.which("busybox")).read_bytes())
    for number, (name, data) in enumerate(_modules_in_order(kernel, modules).items()):
        put(root, f"modules/{number:02}-{name}.ko", data)
    subprocess.run(
        "find . | busybox cpio -o -H newc > ../initrd", shell=True, cwd=root, check=True, capture_output=True
    )
    words = shlex.split("qemu-system-x86_64 -accel tcg -smp 2 -m 2g -nic none -nographic -no-reboot")
    words += ["-kernel", image, "-initrd", folder / "initrd", "-append", _KERNEL_LINE]
    for tag, path in shares.items():
        share = f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap"
        words += ["-virtfs", share + ",readonly=on" * (tag not in writable)]
    return words
