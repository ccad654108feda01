"""Each release's commands, flags, keys, exit codes, JSON fields, metrics and imports are all still there."""

import json

import pytest
from support import eventually
from support.host import STATE
from support.images import put

from executor.cli.main import every_parser
from executor.simulator import control, scenario
from release import surface
from release.releases import RELEASES, SECOND, each_release

PLUGIN = """
from isolators.edits import Device, Edits, Mount
from isolators.errors import Failure, Invalid


class Plugin:
    def __init__(self, settings):
        self.folder = settings["folder"]

    def prepare(self, container):
        if kind := {"invalid": Invalid, "failure": Failure}.get(container.env.get("RAISE")):
            raise kind("the problem", "The remedy.")
        [gpu], user, rootfs = container.gpus, container.user, container.rootfs
        seen = container.has_image, user.uid, user.gid, gpu.index, gpu.minor, gpu.uuid[:4]
        seen += rootfs.is_file("/bin/busybox"), rootfs.is_folder("/bin"), rootfs.read("/etc/group")[:4]
        return Edits(
            mounts=[Mount("/mounted", self.folder, read_only=True)],
            devices=[Device("/dev/other-zero", 1, 5)],
            files={"/etc/added": b"added\\n"},
            env={"SEEN": " ".join(map(str, seen))},
            search_paths={"PATH": ["/first"]},
        )
"""

API = """
from executor.api import Failure, Job, Result, load_job, result, task_info, why_not

resources = [{"name": name, "type": "SCALAR", "scalar": {"value": 2048}} for name in ("gpus", "cpus", "mem")]
offer = {"id": {"value": "o"}, "agent_id": {"value": "a"}, "hostname": "h", "url": {"address": {"port": 5051}}, "resources": resources}
job = load_job(source={"command": ["true"], "gpus": 1})
assert isinstance(job, Job) and why_not(job=job, offers=[offer]) is None
assert "GPU" in why_not(job, offer | {"resources": []})
info = task_info(job=job, offers=offer, task_id="t", taskfs="cuda", executor_image=None, executor_command="mine")
assert (info["task_id"], info["executor"]["command"]["value"]) == ({"value": "t"}, "exec mine"), info

labels = [{"key": "gpuexec.cause", "value": "task"}, {"key": "gpuexec.exit_code", "value": "3"}]
status = {"task_id": {"value": "t"}, "state": "TASK_FAILED", "message": "m", "labels": {"labels": labels}}
end = result(status=status)
assert isinstance(end, Result) and result(status | {"state": "TASK_RUNNING"}) is None
assert (end.state, end.cause, end.exit_code, end.message) == tuple(end) == ("TASK_FAILED", "task", 3, "m")
try:
    load_job({"no_such_key": 1})
except Failure as failure:
    print("no_such_key" in failure.problem, bool(failure.remedy))
"""


def lacking(released, now):
    """What each entry of `released` has, and the same entry of `now` does not."""
    missing = {name: set(lines) - set(now[name]) for name, lines in released.items()}
    return {name: sorted(lines) for name, lines in missing.items() if lines}


def of_all_releases(part, name):
    return {line for release in RELEASES for line in release[part][name]}


@each_release
def test_each_command_keeps_its_flags(release):
    now = surface.commands(every_parser()[0], "gpuexec") | surface.commands(
        control.make_parser(1), "gpuexec-sim"
    )
    # The next test has the scripts that take no verb.
    verbless = release["scripts"].keys() - {"gpuexec"}
    assert not lacking(
        {name: flags for name, flags in release["commands"].items() if name not in verbless}, now
    )


@pytest.mark.parametrize(
    ("script", "entry_point"), sorted({pair for release in RELEASES for pair in release["scripts"].items()})
)
def test_a_script_that_a_release_installed_still_starts_and_shows_its_flags(host, script, entry_point):
    module, function = entry_point.split(":")
    text = host.output("python", "-c", f"from {module} import {function}; {function}()", "--help")
    assert text.split()[:2] == ["usage:", script]
    assert not of_all_releases("commands", script) - surface.flags(text)


@pytest.mark.parametrize("command", ["config schema", "config schema --job"])
def test_jobs_and_configs_keep_their_keys(host, command):
    schema = json.loads(host.output("gpuexec", *command.split()))
    assert not of_all_releases("keys", command) - surface.keys(schema)


def test_a_job_may_still_name_one_folder_to_leave_out_of_its_code(host, folder):
    job = put(folder, "job.toml", 'command = "true"\ncode = {source = ".", without = "out"}')
    assert ": valid" in host.output("gpuexec", "config", "check", "--job", job)


def test_scenarios_keep_their_keys():
    now = {"host": scenario.Scenario.__struct_fields__, "gpu": scenario.SimulatedGpu.__struct_fields__}
    assert not lacking(SECOND["scenario"], now)


