"""Public bug reports against other GPU container tools, each as the whole kind of fault.

The tests assert on the library that a task really loads, never on a mount table.
"""

import json
import os
import shutil
import signal
import subprocess

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images, need
from support.host import STATE
from support.images import link, put

from executor.simulator.compiler import Markers

GPU = ("--gpus", "1")
LOAD = "probe load libcuda.so.1"
LOADED = f"{LIB64}/libcuda.so.1 {DRIVER}"
MULTIARCH = f"/usr/lib/{os.uname().machine}-linux-gnu"
MESOS_VOLUME = f"/run/mesos/isolators/gpu/nvidia_{DRIVER}"
COMPAT = "/usr/local/cuda/compat"
LAYOUTS = "ubuntu ubuntu-old debian rhel arch run gke operator nixos nvidia-docker"


def copy_volume(host, target, *more):
    """Someone else's volume, with only the essentials and `more`."""
    files = " ".join(f"{MULTIARCH}/{stem}.so.*" for stem in ("libcuda", "libnvidia-ml", *more))
    host.sh(
        f"mkdir -p {target}/bin {target}/lib64; cp -a {files} {target}/lib64; cp /usr/bin/nvidia-smi {target}/bin"
    )


def volumes(host):
    return sorted(path.name for path in host.path(f"{STATE}/drivers").glob("*"))


def add_compat(root, markers, version, drivers=None, folder=COMPAT):
    library = put(root, f"{folder}/libcuda.so.{version}", markers.library("libcuda.so.1", version))
    link(root, f"{folder}/libcuda.so.1", library.name)
    if drivers:
        body = (
            json.dumps(
                {
                    "format": 1,
                    "CUDA version": "12.8",
                    "driver": drivers,
                    "device": [1, 2, 7, 8, 9, 10, 11, 12, 13, 14],
                }
            ).encode()
            + b"\0"
        )
        note = put(
            root,
            "note",
            (7).to_bytes(4, "little") + len(body).to_bytes(4, "little") + bytes(4) + b"NVIDIA\0\0" + body,
        )
        subprocess.run(
            ["objcopy", "--add-section", f".note.cuda.fwd_compatibility={note}", library], check=True
        )


@pytest.mark.parametrize("layout", LAYOUTS.split())
def test_every_layout(boot, rootfs, layout):
    script = f"{LOAD} libnvidia-nvvm.so.4 libnvidia-gpucomp.so.{DRIVER} libvdpau_nvidia.so.1; nvidia-smi -L | wc -l"
    lines = boot(layout=layout).says(rootfs, script, *GPU, "-e", "NVIDIA_DRIVER_CAPABILITIES=all")
    names = "libcuda.so.1", "libnvidia-nvvm.so.4", f"libnvidia-gpucomp.so.{DRIVER}", "libvdpau_nvidia.so.1"
    assert lines == [*(f"{LIB64}/{name} {DRIVER}" for name in names), "1"]


def test_a_driver_root_of_the_operators_choosing(boot, rootfs):
    host = boot(layout="operator")
    host.sh("mv /run/nvidia/driver /run/elsewhere")
    assert_refused(host.run(rootfs, LOAD, *GPU), f"the loaded driver is {DRIVER}", "gpu.driver_root")
    host.configure('gpu.driver_root = "/run/elsewhere"')
    assert host.says(rootfs, LOAD, *GPU) == [LOADED]


@pytest.mark.parametrize(("marker", "name"), [("/dev/dxg", "WSL2"), ("/etc/nv_tegra_release", "Tegra")])
def test_unsupported_platforms_are_refused(boot, rootfs, marker, name):
    (host := boot()).sh(f"touch {marker}")
    assert_refused(host.run(rootfs, LOAD, *GPU), name)


