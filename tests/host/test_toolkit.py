"""What runs under NVIDIA's container toolkit, under `gpuexec run`, the wrapper, the Docker hook and CDI alike."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images, need
from support.engines import LAB, RECIPES, SHUFFLED, holders, podman
from support.host import STATE
from support.images import link, put
from support.ledger import ledger_of
from support.nvml import add_its_libc
from support.services import Dockerd

from executor.simulator.scenario import uuid_of

MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
COMPAT = "/usr/local/cuda/compat"
HOOK = "/usr/local/bin/nvidia-container-runtime-hook"
VULKAN, EGL = "vulkan/icd.d/nvidia_icd.json", "/usr/share/glvnd/egl_vendor.d/10_nvidia.json"
PROFILE = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf"
NGC = {
    "PATH": "/usr/local/bin:/usr/bin:/bin:/sbin",
    "NVIDIA_VISIBLE_DEVICES": "all",
    "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
    "LD_LIBRARY_PATH": f"{COMPAT}/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
}
DOCKER = "/usr/bin/docker", "-H", "unix:///run/docker.sock"
ENGINES = "run", "docker-backend", "wrapper", "hook", "cdi"
GPU = "--gpus", "1"
NODES = "echo /dev/nvidia[0-9]"


class Site:
    """One host with every engine, and an image like NGC's that also has a driver's program baked in."""

    def __init__(self, host, rootfs, markers):
        self.host = host
        self.root = root = Path(shutil.copytree(rootfs, host.folder / "ngc", symlinks=True))
        put(root, f"{COMPAT}/lib.real/libcuda.so.580.65.06", markers.library("libcuda.so.1", "580.65.06"))
        link(root, f"{COMPAT}/lib.real/libcuda.so.1", "libcuda.so.580.65.06")
        put(root, "/usr/bin/nvidia-smi", "#!/bin/sh\necho baked in\n")
        put(root, f"{MULTIARCH}/libnvidia-ml.so.1", b"")
        (root / "nix").mkdir()
        config = {"Env": [f"{name}={value}" for name, value in NGC.items()]}
        self.archive = images.docker_archive(host.folder / "ngc.tar", [images.tar_of_folder(root)], config)
        host.sh("gpuexec gpus --install-docker-hook; gpuexec cdi -o /etc/cdi/gpuexec.json")
        self.daemon = Dockerd(host, host.output("gpuexec", "gpus", "--docker-config"))
        self.daemon("tag", self.daemon("load", "-qi", self.archive).split()[-1], "ngc")

    def docker(self, script, *flags, runtime="gpuexec"):
        return [
            *DOCKER,
            "run",
            "-i",
            "--rm",
            "--network=none",
            f"--runtime={runtime}",
            *flags,
            "ngc",
            "sh",
            "-c",
            script,
        ]

    def says(self, engine, script, *flags):
        """On GPU 0, whose minor is 2."""
        if engine in ("run", "docker-backend"):
            backend = "--backend", "oci" if engine == "run" else "docker"
            return self.host.says(self.archive, script, "--gpus", "device=0", *backend, *flags)
        if engine == "cdi":
            own = shutil.copytree(self.root, self.host.folder / f"root-{os.urandom(4).hex()}", symlinks=True)
            self.podmans_root, env = own, (f"--env={name}={value}" for name, value in NGC.items())
            command = [
                *podman(self.host),
                "--device=nvidia.com/gpu=0",
                *env,
                *flags,
                "--rootfs",
                own,
                "sh",
                "-c",
                script,
            ]
        else:
            command = self.docker(script, "--gpus=device=0", *flags, runtime=runtime_of(self.host, engine))
        return self.host.output(*command).splitlines()


def runtime_of(host, engine):
    if engine == "hook" and host.path("/sys/fs/cgroup/cgroup.controllers").exists():
        pytest.skip("the hook alone serves only cgroup v1")
    return "runc" if engine == "hook" else "gpuexec"


@pytest.fixture(scope="module")
def _site(boot_for_module, rootfs, markers):
    return Site(boot_for_module(gpus=SHUFFLED, imex_channels=2), rootfs, markers)


@pytest.fixture
def site(_site):
    yield _site
    _site.host.configure("")


@pytest.mark.parametrize("engine", ENGINES)
def test_the_driver_is_wherever_programs_look(site, engine):
    script = f"""ln -s lib.real {COMPAT}/lib
        probe load libcuda.so.1; env -i /bin/probe load libcuda.so.1 {MULTIARCH}/libcuda.so.1 | cut -d' ' -f2
        probe load libnvcuvid.so.1 {MULTIARCH}/libnvidia-ml.so {MULTIARCH}/libnvidia-ml.so.1 \\
            {MULTIARCH}/vdpau/libvdpau_nvidia.so.1 /run/opengl-driver/lib/libcuda.so.1 | cut -d' ' -f2 | uniq -c
        env -i /usr/bin/nvidia-smi -L | grep -o 'GPU-[0-9a-f-]*'
        grep -ho 'lib[A-Za-z_-]*' /etc/{VULKAN} "${{VK_ICD_FILENAMES:-/etc/{VULKAN}}}" {EGL} \\
            /run/opengl-driver/etc/OpenCL/vendors/nvidia.icd | grep nvidia | xargs
        grep -o 'Devices.*0x[0-9a-f]*' {PROFILE}
        echo /dev/nvidia[0-9] /dev/dri/* /usr/local/nvidia/lib* /usr/share/vulkan/icd.d/* ${{VK_ICD_FILENAMES-}}
        touch /usr/local/nvidia/bin/nvidia-smi /usr/bin/nvidia-smi 2>&1 | grep -c Read-only"""
    loaded, *rest = (line.strip() for line in site.says(engine, script))
    vulkan = "/usr/share/vulkan/icd.d/*" if engine == "hook" else f"/usr/share/{VULKAN} /etc/{VULKAN}"
    assert loaded.startswith(COMPAT) and loaded.endswith(" 580.65.06")
    assert rest == [
        *["580.65.06"] * 2,
        f"5 {DRIVER}",
        uuid_of(0),
        "libGLX_nvidia libGLX_nvidia libEGL_nvidia libnvidia-opencl",
        'Devices", 0x4',
        f"/dev/nvidia2 /dev/dri/renderD128 {LIB64} {vulkan}",
        "2",
    ]
    if engine == "cdi":
        assert "baked in" in (site.podmans_root / "usr/bin/nvidia-smi").read_text()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_users_own_mounts_win_and_stay_untouched(site, engine, folder):
    mine = put(folder, "mine", "mine\n")
    (vendors := folder / "vendors").mkdir()
    files = f"/etc/{VULKAN}", "/usr/bin/nvidia-smi", f"{MULTIARCH}/libnvcuvid.so.1", "/etc/ld.so.conf"
    flags = [f"--volume={mine}:{path}" for path in files] + [f"--volume={vendors}:{os.path.dirname(EGL)}"]
    script = f"cat {' '.join(files)}; ls {os.path.dirname(EGL)}; probe load {LIB64}/libnvcuvid.so.1"
    assert site.says(engine, script, *flags, "--read-only") == [
        *["mine"] * 4,
        f"{LIB64}/libnvcuvid.so.1 {DRIVER}",
    ]
    assert (mine.read_text(), list(vendors.iterdir())) == ("mine\n", [])


def test_a_read_only_root_under_dockers_backend_has_the_usual_paths_too(site):
    assert site.says("docker-backend", f"probe load {MULTIARCH}/libnvidia-ml.so.1", "--read-only") == [
        f"{MULTIARCH}/libnvidia-ml.so.1 {DRIVER}"
    ]


def test_the_operators_mounts_win_through_the_images_links_and_an_image_with_no_room_still_runs(
    site, own_rootfs, folder
):
    (
        link(own_rootfs, "/usr/bin", "/bin"),
        put(own_rootfs, "/usr/share", "a file"),
        link(own_rootfs, "/run", "/proc/self"),
    )
    (own_rootfs / f"{MULTIARCH[1:]}/libcuda.so").mkdir(parents=True)
    site.host.configure(f'filesystem.volumes = ["{put(folder, "mine", "mine")}:/bin/nvidia-smi"]')
    script = f"cat /usr/bin/nvidia-smi; echo; probe load {MULTIARCH}/libcuda.so.1 {LIB64}/../bin/../lib64/libcuda.so | wc -l; nvidia-smi -L | wc -l"
    assert site.host.says(own_rootfs, script, *GPU) == ["mine", "2", "1"]


def test_a_linker_finds_the_driver_in_a_red_hat_image(site, own_rootfs):
    multiarch = own_rootfs / f"lib/{os.uname().machine}-linux-gnu"
    (own_rootfs / "usr").mkdir(), multiarch.rename(own_rootfs / "usr/lib64")
    script = "readlink -f /usr/lib64/libcuda.so; ls /usr/lib"
    assert site.host.run(own_rootfs, script, *GPU).stdout == f"{LIB64}/libcuda.so.{DRIVER}\n"


@pytest.mark.parametrize("engine", ["run", "cdi"])
def test_32_bit_libraries_can_be_asked_for_and_a_tmpfs_on_run_hides_nothing_from_nix(site, engine):
    need(os.uname().machine == "x86_64", "x86-64")
    script = (
        "readlink -f /usr/lib/i386-linux-gnu/libcuda.so.1; probe load /run/opengl-driver/lib/libcuda.so.1"
    )
    assert site.says(engine, script, "--tmpfs=/run", "--env=NVIDIA_DRIVER_CAPABILITIES=compute,compat32") == [
        f"/usr/local/nvidia/lib/libcuda.so.{DRIVER}",
        f"/run/opengl-driver/lib/libcuda.so.1 {DRIVER}",
    ]


def test_a_cdi_spec_of_the_first_release_still_gives_what_it_gave(site):
    host, path = site.host, site.host.path("/etc/cdi/gpuexec.json")
    current = path.read_text()
    path.write_text(
        host.output("gpuexec", "cdi", "--capabilities=compute,utility").replace('"compute,utility"', '""')
    )
    try:
        assert site.says("cdi", "probe cuda; probe load libnvcuvid.so.1 || :") == [
            "error=0 devices=1",
            "libnvcuvid.so.1 missing",
        ]
        assert [f["status"] for f in host.json("doctor")["findings"] if f["check"] == "cdi"] == ["ok"]
    finally:
        path.write_text(current)


def test_only_the_job_narrows_the_libraries(site):
    script = "for n in libcuda.so.1 libnvcuvid.so.1 libEGL_nvidia.so.0; do probe load $n > /dev/null; echo $?; done | xargs"
    for names, missing in (("compute,utility", "0 1 1"), ("graphics", "0 1 0")):
        assert site.says("run", script, "-e", f"NVIDIA_DRIVER_CAPABILITIES={names}") == [missing]
    assert site.says("wrapper", script, "-e", "NVIDIA_DRIVER_CAPABILITIES=compute") == ["0 0 0"]


def test_cuda_visible_devices_holds_positions_unless_the_config_or_a_privilege_needs_uuids(site):
    host, script = site.host, "echo $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES"
    uuids, docker_gpus = f"{uuid_of(1)},{uuid_of(2)}", '--gpus="device=1,2"'
    assert host.says(site.archive, script, "--gpus", "device=1,2") == [f"0,1 {uuids}"]
    assert host.output(*site.docker(script, docker_gpus)) == f"0,1 {uuids}\n"
    assert (
        host.output(*site.docker(script, docker_gpus, "--device-cgroup-rule=a *:* rwm"))
        == f"{uuids} {uuids}\n"
    )
    host.configure('gpu.cuda_visible_devices = "uuids"')
    assert host.says(site.archive, script, "--gpus", "device=1,2") == [f"{uuids} {uuids}"]


def test_none_gives_the_driver_and_no_gpu(site):
    script, none = (
        f"probe load libnvidia-ml.so.1; {NODES} $NVIDIA_VISIBLE_DEVICES; ls /dev/nvidiactl",
        "NVIDIA_VISIBLE_DEVICES=none",
    )
    expected = [f"{LIB64}/libnvidia-ml.so.1 {DRIVER}", "/dev/nvidia[0-9] none", "/dev/nvidiactl"]
    assert site.host.says(site.archive, script, "-e", none) == expected
    assert site.host.output(*site.docker(script, "-e", none)).splitlines() == expected


def test_none_on_a_host_with_no_driver_is_only_a_warning(boot, rootfs):
    result = boot(driver_installed=False).run(rootfs, "echo ran", "-e", "NVIDIA_VISIBLE_DEVICES=none")
    assert (result.stdout, "the task gets none" in result.stderr) == ("ran\n", True)


def test_variables_bring_more_nodes_as_far_as_they_are_trusted(site, base_layer, folder):
    host = site.host
    host.sh("mknod -m 666 /dev/gdrdrv c 240 0; mknod -m 666 /dev/nvidia-fs0 c 241 0; touch /etc/cufile.json")
    host.configure("gpu.imex_channels = [1]")
    asks = [
        "NVIDIA_GDRCOPY=enabled",
        "NVIDIA_GDS=enabled",
        "NVIDIA_IMEX_CHANNELS=0,1",
        "NVIDIA_MIG_MONITOR_DEVICES=all",
    ]
    paths = "/dev/gdrdrv /dev/nvidia-fs0 /etc/cufile.json /dev/nvidia-caps-imex-channels/channel1 /dev/nvidia-caps/nvidia-cap2"
    script = "echo /dev/gdrdr? /dev/nvidia-fs? /etc/cufile.jso? /dev/nvidia-caps-*/* /dev/nvidia-caps/*"
    flags = [f"--env={ask}" for ask in asks]
    for engine in ("run", "wrapper"):
        assert site.says(engine, script, *flags, "--cap-add=SYS_ADMIN") == [paths]
    assert_refused(
        host.run(site.archive, script, *GPU, *flags), "NVIDIA_MIG_MONITOR_DEVICES needs", "SYS_ADMIN"
    )
    host.configure('policy.devices = ["/dev/gdrdrv"]')
    image = images.docker_archive(folder / "asks.tar", [base_layer], {"Env": asks[:2]})
    result = host.run(image, "echo /dev/gdrdr? /dev/nvidia-fs?", *GPU)
    assert (result.stdout, "NVIDIA_GDS is ignored" in result.stderr) == (
        "/dev/gdrdrv /dev/nvidia-fs?\n",
        True,
    )


@pytest.mark.parametrize("engine", ["wrapper", "hook"])
def test_docker_run_gpus_takes_free_gpus_under_a_lease(site, engine):
    host, runtime = site.host, runtime_of(site.host, engine)
    other = "mknod /dev/other c 195 1; probe open /dev/other /dev/nvidia2"
    first = host.spawn(
        *site.docker(f"echo $({other}); read _", "--gpus=1", runtime=runtime), stdin=subprocess.PIPE
    )
    assert (first.stdout.readline() or first.stderr.read()) == "/dev/other denied /dev/nvidia2 allowed\n"
    assert host.output(*site.docker(NODES, "--gpus=2", runtime=runtime)) == "/dev/nvidia0 /dev/nvidia1\n"
    for request in ("device=0", "all"):
        assert (
            "GPU 0 is held by the container"
            in host.call(*site.docker(":", f"--gpus={request}", runtime=runtime)).stderr
        )
    first.communicate("\n")
    eventually(lambda: holders(host) == [None] * 3, "the leases to end")


def test_where_cgroups_look_like_v2_the_hook_alone_refuses_and_says_what_to_add(host, folder):
    subprocess.run(["runc", "spec"], cwd=folder, check=True)
    spec = json.loads((folder / "config.json").read_text())
    put(folder, "config.json", json.dumps(spec | {"process": {"env": ["NVIDIA_VISIBLE_DEVICES=0"]}}))
    as_v2 = (
        "unshare",
        "-m",
        "sh",
        "-ec",
        'mount -t tmpfs none /sys/fs/cgroup; touch /sys/fs/cgroup/cgroup.controllers; "$@"',
        "-",
    )
    assert '"default-runtime": "gpuexec"' in host.output(*as_v2, "gpuexec", "gpus", "--install-docker-hook")
    result = host.call(
        *as_v2, HOOK, "prestart", input=json.dumps({"id": "c", "pid": 1, "bundle": str(folder)})
    )
    assert_refused(result, "--gpus needs gpuexec-runtime", "daemon.json", code=1)


def test_the_hook_lets_no_image_ask(site):
    assert site.host.output(*site.docker(NODES)) == "/dev/nvidia[0-9]\n"


def test_a_compose_device_reservation(site):
    need(shutil.which("docker-compose"), "Compose")
    no_network = put(site.host.folder, "net.yaml", "services: {train: {network_mode: none}}")
    output = site.host.output(
        *(
            "docker-compose",
            "-f",
            RECIPES / "compose-reservation.yaml",
            "-f",
            no_network,
            "run",
            "--rm",
            "-T",
            "train",
        ),
        env={"IMAGE": "ngc", "DOCKER_HOST": "unix:///run/docker.sock"},
    )
    assert output.count("UUID") == 2


def test_nvidias_own_hook_is_never_shadowed(site):
    host, theirs = site.host, "/usr/bin/nvidia-container-runtime-hook"
    put(host.path("/"), theirs, '#!/bin/sh\necho "$1 $(cat)" > /run/theirs\n')
    try:
        assert_refused(host.gpuexec("gpus", "--install-docker-hook"), f"{theirs} is NVIDIA's own hook")
        assert host.output(*site.docker(NODES, "--gpus=all")) == "/dev/nvidia[0-9]\n"
        verb, _, state = host.path("/run/theirs").read_text().partition(" ")
        assert (verb, "bundle" in json.loads(state)) == ("prestart", True)
    finally:
        host.path(theirs).unlink()
    assert host.output("gpuexec", "gpus", "--install-docker-hook").startswith(f"Installed {HOOK}.")


@pytest.mark.parametrize(("driver", "version"), [("535.104.05", "13020"), (DRIVER, "12040")])
def test_nvidias_real_compat_driver_is_used_on_the_drivers_that_its_note_lists(
    boot, own_rootfs, folder, driver, version
):
    need((real := LAB / "cuda-compat-595/cuda-compat").is_dir(), "conda-forge's cuda-compat-impl")
    shutil.copytree(
        real,
        add_its_libc(own_rootfs) / f"{COMPAT[1:]}/lib.real",
        symlinks=True,
        ignore=shutil.ignore_patterns("libnvidia-*"),
    )
    source = 'int main() { int v; cuDriverGetVersion(&v); printf("%d\\n", v); return 0; }'
    linked = "-std=gnu89", "-w", f"-L{real}", "-lcuda", "-o", own_rootfs / "bin/version"
    subprocess.run(["gcc", put(folder, "version.c", source), *linked], check=True)
    flags = *GPU, "-e", f"LD_LIBRARY_PATH={NGC['LD_LIBRARY_PATH']}"
    assert boot(driver=driver).says(own_rootfs, "version; env -i /bin/version", *flags) == [version] * 2


def test_a_driver_that_is_already_at_the_mount_point_brings_its_config_files(boot, rootfs):
    host = boot(layout="gke")
    host.sh(
        "mv /home/kubernetes/bin/nvidia /usr/local/nvidia; cd /usr/local/nvidia; mkdir share; mv vulkan glvnd share"
    )
    assert host.says(rootfs, f"grep -ho 'lib..._nvidia' /etc/{VULKAN} {EGL}", *GPU) == [
        "libGLX_nvidia",
        "libEGL_nvidia",
    ]
    assert not host.path(f"{STATE}/drivers").exists()


def test_files_that_lack_the_drivers_version_are_found(boot, rootfs, markers):
    host = boot(
        driver="470.57.02",
        libraries={
            "libnvidia-api.so.1": "libnvidia-api.so.1",
            "libnvidia-nvvm.so.4.0.0": "libnvidia-nvvm.so.4",
        },
    )
    put(host.path(MULTIARCH), "nvidia/xorg/nvidia_drv.so", markers.library("nvidia_drv.so", "470.57.02"))
    names = "libnvidia-api.so.1", "libnvidia-nvvm.so.4", "/usr/lib/xorg/modules/drivers/nvidia_drv.so"
    assert host.says(rootfs, f"probe load {' '.join(names)} | cut -d' ' -f2", *GPU) == ["470.57.02"] * 3


def test_the_operators_volume_is_held_only_to_what_the_task_names(boot):
    host = boot()
    host.sh(
        f"mkdir -p /run/mine/bin /run/mine/lib64; cp -a {MULTIARCH}/lib[cn][uv][di][ad]*.so.* /run/mine/lib64; cp /usr/bin/nvidia-smi /run/mine/bin"
    )
    host.configure('gpu.driver_volume = "/run/mine"')
    assert [host.json("driver", "show", *flags)["origin"] for flags in ((), ("--capabilities=video",))] == [
        "operator",
        "gpuexec",
    ]


def test_a_kernel_with_no_pidfd_open_is_named(site, folder):
    source = "#include <errno.h>\nlong syscall(long number) { errno = ENOSYS; return -1; }"
    site.host.output("gcc", "-shared", "-fPIC", "-w", "-o", folder / "old.so", put(folder, "old.c", source))
    result = site.host.run(site.archive, ":", *GPU, env={"LD_PRELOAD": str(folder / "old.so")})
    assert_refused(result, "pidfd_open", "Linux 5.3")


@pytest.mark.parametrize("engine", ["wrapper", "hook", "cdi"])
def test_a_containers_end_is_in_the_ledger_once_with_no_command_to_notice_it(site, engine):
    holders(site.host)
    before = len(ledger_of(site.host))
    site.says(engine, "sleep 0.3")
    eventually(lambda: ledger_of(site.host)[before:])
    assert holders(site.host) == [None] * 3
    [entry] = ledger_of(site.host)[before:]
    assert (entry["driver"], entry["owner"]["framework"], len(entry["name"])) == (
        DRIVER,
        "another engine",
        12,
    )
    assert [gpu["uuid"] for gpu in entry["usage"]["gpus"]] == [uuid_of(0)]
    assert entry["usage"]["seconds"] > 0.3 and not entry["usage"]["estimated"]
