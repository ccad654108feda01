"""What `gpuexec run` keeps of a task, who may remove it, and what is said when results are missing."""

import os

import pytest
from support import assert_refused, eventually
from support.host import STATE
from support.images import docker_archive, put
from support.projects import tree
from support.services import Dockerd

MODEL = "head -c 600000 /dev/urandom > $GPUEXEC_OUTPUT/m"


@pytest.fixture(autouse=True)
def _with_no_history(host):
    host.output("gpuexec", "prune")
    for task in host.json("ps", "--all"):
        host.output("gpuexec", "rm", task["id"])


def names(host):
    return [task["name"] for task in host.json("ps", "--all")]


def stored(host, name):
    return list(host.path(f"{STATE}/history").rglob(name))


def test_the_sandbox_and_the_root_are_kept_until_rm(host, runtime, base_layer, folder):
    image = docker_archive(folder / "image.tar", [base_layer], {"Volumes": {"/data": {}, "/bin": {}}})
    put(folder, "p/train.sh", "mkdir ckpt; echo w | tee ckpt/model /etc/model /data/d /v/v; rm /etc/group")
    put(folder, "job.toml", 'secrets = {TOKEN = "env:TOKEN"}')
    flags = folder / "job.toml", "--name=train", "--code", folder / "p", "-v", "/v"
    host.says(image, "sh train.sh", *flags, env={"TOKEN": "hunter2"})
    for path in ("code/ckpt/model", "/etc/model", "/data/d", "/v/v"):
        assert host.output("gpuexec", "cp", f"train:{path}", "-") == "w\n"
    host.output("gpuexec", "cp", "train:/etc", folder)
    assert not os.path.lexists(folder / "etc/group")
    assert host.call("grep", "-rlD", "skip", "hunter2", f"{STATE}/history").stdout == ""
    assert "SIZE" in host.output("gpuexec", "ps", "--all") and host.json("ps", "train")[0]["size"] > 0
    assert host.output("gpuexec", "rm", "train") == "train\n" and not stored(host, "*")


def test_docker_on_storage_that_is_no_overlay_keeps_the_root_too(boot, rootfs):
    Dockerd(host := boot(), '{"storage-driver": "vfs"}')
    host.says(rootfs, "mkdir -p /new/sub; echo w | tee /new/sub/m /etc/m", "--backend=docker", "--name=a")
    assert [host.output("gpuexec", "cp", f"a:{path}", "-") for path in ("/new/sub/m", "/etc/m")] == [
        "w\n"
    ] * 2


def test_a_user_who_is_not_root_gets_files_that_the_task_closed(boot, base_layer, folder):
    user, image = boot().as_user(1234), docker_archive(folder / "image.tar", [base_layer])
    script = "for d in $GPUEXEC_OUTPUT/d /d; do mkdir $d; echo w > $d/m; chmod 0 $d/m $d; done"
    for _ in range(2):
        user.says(image, script, "--name=own", "--output", user.folder / "out")
    user.output("gpuexec", "cp", "own:/d", user.folder)
    assert tree(user.folder / "out") == {"d/m": "w\n"} and (user.folder / "d/m").stat().st_mode & 0o777 == 0
    user.output("gpuexec", "prune")
    assert not list(user.folder.glob(".local/state/gpuexec/*/history/*"))


def test_a_killed_supervisors_task_keeps_its_files(host, runtime, rootfs):
    task = host.start(rootfs, "--name=lost", before="echo w > /model")
    task.kill(), task.communicate()
    assert host.output("gpuexec", "wait", "lost") == "137\n"
    assert host.output("gpuexec", "cp", "lost:/model", "-") == "w\n"


@pytest.mark.parametrize("torn", ["history/*/summary.json", "tasks/*/record.json", "history/*/written.json"])
def test_a_torn_record_takes_no_file_with_it(boot, rootfs, torn):
    (host := boot()).configure("history = 0")
    task = host.start(rootfs, before="echo w | tee /model $GPUEXEC_OUTPUT/m")
    [task_id] = [each["id"] for each in host.json("ps")]
    eventually(lambda: host.json("ps")[0]["state"] == "running")
    host.sh("pkill -9 -f 'gpuexec-guar[d]'")
    task.kill(), task.communicate()
    next(host.path(STATE).glob(torn)).write_bytes(b"")
    host.says(None, "true")
    assert [(each["id"], each["state"]) for each in host.json("ps", "--all")] == [(task_id, "lost")]
    assert [host.output("gpuexec", "cp", f"{task_id}:{p}", "-") for p in ("/model", "output/m")] == [
        "w\n"
    ] * 2
    assert task_id in host.sh(f"cat {STATE}/ledger/*")