def test_the_python_names_take_the_same_arguments():
    assert not lacking(SECOND["python"], {name: surface.calls(name) for name in SECOND["python"]})


@pytest.mark.parametrize("command", ["gpus", "driver show", "doctor", "config show"])
def test_json_answers_keep_their_fields(host, command):
    host.output("gpuexec", "driver", "build")
    # This key has lost its default, as the changelog says, and so is a number only where it is set.
    host.configure('history_output = "10g"')
    assert not of_all_releases("fields", command) - surface.fields(host.json(*command.split()))


def test_a_task_keeps_its_fields_its_metrics_and_its_line_in_the_ledger(host):
    task = host.spawn("gpuexec", "run", "--name=live", "--gpus=1", "--", "sleep", "1000")
    running = eventually(lambda: [entry for entry in host.json("ps") if entry["gpu_usage"]])
    eventually(lambda: "gpuexec_task_gpu_quiet_seconds{" in host.output("gpuexec", "ps", "--prometheus"))
    metrics = host.output("gpuexec", "ps", "--prometheus")
    host.output("gpuexec", "kill", "live")
    assert (task.wait(), host.json("ps", "live")[0]["cause"]) == (143, "killed")
    assert not of_all_releases("fields", "ps") - surface.fields(running)
    assert "\ngpuexec_tasks 1\n" in metrics
    assert not set(SECOND["metrics"]) - surface.metrics(metrics)
    line = json.loads(host.path(f"{STATE}/ledger").joinpath("000001.jsonl").read_text().splitlines()[-1])
    assert not set(SECOND["fields"]["ledger"]) - surface.fields(line)


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--", "true"], 0, "task"),
        (["--", "sh", "-c", "exit 42"], 42, "task"),
        (["--", "sh", "-c", "kill -USR1 $$"], 138, "task"),
        (["-m", "32m", "--", "probe", "allocate", "200"], 137, "oom"),
        (["-u", "nobody-here", "--", "true"], 125, "invalid"),
        (["--", "/etc/passwd"], 126, "invalid"),
        (["--", "no-such-program"], 127, "invalid"),
    ],
)
def test_a_task_ends_with_the_same_code_and_cause(host, rootfs, words, code, cause):
    assert host.gpuexec("run", "--image", rootfs, *words).returncode == code
    newest = host.json("ps", "--all")[0]
    assert (newest["exit_code"], newest["cause"]) == (code, cause)


def test_bad_usage_exits_2_and_a_fault_that_doctor_finds_exits_1(host, folder):
    bad = put(folder, "bad.toml", "no_such_key = 1")
    for words in ["no-such-command"], ["run", "--no-such-flag"], ["run", bad], ["config", "check", bad]:
        assert host.gpuexec(*words).returncode == 2, words
    assert host.gpuexec("doctor", "--config", bad).returncode == 1


def test_the_python_api(host):
    assert host.output("python", "-c", API) == "True True\n"


def test_an_isolator_that_was_written_for_a_release(host, rootfs, folder):
    put(folder, "plugin.py", PLUGIN)
    put(folder, "plugin-1.dist-info/entry_points.txt", "[gpuexec.isolators]\nmine = plugin:Plugin")
    put(folder, "plugin-1.dist-info/METADATA", "Name: plugin\nVersion: 1")
    put(folder, "shared/file", "mounted\n")
    host.configure(f'[isolators.mine]\nfolder = "{folder}/shared"')
    env = {"PYTHONPATH": str(folder)}
    script = "echo $SEEN; cat /mounted/file /etc/added; head -c 3 /dev/other-zero | wc -c; echo $PATH | grep -o /first"
    assert host.says(rootfs, script, "--gpus=device=1", "-u", "alice", env=env) == [
        "True 1000 100 1 1 GPU- True True b'root'",
        *("mounted", "added", "3", "/first"),
    ]
    for kind, cause in ("invalid", "invalid"), ("failure", "host"):
        result = host.run(rootfs, ":", "-e", f"RAISE={kind}", env=env)
        assert result.returncode == 125 and "the problem. The remedy." in result.stderr
        assert host.json("ps", "--all")[0]["cause"] == cause


def test_a_guard_that_a_release_started_still_cleans_up(boot, rootfs):
    """Such a guard is a shell, which calls this module only once its supervisor has died."""
    task = (host := boot()).start(rootfs, "--gpus=1")
    [task_id] = [entry["id"] for entry in host.json("ps")]
    # Its own guard goes first, so that only the call below can clean up.
    [guard] = [pid for pid, line in host.processes().items() if "gpuexec-guard" in line]
    host.sh(f"kill -9 {guard}")
    task.kill(), task.wait()
    assert host.snapshot()["files"]
    host.output("python", "-Pm", "executor.supervisor.guard", "/var/lib/gpuexec", task_id)
    assert not host.snapshot()["files"]