def test_volumes_are_taken_in_the_stated_order(boot):
    host = boot()
    everything = "libnvidia-*", "libnvcuvid", "lib*_nvidia", "vdpau/libvdpau_nvidia"
    docker = f"/var/lib/nvidia-docker/volumes/nvidia_driver/{DRIVER}"
    for origin, path in (
        ("nvidia-docker", docker),
        ("mesos", MESOS_VOLUME),
        ("gpuexec", None),
        ("inherited", "/usr/local/nvidia"),
        ("operator", "/run/mine"),
    ):
        if origin == "operator":
            host.configure('gpu.driver_volume = "/run/mine"')
        host.output("gpuexec", "driver", "build") if path is None else copy_volume(host, path, *everything)
        assert host.json("driver", "show")["origin"] == origin


def test_b1_the_loaded_version_wins_and_the_image_needs_no_label(boot, rootfs, markers):
    host = boot(driver="352.39")
    copy_volume(host, "/run/mesos/isolators/gpu/nvidia_352.39")
    host.output("gpuexec-sim", "upgrade", "535.104.05")
    copy_volume(host, "/run/mesos/isolators/gpu/nvidia_535.104.05")
    assert host.says(rootfs, f"{LOAD}; nvidia-smi -L | wc -l", *GPU) == [f"{LIB64}/libcuda.so.1 352.39", "1"]


@pytest.mark.parametrize(
    ("image_env", "flags", "path_end", "library_end"),
    [
        (["PATH=/bin:/x", "LD_LIBRARY_PATH=/usr/local/cuda/lib64"], [], ":/bin:/x", ":/usr/local/cuda/lib64"),
        (["PATH=/x"], ["-e", "PATH=/mine:/bin", "-e", "LD_LIBRARY_PATH=/mine"], ":/mine:/bin", ":/mine"),
        ([], [], ":/usr/bin:/sbin:/bin", LIB64),
    ],
)
def test_b2_the_images_and_the_users_paths_survive(
    host, base_layer, folder, image_env, flags, path_end, library_end
):
    image = images.docker_archive(folder / "image.tar", [base_layer], {"Env": image_env})
    loaded, smi, path, libraries = host.says(
        image, f"{LOAD}; command -v nvidia-smi; echo $PATH; echo $LD_LIBRARY_PATH", *GPU, *flags
    )
    assert (loaded, smi) == (LOADED, "/usr/local/nvidia/bin/nvidia-smi")
    assert path.endswith(path_end) and libraries.endswith(library_end)


@pytest.mark.parametrize("cache_format", ["new", "compat"])
def test_b3_the_cache_has_the_driver_beside_the_images_own(host, own_rootfs, markers, folder, cache_format):
    put(own_rootfs, "/opt/lib/libmine.so.10", markers.library("libmine.so.10", "plain"))
    if has_hwcaps := (cache_format == "new" and os.uname().machine == "x86_64"):
        put(
            own_rootfs,
            "/opt/lib/glibc-hwcaps/x86-64-v2/libmine.so.10",
            markers.library("libmine.so.10", "tuned"),
        )
    put(own_rootfs, "/opt/lib/libcuda.so.1", markers.library("libcuda.so.1", "baked-in"))
    put(own_rootfs, "/etc/ld.so.conf", "/opt/lib")
    subprocess.run(["ldconfig", "-r", own_rootfs, "-c", cache_format], check=True)
    image = images.docker_archive(folder / "image.tar", [images.tar_of_folder(own_rootfs)])
    check = "env -i /bin/probe load libcuda.so.1 libmine.so.10; ldconfig -p | grep -m1 'libcuda.so.1 ' | sed 's/.*> //'"
    mine = (
        "/opt/lib/glibc-hwcaps/x86-64-v2/libmine.so.10 tuned"
        if has_hwcaps
        else "/opt/lib/libmine.so.10 plain"
    )
    # The second launch takes the stored result.
    for _ in range(2):
        assert (
            host.says(image, f"{check}; ldconfig; {check}", *GPU)
            == [LOADED, mine, f"{LIB64}/libcuda.so.1"] * 2
        )
    assert list(host.path(f"{STATE}/cache").glob(f"ld1-*-{DRIVER}-*"))


def test_the_driver_loads_on_musl_with_no_environment(host, folder):
    need(shutil.which("musl-gcc"), "musl-gcc")
    alpine = images.make_rootfs(folder / "alpine", "musl-gcc")
    assert host.says(alpine, f"env -i /bin/{LOAD}", *GPU) == [LOADED]