def test_only_what_holds_nothing_or_has_a_copy_is_forgotten(host, runtime, rootfs, folder):
    host.configure(runtime + "history = 1")
    put(folder, "p/sent", "code")
    host.says(rootfs, "echo seen", "--name=nothing", "--code", folder / "p")
    host.says(rootfs, MODEL, "--name=output")
    host.says(rootfs, "echo 1 >> sent", "--name=changed", "--code", folder / "p")
    host.says(rootfs, "touch /model", "--name=root")
    host.says(rootfs, "echo unseen", "--name=logs", "-d"), host.output("gpuexec", "wait", "logs")
    host.says(rootfs, MODEL, "--name=overwritten", "--output", folder / "out")
    host.says(rootfs, "echo 2 > $GPUEXEC_OUTPUT/m", "--name=copied", "--output", folder / "out")
    for _ in range(2):
        assert_refused(host.run(None, "true", "--gpus=9", "--name=refused"))
    assert names(host) == ["refused", "overwritten", "logs", "root", "changed", "output"]
    assert host.output("gpuexec", "prune", "--older-than", "1h").startswith("removed 0,")
    assert host.output("gpuexec", "prune").startswith("removed 6,") and names(host) == []


def test_under_history_output_what_has_a_copy_goes_first(host, rootfs, folder):
    host.configure('history_output = "1500k"')
    host.says(None, MODEL, "--name=oldest")
    host.says(rootfs, MODEL, "--name=copied", "--output", folder)
    assert host.run(rootfs, MODEL, "--name=newer").stderr == ""
    assert_refused(host.gpuexec("cp", "copied:output", "x"), "has no output")
    assert len(stored(host, "m")) == 2
    assert "is removed, to keep within" in host.run(rootfs, "head -c 600000 /dev/zero > /m").stderr
    assert_refused(host.gpuexec("cp", "oldest:output", "x"), "has no output")
    assert "over history_output" in host.run(rootfs, "head -c 2000000 /dev/zero > /m").stderr
    assert len(stored(host, "m")) == 1


def test_rm_leaves_nothing_once_the_results_have_a_copy(host, runtime, rootfs, folder):
    script = f"{MODEL}; echo said; touch /m $MESOS_SANDBOX/m"
    host.says(rootfs, script, "--rm", "--output", folder / "good")
    assert not stored(host, "m") + stored(host, "stdout") and names(host) == []
    (folder / "bad/m").mkdir(parents=True)
    result = host.run(rootfs, script, "--rm", "--name=failed", "--output", folder / "bad")
    assert (
        result.returncode == 125
        and f"kept in {STATE}/history/" in result.stderr
        and names(host) == ["failed"]
    )
    for command in ("wait", "stop", "ps", "attach"):
        result = host.gpuexec(command, "failed")
        assert result.returncode == 125 and "output/m: Is a directory" in result.stderr, command
    (folder / "bad/m").rmdir(), host.output("gpuexec", "attach", "failed")
    assert (folder / "bad/m").stat().st_size == 600000 and not stored(host, "m") and names(host) == []
    host.says(rootfs, script, "--rm", "--name=unfetched")
    assert [path.parent.name for path in stored(host, "m")] == ["output"] and names(host) == ["unfetched"]


@pytest.mark.parametrize(
    ("command", "ending"), [("wait", "sleep 1"), ("stop", "sleep 99"), ("kill", "sleep 99")]
)
def test_success_is_reported_only_once_the_results_are_in_place(host, rootfs, folder, command, ending):
    script = f"cd $GPUEXEC_OUTPUT; for i in $(seq 3000); do echo $i > $i; done; echo up; {ending}"
    [task_id] = host.says(rootfs, script, "-d", "--output", folder)
    eventually(lambda: host.output("gpuexec", "logs", task_id))
    host.output("gpuexec", command, task_id)
    assert len(os.listdir(folder)) == 3000


def test_a_link_to_the_working_folder_brings_its_file(host, rootfs, folder):
    script = """mkdir ckpt; echo w > ckpt/model; ln -s model ckpt/best; cd $GPUEXEC_OUTPUT
        ln -s ../code/ckpt/model relative; ln -s $MESOS_SANDBOX/code/ckpt absolute; ln -s /etc/passwd other"""
    put(folder, "p/x", "")
    host.says(rootfs, script, "--rm", "--code", folder / "p", "--output", out := folder / "out")
    assert {(out / path).read_text() for path in ("relative", "absolute/model", "absolute/best")} == {"w\n"}
    assert os.readlink(out / "other") == "/etc/passwd"
    result = host.run(rootfs, "cd $MESOS_SANDBOX; rmdir output; ln -s /tmp output", "--output", out)
    assert_refused(result, "it is a link to /tmp, where the task has made nothing")


