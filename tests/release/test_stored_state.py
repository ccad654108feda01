"""What each release stored still opens whole. record.py wrote the archives."""

import os
import subprocess

import pytest
from support import DRIVER, LIB64, assert_refused, eventually
from support.engines import podman
from support.host import STATE
from support.observer import Observer

from release import surface
from release.releases import EXAMPLES, IMAGE, RELEASES, SCENARIO, SECOND, WORK

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stored driver is for x86-64")

RESULTS = ["best -> epoch/model", "weights"]
SHOW_RESULTS = "echo best '->' $(readlink best); cat epoch/model"


@pytest.fixture(scope="module", params=RELEASES, ids=lambda release: release.commit)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def upgraded(boot_for_module, release):
    return release.restore(boot_for_module(**SCENARIO))


@pytest.fixture(scope="module")
def second(boot_for_module):
    """A host with the second release's files, for what the first release did not have."""
    return SECOND.restore(boot_for_module(**SCENARIO))


@pytest.fixture
def driver_volume(release):
    [entry] = release["answers"]["driver verify"]
    return entry["path"]


def test_listings_give_what_the_release_gave(boot, release):
    host = release.restore(boot(**SCENARIO))
    for command, answer in release["answers"].items():
        now = host.json(*command.split())
        if command == "image ls":
            # A setting, not something stored.
            now["max_size"] = answer["max_size"]
        if command.startswith("ps --jobs"):
            # A job no longer has a client of its own, as the changelog says.
            answer = [{key: value for key, value in job.items() if key != "background_pid"} for job in answer]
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


def test_the_driver_volume_serves_as_the_only_copy_and_the_quarantine_holds(
    boot, rootfs, release, driver_volume
):
    (host := release.restore(boot(**SCENARIO))).sh("gpuexec-sim upgrade 570.86.10")
    assert host.says(rootfs, "probe load libcuda.so.1", "--gpus=1") == [f"{LIB64}/libcuda.so.1 {DRIVER}"]
    assert [volume["path"] for volume in host.json("driver", "show")["volumes"]] == [driver_volume]

    assert_refused(host.run(rootfs, ":", "--gpus=device=1"), "XID 79")
    host.output("gpuexec", "gpus", "clear", "1")
    assert host.says(rootfs, "echo /dev/nvidia?", "--gpus=device=1") == ["/dev/nvidia1"]

    assert host.gpuexec("driver", "verify").returncode == 0
    host.sh(f"echo >> {driver_volume}/lib64/libcuda.so.{DRIVER}")
    assert host.gpuexec("driver", "verify").returncode == 1


def test_podman_runs_on_the_cdi_spec_and_its_hooks(upgraded, own_rootfs, driver_volume):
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
    assert host.path(driver_volume).exists()


def test_the_ledger_gives_the_same_totals_and_takes_new_lines(boot):
    host = SECOND.restore(boot(**SCENARIO))
    assert not set(SECOND["totals"]) - set(host.output("gpuexec", "ps", "--prometheus").splitlines())
    host.says(None, ":", "--name=newer")
    [newer] = [
        row for row in host.json("usage", "--by=name") if row not in SECOND["answers"]["usage --by name"]
    ]
    assert (newer["name"], newer["tasks"]) == ("newer", 1)


@pytest.mark.parametrize("task", ["trained", "delivered"])
def test_cp_fetches_a_tasks_results(second, task):
    assert second.sh(f"gpuexec cp {task}:output {task}; cd {task}; {SHOW_RESULTS}").splitlines() == RESULTS
    assert second.output("gpuexec", "wait", task) == "0\n"


def test_results_with_no_other_copy_outlast_the_history_until_they_are_removed(boot):
    (host := SECOND.restore(boot(**SCENARIO))).configure("history = 1")
    host.says(None, ":"), host.says(None, ":")
    assert host.sh(f"gpuexec cp trained:output copy; cd copy; {SHOW_RESULTS}").splitlines() == RESULTS
    host.output("gpuexec", "rm", "trained")
    assert "trained" not in [task["name"] for task in host.json("ps", "--all")]


def test_a_finished_job_stays_finished_with_its_results_and_needs_no_cluster(second):
    assert second.output("gpuexec", "wait", "fetched") == "0\n"
    assert second.output("gpuexec", "attach", "fetched") == ""
    assert second.sh(f"cd {WORK}/fetched; grep -r . | sort").split() == ["0/rate:low", "1/rate:high"]


def test_a_task_finds_the_named_volumes_files(second, rootfs):
    script = "cd /models; ls -A; cat base; stat -c '%u:%g %a' base"
    assert second.says(rootfs, script, "--volume=models:/models") == ["base", "shared", "1000:100 640"]


def test_the_observer_serves_each_page_that_the_manual_shows(second):
    observer = Observer(second)
    for path in (
        "/",
        "/tasks",
        "/usage",
        "/cluster",
        "/task/trained",
        "/task/pair/logs",
        "/task/trained/files",
    ):
        assert observer.get(path).status == 200, path
    assert observer.get("/task/no-such-task").status == 404
    served = surface.metrics(observer.get("/metrics").body.decode())
    assert not surface.metrics(second.output("gpuexec", "ps", "--prometheus")) - served
    assert observer.close() == ""