def test_no_program_of_the_image_runs_during_set_up(host, own_rootfs, folder):
    for name in ("/sbin/ldconfig", "/sbin/ldconfig.real", "/usr/bin/nvidia-modprobe", "/usr/bin/getent"):
        put(own_rootfs, name, f"#!/bin/sh\ntouch /ran {folder}/ran\n")
    assert host.says(own_rootfs, f"{LOAD}; ls /ran 2>&1 || :", *GPU, "-u", "alice")[1].endswith(
        "No such file or directory"
    )
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("host_version", "drivers", "used"),
    [
        ("580.65.06", None, False),
        ("570.86.10", None, False),
        ("535.104.05", None, True),
        ("580.65.06", [535, 570], False),
        ("570.124.06", [535, 570], False),
        ("535.104.05", [535, 550], True),
        ("535.104.05", [550], False),
    ],
)
def test_b4_forward_compatibility_is_decided_at_each_launch(
    boot, own_rootfs, markers, host_version, drivers, used
):
    add_compat(own_rootfs, markers, "570.124.06", drivers)
    result = boot(driver=host_version).run(
        own_rootfs, f"{LOAD}; env -i /bin/{LOAD}", *GPU, "-e", f"LD_LIBRARY_PATH={COMPAT}"
    )
    expected = f"{COMPAT}/libcuda.so.1 570.124.06" if used else f"{LIB64}/libcuda.so.1 {host_version}"
    assert result.stdout.splitlines() == [expected] * 2
    assert ("the host's driver is put before it" in result.stderr) != used


def test_b5_compat_is_not_for_geforce_and_the_hosts_own_compat_is_passed_over(boot, own_rootfs, markers):
    host = boot(driver="455.45.01", gpus=[{"brand": "geforce"}])
    add_compat(own_rootfs, markers, "460.32.03")
    add_compat(host.path("/"), markers, "460.32.03", folder="/usr/local/cuda-11.2/compat")
    host.sh("echo /usr/local/cuda-11.2/compat > /etc/ld.so.conf.d/000-compat.conf; ldconfig")
    assert host.says(own_rootfs, LOAD, *GPU) == [f"{LIB64}/libcuda.so.1 455.45.01"]


def test_b6_links_resolve_inside_the_image(host, own_rootfs, markers, folder):
    add_compat(own_rootfs, markers, "570.124.06", folder="/usr/local/cuda-12.8/compat")
    link(own_rootfs, "/usr/local/cuda", "/etc/alternatives/cuda")
    link(own_rootfs, "/etc/alternatives/cuda", "/usr/local/cuda-12.8")
    (canary := folder / "canary").mkdir()
    link(own_rootfs, "/usr/local/nvidia", canary)
    assert host.says(own_rootfs, f"{LOAD} libnvidia-ml.so.1", *GPU) == [
        f"{COMPAT}/libcuda.so.1 570.124.06",
        f"{LIB64}/libnvidia-ml.so.1 {DRIVER}",
    ]
    assert not list(canary.iterdir())
    host.configure("gpu.forward_compatibility = false")
    assert host.says(own_rootfs, LOAD, *GPU) == [LOADED]


def test_b7_new_libraries_are_found_and_an_incomplete_mesos_volume_is_left_alone(boot, rootfs, markers):
    host = boot()
    copy_volume(host, MESOS_VOLUME)
    before = host.sh(f"find {MESOS_VOLUME} -printf '%p %C@\n'")
    assert host.says(rootfs, "probe load libnvidia-nvvm.so.4", *GPU) == [
        f"{LIB64}/libnvidia-nvvm.so.4 {DRIVER}"
    ]
    put(
        host.path(MULTIARCH),
        f"libnvidia-future.so.{DRIVER}",
        markers.library("libnvidia-future.so.9", DRIVER),
    )
    assert host.says(rootfs, "probe load libnvidia-future.so.9", *GPU) == [
        f"{LIB64}/libnvidia-future.so.9 {DRIVER}"
    ]
    assert host.sh(f"find {MESOS_VOLUME} -printf '%p %C@\n'") == before