def test_a_link_to_what_the_task_made_in_its_root_brings_that_too(host, runtime, rootfs, folder):
    script = """mkdir /w; echo w | tee /w/m /model; cd $GPUEXEC_OUTPUT
        ln -s /model file; ln -s /w folder; ln -s /etc/hosts ours; ln -s $GPUEXEC_OUTPUT/file best"""
    host.says(rootfs, script, "--rm", "--output", out := folder / "out")
    assert [(out / path).read_text() for path in ("file", "folder/m")] == ["w\n"] * 2
    assert os.readlink(out / "ours") == "/etc/hosts" and not stored(host, "model")
    host.says(rootfs, script, "--name=linked")
    assert host.output("gpuexec", "cp", "linked:output/file", "-") == "w\n"


def test_results_that_history_output_has_removed_stay_missing(host, rootfs, folder):
    host.configure('history_output = "1m"'), (folder / "m").mkdir()
    assert host.run(rootfs, MODEL, "--name=removed", "--output", folder).returncode == 125
    host.says(rootfs, MODEL), (folder / "m").rmdir()
    assert_refused(host.gpuexec("attach", "removed"), "removed, to keep within history_output")
    assert host.gpuexec("wait", "removed").stdout == "125\n"


@pytest.mark.parametrize("flags", [["-e", "GPUEXEC_OUTPUT=/tmp"], ["--tmpfs", "/mnt/mesos/sandbox/output/a"]])
def test_output_is_refused_where_it_would_miss_the_results(host, rootfs, folder, flags):
    assert_refused(host.run(rootfs, "true", "--output", folder, *flags), "would miss the results", code=2)


def test_a_docker_root_with_no_room_frees_its_gpus_and_stays_until_rm(boot, rootfs):
    (host := boot()).sh(f"mkdir -p {STATE}; mount -t tmpfs -o size=30m small {STATE}")
    Dockerd(host)
    result = host.run(rootfs, "yes | head -c 40000000 > /big", "--backend=docker", "--gpus=2", "--name=big")
    assert_refused(result, "cannot keep what the task wrote", "it takes 38.")
    host.says(None, "true", "--gpus=2")
    assert len(host.output("gpuexec", "cp", "big:/big", "-")) == 40000000
    host.output("gpuexec", "rm", "big")
    assert not host.snapshot()["files"] and not list(host.folder.glob("docker/overlay2/*/diff/big"))


def test_a_supervisor_imports_nothing_once_its_task_runs(host, runtime, rootfs, folder):
    host.configure(runtime + 'history = 0\nhistory_output = "1g"')
    words = "run", "--image", rootfs, "--output", folder, "--", "sh", "-c", f"{MODEL}; touch /m; echo up >&2"
    before, _, after = host.gpuexec(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.partition("\nup\n")
    assert "import time" in before and after == "" and os.listdir(folder) == ["m"]


def test_a_nearly_full_disk_refuses_new_tasks_and_spares_running_ones(boot, rootfs):
    (host := boot()).sh(f"mkdir -p {STATE}; mount -t tmpfs -o size=20m small {STATE}")
    running = host.start(rootfs, after="read _; echo w > /model")
    host.says(rootfs, "head -c 19000000 /dev/zero > /big", "--name=hog")
    assert_refused(host.run(None, "true"), "nearly full", " hog (18.", "`gpuexec rm TASK`")
    assert "ended tasks keep 18." in host.gpuexec("doctor").stdout
    assert running.communicate("\n") == ("", "") and running.returncode == 0
    host.output("gpuexec", "rm", "hog"), host.says(None, "true")


def test_one_that_fails_spares_no_other_from_kill_or_rm(host, rootfs):
    host.says(rootfs, "true", "--name=ended")
    first, second = (host.start(rootfs, f"--name={name}") for name in ("first", "second"))
    result = host.gpuexec("kill", "ended", "absent", "first")
    assert result.returncode and "is not running" in result.stderr and first.wait(30) == 143
    result = host.gpuexec("rm", "second", "ended")
    assert (result.returncode, result.stdout) == (125, "ended\n") and "has not ended" in result.stderr
    host.output("gpuexec", "rm", "--force", "second")
    assert second.wait(30) and names(host) == ["first"]


def test_a_dry_run_and_the_doctor_leave_no_task(boot, rootfs):
    host = boot()
    host.output("gpuexec", "run", "--dry-run", "--image", rootfs, "--", "true")
    assert host.json("usage") == []
    host.gpuexec("doctor")
    assert host.json("ps", "--all") == []


def test_a_volume_in_the_sandbox_is_not_copied_as_an_empty_folder(host, rootfs, folder):
    flags = "--name=mounted", "-v", f"{folder}:/mnt/mesos/sandbox/data"
    host.says(rootfs, "echo w > $MESOS_SANDBOX/data/model", *flags)
    for path in ("data", "data/model", "."):
        assert_refused(host.gpuexec("cp", f"mounted:{path}", folder / "copy"), "it is a volume")
