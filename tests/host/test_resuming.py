"""Whose a folder of --resume is, who may use it, and who holds it, under `gpuexec run`."""

import json
import os
import signal

import pytest
from support import assert_refused, eventually
from support.images import docker_archive, put

# Prints what earlier tasks have left in the folder, and adds its own mark.
NOTE = "cat $GPUEXEC_RESUME/ck 2>/dev/null; echo $MARK >> $GPUEXEC_RESUME/ck"


@pytest.fixture
def store(folder):
    (store := folder / "store").mkdir()
    return store


@pytest.fixture
def attempt(host, rootfs, folder, store):
    def attempt(mark, *flags, **job):
        file = put(folder, "job.json", json.dumps({"resume": str(store), "env": {"MARK": mark}, **job}))
        return host.run(rootfs, NOTE, file, *flags)

    return attempt


@pytest.fixture
def found(attempt):
    def found(mark, *flags, **job):
        result = attempt(mark, *flags, **job)
        assert result.returncode == 0, result.stderr
        return result.stdout.split()

    return found


def owned(path, uid, mode):
    path.mkdir(parents=True, exist_ok=True), os.chown(path, uid, uid), path.chmod(mode)
    return path


def pids(host, word):
    return [pid for pid, line in host.processes().items() if word in line]


def test_a_name_finds_its_folder_again_on_each_backend(host, runtime, rootfs, store):
    script = "echo >> $GPUEXEC_RESUME/runs; wc -l < $GPUEXEC_RESUME/runs"
    flags = "--resume", store, "-u", "1000"
    runs = [
        host.says(image, script, *flags, *name)
        for image, name in ((rootfs, ["--name=a"]), (None, ["--name=a"]), (rootfs, []))
    ]
    assert runs == [["1"], ["2"], ["1"]]
    assert (store / "a/0").stat().st_uid == 1000 and (store / "a/0/runs").read_text() == "\n\n"


def test_values_and_odd_names_have_folders_of_their_own(found):
    jobs = [{"name": "a/b"}, {"name": "a_b"}, *({"name": "a_b", "params": {"x": [x]}} for x in "aA")]
    assert [found(str(n), **job) for n, job in enumerate(jobs)] == [[]] * 4
    assert [found("again", **job) for job in jobs] == [["0"], ["1"], ["2"], ["3"]]
    assert found("moved", name="a_b", params={"x": ["new", "A"]}, instance=1) == ["3", "again"]
    assert found("by-key", name="other", resume_key="a_b", params={"x": ["a"]}) == ["2", "again"]


def test_a_folder_of_the_release_is_used_only_where_it_is_certain_whose_it_is(attempt, found, store):
    put(store, "a_b/0/ck", "old\n")
    for job in {"name": "a/b"}, {"name": "a_b", "params": {"lr": ["1"]}}:
        result = attempt("new", **job)
        assert (result.returncode, result.stdout) == (0, "")
        assert f"{store}/a_b/0 is passed over" in result.stderr
    result = attempt("new", name="a_b")
    assert (result.stdout, result.stderr) == ("old\n", "")


def test_resume_key_takes_a_sweep_of_the_release_by_number_once_and_then_by_values(attempt, found, store):
    put(store, "old/0/ck", "of-a\n")
    first = attempt("1", resume_key="old", params={"x": ["a"]})
    assert first.stdout == "of-a\n" and "by the instance's number alone" in first.stderr
    assert found("2", resume_key="old", params={"x": ["b", "a"]}) == []
    assert found("3", resume_key="old", params={"x": ["b", "a"]}, instance=1) == ["of-a", "1"]
    assert found("4", name="old") == []


def test_a_folder_that_exists_keeps_its_owner(attempt, found, store):
    theirs = owned(store / "a/0", 1000, 0o755)
    put(theirs, "ck", "secret\n").chmod(0o666)
    refused = attempt("x", "-u", "2000", name="a")
    assert_refused(refused, f"may not write to {theirs}", "owner 1000", "another name")
    assert os.listdir(store / "a") == ["0"]
    theirs.chmod(0o770)
    assert found("x", "-u", "2000", "--group-add", "1000", name="a") == ["secret"]
    assert found("y", name="a") == ["secret", "x"]
    assert (theirs.stat().st_uid, theirs.stat().st_gid) == (1000, 1000)


