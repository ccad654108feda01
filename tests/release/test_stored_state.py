"""What the release stored still opens whole. record.py wrote the archive."""

import os
import subprocess

import pytest
from support import DRIVER, LIB64, assert_refused, eventually
from support.engines import podman
from support.host import STATE

from release import surface
from release.stored import EXAMPLES, IMAGE, SCENARIO, restore
from release.surface import released

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stored driver is for x86-64")

[VOLUME] = [entry["path"] for entry in released("answers")["driver verify"]]


@pytest.fixture(scope="module")
def upgraded(boot_for_module):
    return restore(boot_for_module(**SCENARIO))


def test_listings_give_what_the_release_gave(boot):
    host = restore(boot(**SCENARIO))
    for command, answer in released("answers").items():
        now = host.json(*command.split())
        if command == "image ls":
            # A setting, not something stored.
            now["max_size"] = answer["max_size"]
        assert surface.cut_to(now, answer) == answer, command


def test_the_image_runs_with_its_registry_gone(upgraded, rootfs):
    script = "echo $FROM; pwd; find . | sort | xargs; cat link same; stat -c '%u:%g %a' kept; stat -c %h same"
    # It has no programs, so that the archive stays small.
    tools = [
        f"--volume={path}:/{path.name}:ro" for path in rootfs.iterdir() if path.name[:3] in ("bin", "lib")
    ]
    assert upgraded.says(IMAGE, script, *tools) == [
        *("the image", "/data", ". ./emptied ./emptied/new ./kept ./link ./same"),
        *("from the lower layer", "from the upper layer", "1000:100 640", "2"),
    ]


def test_the_history_has_its_logs(upgraded):
    single = upgraded.gpuexec("logs", "single")
    assert (single.stdout, single.stderr) == ("out\n", "err\n")
    assert upgraded.output("gpuexec", "logs", "pair") == "first ran\nsecond ran\n"


def test_the_example_configs_and_jobs_are_valid(upgraded):
    for flags, pattern in ((), "*.toml"), (["--job"], "jobs/*"):
        files = [
            f"{EXAMPLES}/{p.relative_to(upgraded.path(EXAMPLES))}"
            for p in upgraded.path(EXAMPLES).glob(pattern)
        ]
        assert (
            upgraded.output("gpuexec", "config", "check", *flags, *files).count(": valid") == len(files) > 3
        )


def test_the_volume_serves_when_it_is_the_only_copy_and_the_quarantine_holds(boot, rootfs):
    (host := restore(boot(**SCENARIO))).sh("gpuexec-sim upgrade 570.86.10")
    assert host.says(rootfs, "probe load libcuda.so.1", "--gpus=1") == [f"{LIB64}/libcuda.so.1 {DRIVER}"]
    assert [volume["path"] for volume in host.json("driver", "show")["volumes"]] == [VOLUME]

    assert_refused(host.run(rootfs, ":", "--gpus=device=1"), "XID 79")
    host.output("gpuexec", "gpus", "clear", "1")
    assert host.says(rootfs, "echo /dev/nvidia?", "--gpus=device=1") == ["/dev/nvidia1"]

    assert host.gpuexec("driver", "verify").returncode == 0
    host.sh(f"echo >> {VOLUME}/lib64/libcuda.so.{DRIVER}")
    assert host.gpuexec("driver", "verify").returncode == 1


def test_podman_runs_on_the_cdi_spec_and_its_hooks(upgraded, own_rootfs):
    host, script = upgraded, "echo /dev/nvidia? $(env -i /bin/probe load libcuda.so.1); read _"
    container = host.spawn(
        *podman(host),
        "-i",
        "--device=nvidia.com/gpu=0",
        "--rootfs",
        own_rootfs,
        "/bin/sh",
        "-c",
        script,
        stdin=subprocess.PIPE,
    )
    assert (
        container.stdout.readline() or container.stderr.read()
    ) == f"/dev/nvidia0 {LIB64}/libcuda.so.1 {DRIVER}\n"
    assert "container" in host.json("gpus")["gpus"][0]["holder"]
    container.communicate("\n")
    eventually(lambda: not list(host.path(f"{STATE}/leases").iterdir()), "the hook to end the lease")
    host.sh("gpuexec driver build --force; gpuexec driver gc")
    assert host.path(VOLUME).exists()