def test_b8_soname_and_development_links_are_made(boot, rootfs):
    host = boot()
    host.sh(f"find {MULTIARCH} -type l -lname '*{DRIVER}' -delete; ldconfig -X")
    names = ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so", "libnvidia-ml.so.1"]
    lines = host.says(
        rootfs, f"for n in {' '.join(names)}; do env -i /bin/probe load $n; readlink {LIB64}/$n; done", *GPU
    )
    assert lines == [
        text for n in names for text in (f"{LIB64}/{n} {DRIVER}", f"{n.partition('.so')[0]}.so.{DRIVER}")
    ]


def test_b9_stubs_old_versions_other_classes_and_dangling_links_are_passed_over(boot, rootfs, markers):
    host = boot(layout="run")
    root = host.path("/")
    put(root, "/usr/local/stubs/libcuda.so", markers.library("libcuda.so.1", "stub"))
    put(root, f"{MULTIARCH}/libcuda.so.470.57.02", markers.library("libcuda.so.1", "470.57.02"))
    if os.uname().machine == "x86_64":
        put(root, f"{MULTIARCH}/libcuda.so.{DRIVER}", Markers(32).library("libcuda.so.1", "32-bit"))
    put(root, f"/usr/lib64/libcuda.so.{DRIVER}", markers.library("libcuda.so.1", "cut short")[:2000])
    host.sh("echo /usr/local/stubs > /etc/ld.so.conf.d/000.conf; ldconfig 2>&1")
    link(root, f"/usr/lib/libcuda.so.{DRIVER}", "/absent")
    assert host.says(rootfs, f"{LOAD}; probe cuda", *GPU) == [LOADED, "error=0 devices=1"]


def test_b10_a_noexec_state_folder_on_another_filesystem(boot, rootfs):
    host = boot()
    host.sh(f"mount -t tmpfs -o noexec tmpfs {STATE}")
    for program in ("crun", "runc"):
        host.configure(f'runtime.program = "{program}"')
        assert host.says(rootfs, f"{LOAD}; nvidia-smi -L | wc -l", *GPU) == [LOADED, "1"]


def test_b10_a_full_disk_leaves_no_partial_volume(boot, rootfs):
    host = boot()
    host.sh(f"mount -t tmpfs -o size=300k tmpfs {STATE}")
    assert_refused(
        host.run(rootfs, LOAD, *GPU), "cannot build the driver volume", "No space left", "Free some space"
    )
    assert not volumes(host)
    host.sh(f"mount -o remount,size=50m {STATE}")
    assert host.says(rootfs, LOAD, *GPU) == [LOADED]


def test_b10_a_kill_in_mid_copy_leaves_no_partial_volume(boot, rootfs, markers):
    host = boot()
    large = put(
        host.path(MULTIARCH), f"libnvidia-large.so.{DRIVER}", markers.library("libnvidia-large.so.1", DRIVER)
    )
    os.truncate(large, 2 << 30)
    builder = host.spawn("gpuexec", "driver", "build")
    eventually(host.path(f"{STATE}/drivers/.building/all/lib64/{large.name}").exists)
    builder.kill()
    assert (builder.wait(), volumes(host)) == (-signal.SIGKILL, [".building"])
    os.truncate(large, 1 << 20)
    assert host.says(rootfs, f"{LOAD} libnvidia-large.so.1", *GPU) == [
        LOADED,
        f"{LIB64}/libnvidia-large.so.1 {DRIVER}",
    ]
    assert len(volumes(host)) == 1


def test_b10_eight_builders_make_one_volume(boot, rootfs):
    host = boot(gpus=8)
    tasks = [host.spawn("gpuexec", "run", "--image", rootfs, *GPU, "--", *LOAD.split()) for _ in range(8)]
    assert [task.communicate() for task in tasks] == [(f"{LOADED}\n", "")] * 8
    assert len(volumes(host)) == 1


