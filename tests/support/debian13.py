"""Debian 13, booted by systemd on cgroup v2, with no network. What a test changes goes with the boot.

As a container it is fast, but has this machine's kernel, and no controller that the machine keeps on v1.
Under QEMU it has Debian's kernel and every controller, and is some twenty times slower.

| In it | Is |
|---|---|
| `/srv/gpuexec` | a copy of the checkout |
| `/srv/lab` | `.lab`, read-only. Its pip installs from the wheels there. |
| `/shared` | its `shared` folder, where commands start |
"""

import itertools
import os
import shlex
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from executor.simulator.cgroup_tree import CgroupTree
from isolators.base import linux
from isolators.base.cgroups import host_cgroups
from isolators.base.child import wait_readable
from support import need, qemu
from support.images import put

CHECKOUT = Path(__file__).parents[2]
LAB = (CHECKOUT / ".lab").resolve()
ROOT = LAB / "debian13/root"

# A service that reads a script's name from the channel, runs it, and answers with its exit code.
_AGENT = """if [ -e /shared/channel.in ] && [ "$container" ]; then exec </shared/channel.in >/shared/channel.out
else exec <>"$(echo /dev/vport*)" >&0; fi
cd /shared; echo ready
while read -r name; do bash -e $name </dev/null >$name.out 2>$name.err; echo $?; done"""
_FILES = {
    "etc/agent": _AGENT,
    "etc/systemd/system/agent.service": "[Unit]\nWants=dbus.socket\n[Service]\nUser=root\n"
    "PassEnvironment=container\nExecStart=/bin/sh /etc/agent\n",
    "etc/pip.conf": "[global]\nno-index = true\nfind-links = /srv/lab/debian13/wheels\n",
    "etc/hosts": "127.0.0.1 localhost debian13\n",
    "etc/hostname": "debian13\n",
}
_SYSTEMD = "/usr/lib/systemd/systemd --unit=agent.service"
ALLOW_CGROUP_V1 = "SYSTEMD_CGROUP_ENABLE_LEGACY_FORCE=1 systemd.unified_cgroup_hierarchy=0"
# /proc/sys and /sys are read-only, which is how systemd knows to leave the machine's kernel alone.
_CONTAINER = f"""cd "$1"; mkdir upper work root; cp -a "$2/var" var
mount -t overlay -o "lowerdir=files:$2,upperdir=upper,workdir=work" overlay root; cd root
mkdir shared srv/gpuexec srv/lab
mount --bind "$1/var" var; mount --bind "$1/shared" shared; mount --bind "$3" srv/gpuexec; mount --bind -o ro "$4" srv/lab
mount -t proc proc proc; mount --bind -o ro proc/sys proc/sys
mount -t sysfs -o ro sysfs sys
if [ "$5" ]; then mount --rbind /sys/fs/cgroup sys/fs/cgroup; else mount -t cgroup2 cgroup2 sys/fs/cgroup; fi
mount -t tmpfs -o mode=755 dev dev; cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty dev
mkdir dev/pts; mount -t devpts -o newinstance,ptmxmode=666,gid=5 devpts dev/pts; ln -s pts/ptmx dev/ptmx
pivot_root . mnt; umount -l mnt; mount --make-rshared /
exec env -i container=other {_SYSTEMD} $5"""
_GUEST = f"""share() {{ mkdir -p $2; mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,$3 $1 $2; }}
share lab /lab ro,cache=loose; share files /files ro,cache=loose
mkdir /own /root; mount -t tmpfs own /own; mkdir /own/upper /own/work
mount -t overlay -o lowerdir=/files:/lab/debian13/root,upperdir=/own/upper,workdir=/own/work overlay /root
share checkout /root/srv/gpuexec ro,cache=loose; share shared /root/shared rw
mkdir -p /root/srv/lab /root/var/lib/gpuexec; mount --bind /lab /root/srv/lab
for folder in var/tmp var/lib/gpuexec; do mount -t tmpfs tmpfs /root/$folder; done
exec switch_root /root {_SYSTEMD}
"""
_MODULES = ("virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "autofs4", "algif_hash", "tun")


def copy_checkout(folder):
    """Its files as they are now, less those that git ignores."""
    names = "git -c safe.directory='*' ls-files -z --cached --others --exclude-standard"
    script = f"{names} | tar -c --null --ignore-failed-read -T - | tar -xC {shlex.quote(str(folder))}"
    subprocess.run(script, shell=True, cwd=CHECKOUT, check=True)
    return folder


class Debian13:
    def __init__(self, folder, checkout, *, emulated=False, cgroup_v1=False):
        """With `cgroup_v1`, the container has the v1 hierarchies of the machine, which must have those."""
        need(ROOT.is_dir(), "Debian 13, for --hosts")
        self._folder, self._numbers = folder, itertools.count()
        (shared := folder / "shared").mkdir()
        self.shared = shared
        for path, text in _FILES.items():
            put(folder / "files", path, text, 0o644)
        with ExitStack() as stack:
            self._in, self._out = (self._fifo(stack, f"{shared}/channel.{end}") for end in ("in", "out"))
            enter = None
            if cgroup_v1:
                command, enter = self._container_on_v1(stack, checkout)
            else:
                command = self._guest(checkout) if emulated else self._container(stack, checkout)
            with open(folder / "console", "w") as console:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, preexec_fn=enter
                )
            stack.enter_context(process)
            stack.callback(process.kill)
            self._process = process
            assert self._answer(600) == b"ready\n"
            self.close = stack.pop_all().close

    @staticmethod
    def _fifo(stack, path):
        os.mkfifo(path)
        stack.callback(os.close, fd := os.open(path, os.O_RDWR))
        return fd

    def _container(self, stack, checkout):
        top = host_cgroups.TOP if host_cgroups.is_v2() else f"{host_cgroups.TOP}/unified"
        cgroup = tempfile.mkdtemp(prefix="debian13-", dir=top)
        os.chmod(cgroup, 0o755)
        stack.callback(lambda: host_cgroups.destroy(cgroup, time.monotonic() + 30))
        enter = f'echo 0 > {cgroup}/cgroup.procs && exec unshare -Cimnpu --kill-child sh -ec "$@"'
        return ["sh", "-c", enter, "-", _CONTAINER, "-", self._folder, ROOT, checkout, LAB]

    def _container_on_v1(self, stack, checkout):
        """Returns the command, and what its process must call first."""
        tree, places = CgroupTree(stack, force_v1=True), [self._folder, ROOT, checkout, LAB]

        def enter():
            linux.enter_private_mounts(), tree.enter()

        return [
            "unshare",
            "-imnpu",
            "--kill-child",
            "sh",
            "-ec",
            _CONTAINER,
            "-",
            *places,
            ALLOW_CGROUP_V1,
        ], enter

    def _guest(self, checkout):
        shares = {"lab": LAB, "files": self._folder / "files", "checkout": checkout, "shared": self.shared}
        command = qemu.command(self._folder, LAB / "debian13/kernel", _MODULES, _GUEST, shares, ["shared"])
        channel = "-device virtio-serial -device virtserialport,chardev=channel -chardev"
        return [*command, *channel.split(), f"pipe,id=channel,path={self.shared}/channel"]

    def _answer(self, seconds):
        deadline, line = time.monotonic() + seconds, b""
        while not line.endswith(b"\n"):
            if wait_readable(self._out, 1):
                line += os.read(self._out, 1)
            else:
                is_awaited = self._process.poll() is None and time.monotonic() < deadline
                assert is_awaited, f"no answer: {(self._folder / 'console').read_text(errors='replace')}"
        return line

    def call(self, script, seconds=1500):
        """Runs a script with `bash -e`, as root, in a plain service."""
        (path := self.shared / f"script-{next(self._numbers)}").write_text(script)
        os.write(self._in, f"{path.name}\n".encode())
        code = int(self._answer(seconds))
        stdout, stderr = (Path(f"{path}.{end}").read_text(errors="replace") for end in ("out", "err"))
        return subprocess.CompletedProcess(script, code, stdout, stderr)

    def sh(self, script):
        result = self.call(script)
        assert result.returncode == 0, f"{result.stdout}\n{result.stderr}"
        return result.stdout
