"""Boots an unpacked Debian kernel under QEMU's emulation, which needs no KVM."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from support import need
from support.images import put

CHECKOUT = Path(__file__).parents[2]

# With `norandmaps`, QEMU translates Python's code once, and not again for each process.
_KERNEL_LINE = "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off norandmaps"
_PROLOGUE = """#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
"""
# A checkout under /tmp would be covered by the guest's own, so it is mounted again, as is the test's folder.
_ON_OUR_FILES = """share() {{ mkdir -p $2; mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,$3 $1 $2; }}
share host /host ro,cache=loose
mount -t proc proc /host/proc; mount -t sysfs sysfs /host/sys; mount -t devtmpfs dev /host/dev
mount -t cgroup2 -o nsdelegate cgroup2 /host/sys/fs/cgroup
for folder in run tmp var/tmp; do mount -t tmpfs tmpfs /host/$folder; done
mkdir -p /host/dev/pts /host{checkout}; mount -t devpts devpts /host/dev/pts
share again /all ro,cache=loose; mount --bind /all{checkout} /host{checkout}; share folder /host{folder} rw
exec switch_root /host /bin/sh -c {script}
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


def run_on_our_files(folder, script, modules=()):
    """Runs a script in a guest that has this machine's files and only cgroup v2, and returns its console.

    The guest has no network, and of the machine's files it can write only those in `folder`."""
    script = f"export PATH={shlex.quote(os.environ['PATH'])}; cd {CHECKOUT}; {script}; busybox poweroff -f"
    init = _ON_OUR_FILES.format(script=shlex.quote(script), checkout=CHECKOUT, folder=folder)
    modules = "virtio_pci", "9pnet_virtio", "9p", "overlay", *modules
    shares = {"host": "/", "again": "/", "folder": folder}
    words = command(folder, CHECKOUT / ".lab/kernel", modules, init, shares, ["folder"])
    return subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    ).stdout