def test_a_queued_task_gets_the_driver_that_is_loaded_when_its_turn_comes(boot, rootfs):
    host = boot(gpus=1)
    holder = host.start(rootfs, *GPU)
    queued = host.spawn("gpuexec", "run", "--image", rootfs, *GPU, "--wait=5m", "--", *LOAD.split())
    assert "waiting" in queued.stderr.readline()
    host.sh("gpuexec-sim upgrade 570.86.10; gpuexec-sim reload")
    holder.communicate("\n")
    assert queued.communicate()[0] == f"{LIB64}/libcuda.so.1 570.86.10\n"


def test_b11_each_launch_resolves_the_version_and_gc_spares_a_volume_in_use(boot, rootfs):
    host = boot()
    old = host.start(rootfs, *GPU, after=f"read _; {LOAD}")
    host.sh("gpuexec-sim upgrade 570.86.10; gpuexec-sim reload")
    host.sh(f"mkdir -p /run/mesos/isolators/gpu/nvidia_570.86.10/lib64 {STATE}/drivers/570.86.10-empty")
    assert host.says(rootfs, LOAD, *GPU) == [f"{LIB64}/libcuda.so.1 570.86.10"]
    assert host.output("gpuexec", "driver", "gc") == f"{STATE}/drivers/570.86.10-empty\n"
    assert [(v["version"], v["in_use"]) for v in host.json("driver", "show")["volumes"]] == [
        ("570.86.10", False),
        (DRIVER, True),
    ]
    assert old.communicate("\n")[0] == f"{LOADED}\n"
    assert DRIVER in host.output("gpuexec", "driver", "gc")
    assert [name.partition("-")[0] for name in volumes(host)] == ["570.86.10"]


def test_b12_after_an_upgrade_tasks_launch_from_the_old_volume(boot, rootfs):
    host = boot(driver="535.104.05")
    host.output("gpuexec", "driver", "build")
    host.output("gpuexec-sim", "upgrade", DRIVER)
    assert "version mismatch" in host.call("nvidia-smi").stdout
    host.output("gpuexec", "driver", "gc")
    for image, probe in ((rootfs, "/bin/probe"), (None, rootfs / "bin/probe")):
        lines = host.says(
            image, f"env -i {probe} load libcuda.so.1; {probe} cuda; nvidia-smi -L | wc -l", *GPU
        )
        assert lines == [f"{LIB64}/libcuda.so.1 535.104.05", "error=0 devices=1", "1"]
    host.sh(f"rm -r {STATE}/drivers")
    assert_refused(host.run(rootfs, LOAD, *GPU), "module is 535.104.05", f"libraries are {DRIVER}", "reboot")


@pytest.mark.parametrize(
    ("version", "open_module"),
    [("361.93.02", False), ("565.57.01", True), ("515.76", True), ("352.39", False)],
)
def test_b13_both_shapes_of_the_version_line(boot, rootfs, version, open_module):
    # On NixOS nothing but the kernel can tell the version.
    host = boot(driver=version, open_module=open_module, layout="nixos")
    assert host.says(rootfs, LOAD, *GPU) == [f"{LIB64}/libcuda.so.1 {version}"]


@pytest.mark.parametrize(
    ("layout", "spoil"),
    [
        ("run", "ldconfig -c new"),
        ("run", "ldconfig -c compat"),
        ("ubuntu", "truncate -s 500 /etc/ld.so.cache"),
        ("ubuntu", "rm /etc/ld.so.cache"),
    ],
)
def test_b14_any_host_cache_will_do(boot, rootfs, layout, spoil):
    (host := boot(layout=layout)).sh(spoil)
    assert host.says(rootfs, LOAD, *GPU) == [LOADED]


def test_b15_the_images_vendor_neutral_libraries_are_kept(boot, own_rootfs, markers):
    host = boot()
    for name, soname in (
        ("libGLdispatch.so.0.0.0", "libGLdispatch.so.0"),
        (f"libGL.so.{DRIVER}", "libGL.so.1"),
    ):
        put(host.path(MULTIARCH), name, markers.library(soname, "host"))
        put(own_rootfs, f"/usr/lib/{soname}", markers.library(soname, "image"))
    lines = host.says(
        own_rootfs, "probe load libGLdispatch.so.0 libGL.so.1", *GPU, "-e", "NVIDIA_DRIVER_CAPABILITIES=all"
    )
    assert lines == ["/usr/lib/libGLdispatch.so.0 image", "/usr/lib/libGL.so.1 image"]