@pytest.mark.parametrize(("uid", "mode"), [(1000, 0o700), (1000, 0o755), (0, 0o700)])
def test_root_does_not_take_a_job_past_a_closed_parent(attempt, store, uid, mode):
    put(owned(store / "a/0", 1000, 0o777), "ck", "secret\n"), owned(store / "a", uid, mode)
    assert_refused(attempt("x", "-u", "2000", name="a"), "the task's user may not", f"{store}/a, which")
    assert os.listdir(store / "a") == ["0"]


@pytest.mark.parametrize("name", ["a", "a/0", "a/.0.lock"])
def test_no_link_is_followed(attempt, store, name):
    target = owned(store / "elsewhere", 2000, 0o755)
    (store / name).parent.mkdir(exist_ok=True), (store / name).symlink_to(target)
    assert_refused(attempt("x", "-u", "2000", name="a"), f"{store}/{name} is a link")
    assert os.listdir(target) == []


def test_what_a_killed_launch_has_left_is_no_obstacle(found, store):
    (store / "a/.0.new").mkdir(parents=True), (store / "a/.0.lock").touch()
    assert found("x", "-u", "1000", name="a") == []
    assert (store / "a/0").stat().st_uid == 1000 and not (store / "a/.0.new").exists()


@pytest.mark.slow
def test_a_second_task_waits_with_no_gpu_and_then_goes_on(host, runtime, rootfs, store):
    flags = "--resume", store, "--name=a"
    # The first does what it can to be rid of the hold.
    drop = "rm -rf $GPUEXEC_RESUME/.[!.]* $GPUEXEC_RESUME/../.0.lock"
    first = host.start(rootfs, *flags, before=drop, after="read _; echo last > $GPUEXEC_RESUME/ck")
    second = host.spawn(
        "gpuexec", "run", "--image", rootfs, *flags, "--gpus=1", "--wait=1m", "--", "sh", "-c", NOTE
    )
    assert "waiting up to 60 s for another task to leave" in second.stderr.readline()
    assert not list(host.path("/var/lib/gpuexec/leases").glob("*.json"))
    first.communicate("\n")
    assert (second.communicate()[0], second.returncode) == ("last\n", 0)


@pytest.mark.slow
def test_the_supervisor_holds_the_folder_if_the_holder_is_killed(host, rootfs, attempt, found, store):
    first = host.start(rootfs, "--resume", store, "--name=a")
    [holder] = pids(host, "gpuexec-lock-keeper")
    host.output("kill", "-9", holder)
    assert_refused(attempt("x", name="a"), f"another task still holds the resume folder {store}/a/0")
    assert found("x", name="b") == []
    first.communicate("\n")
    assert found("x", name="a") == []


def test_the_folder_is_held_while_a_task_outlives_its_supervisor(host, rootfs, store):
    flags = "--resume", store, "--name=a"
    first = host.start(rootfs, *flags, after="exec sleep 1002")
    [sleeper] = eventually(lambda: [pid for pid, line in host.processes().items() if line == "sleep 1002 "])
    [init] = [
        pid
        for pid in host.processes()
        if f"NSpid:\t{pid}\t1\n" in host.path(f"/proc/{pid}/status").read_text()
    ]
    [guard] = pids(host, "gpuexec-guard")
    # With its init stopped and no guard, nothing ends the task. Another host's sweep could not either.
    host.sh(f"kill -STOP {init}; kill -9 {guard}")
    first.send_signal(signal.SIGKILL), first.wait()
    elsewhere = {"GPUEXEC_STATE_DIR": str(store.parent / "state")}
    second = host.spawn("gpuexec", "run", *flags, "--wait=1m", "--", "echo", "ran", env=elsewhere)
    assert "waiting up to 60 s" in second.stderr.readline() and sleeper in host.processes()
    host.output("gpuexec", "ps")
    assert second.communicate()[0] == "ran\n"


def test_a_user_without_root_goes_on_from_roots_launch_and_holds_the_folder(boot, base_layer, store, folder):
    host = boot()
    user, image = host.as_user(4321), docker_archive(folder / "image.tar", [base_layer])
    os.chown(store, 4321, 4321)
    host.says(image, NOTE, "--resume", store, "--name=a", "-u", "4321:4321", "-e", "MARK=root")
    assert user.says(None, NOTE, "--resume", store, "--name=a") == ["root"]
    flags = "--resume", store, "--name=b", "--param=x=1"
    first = user.start(image, *flags, after="read _; echo own > $GPUEXEC_RESUME/ck")
    second = host.spawn("gpuexec", "run", *flags, "-u", "4321", "--wait=1m", "--", "sh", "-c", NOTE)
    assert "waiting up to 60 s" in second.stderr.readline()
    first.communicate("\n")
    assert second.communicate()[0] == "own\n"
