"""Under systemd's cgroup driver, a reload of systemd leaves a running container its GPU.

The engines need a systemd that sees the simulated GPUs, so a second one is booted inside the simulated host.
"""

import pytest
from support.debian13 import ALLOW_CGROUP_V1
from support.images import put

PREPARE = """mkdir /run/own-proc; mount -t proc proc /run/own-proc
for path in driver devices; do mount --bind /proc/$path /run/own-proc/$path; done
mount --move /run/own-proc /proc; mount --bind -o ro /proc/sys /proc/sys
for folder in docker containerd containers; do mkdir -p /var/lib/$folder; mount -t tmpfs tmpfs /var/lib/$folder; done
mount -t tmpfs tmpfs /tmp; mount -t tmpfs tmpfs /var/log; mount --make-rshared /
mkdir -p /run/systemd/system; cp test.service /run/systemd/system
"""
BOOT_ON_V1 = (
    f"""{PREPARE}exec env -i container=other /usr/lib/systemd/systemd --unit=test.service {ALLOW_CGROUP_V1}"""
)
BOOT = f"""{PREPARE}mkdir /sys/fs/cgroup/booted; echo 0 > /sys/fs/cgroup/booted/cgroup.procs
exec unshare -C sh -ec 'umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
    exec env -i container=other /usr/lib/systemd/systemd --unit=test.service'"""
SERVICE = """[Unit]
DefaultDependencies=no
Wants=dbus.socket dbus.service
After=dbus.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
WorkingDirectory={folder}
Environment=PATH=/srv/gpuexec/.venv/bin:/usr/local/bin:/usr/sbin:/usr/bin HOME=/tmp
ExecStart=/bin/bash -ec 'exec > said 2> errors; . ./script'
"""
# With no driver behind it, a node that may be opened has "No such device or address".
TASK = "try() { head -c 0 /dev/nvidia0 2>&1 || :; }; try > /o/before; until [ -e /o/go ]; do sleep 0.1; done; try > /o/after"
SCRIPT = """mkdir -p image/bin /etc/docker; cp /usr/bin/busybox image/bin; chroot image /bin/busybox --install -s /bin
cp -r /srv/lab/debian13/engines/{{usr,etc}} /; ldconfig; {runtime}
printf '[containers]\\npids_limit = 0\\ndefault_sysctls = []\\n' > /etc/containers/containers.conf
start_docker() {{
    dockerd --iptables=false --ip6tables=false --ip-forward=false --bridge=none --exec-opt native.cgroupdriver=systemd -l fatal >&2 &
    until docker version > /dev/null 2>&1; do kill -0 $!; sleep 0.5; done
    tar -cC image . | docker import - image > /dev/null
}}
PODMAN="--cgroup-manager=systemd --events-backend=none --storage-driver=vfs run --network=none"
PODMAN+=" --ulimit=host -v $PWD:/o"
{set_up}
{run} /bin/sh -c '{task}' & container=$!
until [ -s before ]; do kill -0 $container; sleep 0.1; done
unit=$(systemctl list-units --plain --no-legend 'docker-*.scope' 'libpod-*.scope' | grep -v conmon | cut -d' ' -f1)
systemctl daemon-reload; systemctl set-property --runtime $unit DevicePolicy=strict
touch go; wait $container; cat before after"""
WRAPPED = "gpuexec gpus --install-docker-hook >&2; gpuexec gpus --docker-config > /etc/docker/daemon.json"
ENGINES = {
    "docker --gpus": (
        f"{WRAPPED}; start_docker",
        "docker run --network=none -v $PWD:/o --gpus device=0 image",
    ),
    "the docker backend": (
        "start_docker",
        "gpuexec run --backend=docker -v $PWD:/o --gpus device=0 image",
    ),
    "podman with CDI": (
        "gpuexec cdi -o /etc/cdi/gpuexec.json",
        "podman --runtime=runc $PODMAN --device nvidia.com/gpu=0 --rootfs $PWD/image",
    ),
    "podman with CDI and crun": (
        "gpuexec cdi -o /etc/cdi/gpuexec.json",
        "podman --runtime=crun $PODMAN --device nvidia.com/gpu=0 --rootfs $PWD/image",
    ),
    "podman with the wrapper": (
        ":",
        "podman --runtime=$(which gpuexec-runtime) $PODMAN -e DOCKER_RESOURCE_GPU=1 --rootfs $PWD/image",
    ),
}
# runc 1.1.5, which Debian 12 has, leaves a device out of the unit unless /dev/char has a link to it.
RUNTIMES = {
    "Debian 13's": ":",
    "Debian 12's": "cp /srv/lab/runtimes/bookworm/usr/sbin/runc /usr/sbin",
}


@pytest.mark.parametrize(
    ("engine", "runtime"), [(e, r) for e in ENGINES for r in RUNTIMES if "crun" not in e or "13" in r]
)
def test_a_running_container_keeps_its_gpu(debian13, engine, runtime):
    check_reload(debian13, BOOT, *ENGINES[engine], runtime)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_on_cgroup_v1_the_docker_hook_needs_no_wrapper_for_that(debian13_on_v1, runtime):
    set_up = "test -d /sys/fs/cgroup/devices; gpuexec gpus --install-docker-hook >&2; start_docker"
    check_reload(debian13_on_v1, BOOT_ON_V1, set_up, ENGINES["docker --gpus"][1], runtime)


def check_reload(debian13, boot, set_up, run, runtime):
    folder = debian13.sh("mktemp -dp /shared").strip()
    here = debian13.shared / folder.removeprefix("/shared/")
    put(here, "boot", boot), put(here, "test.service", SERVICE.format(folder=folder), 0o644)
    put(here, "script", SCRIPT.format(runtime=RUNTIMES[runtime], set_up=set_up, run=run, task=TASK))
    result = debian13.call(f"cd {folder}; gpuexec simulate --private-network -- unshare -pfm sh -e boot", 300)
    assert (here / "said").exists(), result.stderr
    opened = "head: /dev/nvidia0: No such device or address"
    assert (here / "said").read_text().splitlines() == [opened, opened], (here / "errors").read_text()[-2000:]