def test_capabilities_choose_libraries_configs_sockets_and_nodes(boot, rootfs):
    host = boot(layout="rhel")
    host.sh("mkdir /run/nvidia-persistenced; touch /run/nvidia-persistenced/socket")
    script = f"""for n in libcuda.so.1 libnvidia-ml.so.1 libnvidia-encode.so.1 libGLX_nvidia.so.0; do
            probe load $n > /dev/null && echo $n; done
        ls -d /dev/nvidia-uvm /dev/nvidia-modeset /dev/dri/* /etc/OpenCL/vendors/* /etc/vulkan/icd.d/* \\
            /var/run/nvidia-*/socket /usr/local/nvidia/lib /lib/firmware/nvidia/{DRIVER}/* 2> /dev/null | xargs -n1 basename"""
    utility, compute = {"libnvidia-ml.so.1", "socket"}, {"libcuda.so.1", "nvidia-uvm", "nvidia.icd"}
    graphics = compute | {"libGLX_nvidia.so.0", "renderD128", "nvidia_icd.json"}
    for names, expected in {
        "": utility | graphics | {"libnvidia-encode.so.1"},
        "compute,utility": utility | compute,
        "utility": utility,
        "video": compute | {"libnvidia-encode.so.1"},
        "graphics": graphics,
        "display": graphics | {"nvidia-modeset"},
        "compute,compat32": compute | ({"lib"} if os.uname().machine == "x86_64" else set()),
    }.items():
        assert set(
            host.says(rootfs, script, *GPU, "-e", f"NVIDIA_DRIVER_CAPABILITIES={names}")
        ) == expected | {"gsp_ga10x.bin"}
    [icd] = host.says(rootfs, "cat /etc/vulkan/icd.d/*", *GPU, "-e", "NVIDIA_DRIVER_CAPABILITIES=graphics")
    assert json.loads(icd)["ICD"]["library_path"] == "libGLX_nvidia.so.0"
    assert_refused(
        host.run(rootfs, ":", *GPU, "-e", "NVIDIA_DRIVER_CAPABILITIES=cuda"), "unknown capability 'cuda'"
    )


@pytest.mark.parametrize(
    "damage", ["rm {}/libcuda.so.1", f"truncate -s 99 {{}}/libcuda.so.{DRIVER}", "rm {}/../../manifest.json"]
)
def test_a_damaged_volume_is_replaced_at_the_next_launch(boot, rootfs, damage):
    host = boot()
    host.sh(damage.format(host.json("driver", "show")["path"] + "/lib64"))
    assert host.says(rootfs, LOAD, *GPU) == [LOADED]


def test_verify_finds_what_the_quick_check_cannot(boot, rootfs):
    host = boot()
    library = host.path(f"{host.json('driver', 'show')['path']}/lib64/libcuda.so.{DRIVER}")
    assert host.gpuexec("driver", "verify").returncode == 0
    before = library.stat()
    library.write_bytes(bytes(before.st_size))
    os.utime(library, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = host.gpuexec("driver", "verify")
    assert (result.returncode, "does not match its checksum" in result.stdout) == (1, True)
    assert host.says(rootfs, LOAD, *GPU) == [LOADED]
    host.output("gpuexec", "driver", "gc")
    assert host.gpuexec("driver", "verify").returncode == 0


@pytest.mark.parametrize("brand", ["geforce", "quadro"])
def test_an_image_that_counts_on_compat_is_refused_where_compat_cannot_work(boot, own_rootfs, markers, brand):
    add_compat(own_rootfs, markers, "570.124.06", [470])
    requirement = f"NVIDIA_REQUIRE_CUDA=cuda>=12.8 brand={brand},driver>=470,driver<471"
    result = boot(driver="470.57.02", gpus=[{"brand": brand}]).run(own_rootfs, LOAD, *GPU, "-e", requirement)
    if brand == "geforce":
        assert_refused(result, "needs CUDA 12.8", "of the brand geforce")
    else:
        assert result.stdout == f"{COMPAT}/libcuda.so.1 570.124.06\n"
