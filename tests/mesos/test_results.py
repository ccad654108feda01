"""A submitted job's files: what is kept on its agent, and what its commands say when any are missing."""

import os
import shutil

import pytest
from support import assert_refused, eventually
from support.cluster import MASTER
from support.host import STATE
from support.images import docker_archive, put
from support.projects import tree

DEPLOYMENTS = {"host": [], "own rootfs": ["--executor-image", "gpuexec"]}


def submit(cluster, script, *flags, **options):
    return cluster.submit(*flags, "--", "sh", "-c", script, **options)


def sandbox_of(cluster, name):
    task_id = cluster.host.json("ps", name)[0]["mesos_task_id"]
    return next(cluster.folder.glob(f"agent/slaves/*/frameworks/*/executors/{task_id}/runs/*-*"))


@pytest.mark.parametrize("deployment", DEPLOYMENTS)
def test_a_job_keeps_what_it_wrote_in_its_images_workdir_and_no_secret(
    cluster, base_layer, folder, deployment
):
    host, image = (
        cluster.host,
        docker_archive(folder / "image.tar", [base_layer], {"WorkingDir": "/workspace"}),
    )
    host.output("mkdir", "-p", STATE)
    put(folder, "job.toml", 'secrets = {TOKEN = "env:TOKEN"}')
    flags = folder / "job.toml", "--image", image, "--name=kept", *DEPLOYMENTS[deployment]
    script = "mkdir ckpt; echo w > ckpt/model; ln -s model ckpt/best; rm /bin/ls; ln -s $PWD/ckpt/model $GPUEXEC_OUTPUT/m"
    assert submit(cluster, script, *flags, env={"TOKEN": "hunter2"}).returncode == 0
    host.output("gpuexec", "cp", "kept:/workspace", folder)
    assert tree(folder / "workspace") == {"ckpt/model": "w\n", "ckpt/best": "w\n"}
    assert os.readlink(folder / "workspace/ckpt/best") == "model"
    host.output("gpuexec", "cp", "kept:output", folder)
    assert tree(folder / "output") == {"m": "w\n"}
    assert_refused(host.gpuexec("cp", "kept:/bin/ls", folder), "keeps only what it wrote")
    assert host.call("grep", "-rlD", "skip", "hunter2", sandbox_of(cluster, "kept"), STATE).stdout == ""
    job = (entry := host.json("ps", "--jobs", "--all")[0])["id"]
    assert entry["size"] > 0 and host.output("gpuexec", "rm", job) == f"{job}\n"
    assert_refused(host.gpuexec("cp", f"{job}:/workspace", folder), "is not a job", code=2)


def test_what_did_not_arrive_is_named_by_every_command_until_attach_has_brought_it(cluster, folder):
    host, out = cluster.host, folder / "out"
    out.mkdir(), (folder / "elsewhere").mkdir(), (out / "ckpt").symlink_to("../elsewhere")
    script = "cd $GPUEXEC_OUTPUT; mkdir ckpt; echo w > ckpt/w; echo a > a; echo z > z"
    submit(cluster, script, "-d", "--name=blocked", "--output", out)
    for command in ("wait", "ps", "attach", "kill", "stop", "wait"):
        result = host.gpuexec(command, "blocked")
        assert result.returncode == 125 and "output/ckpt: the destination has a link" in result.stderr, (
            command
        )
    assert result.stdout == "125\n" and tree(out) == {"a": "a\n", "z": "z\n"}
    assert [(j["results"], j["exit_code"]) for j in host.json("ps", "--jobs")] == [("missing", 125)]
    (out / "ckpt").unlink()
    host.output("gpuexec", "attach", "blocked")
    assert tree(out)["ckpt/w"] == "w\n" and host.output("gpuexec", "wait", "blocked") == "0\n"


def test_a_file_that_has_changed_on_the_agent_is_refused_and_the_others_come(cluster, folder):
    submit(cluster, "cd $GPUEXEC_OUTPUT; for n in a b c; do seq 9999 > $n; done", "--name=spoilt")
    output = sandbox_of(cluster, "spoilt") / "sandbox/output"
    (output / "a").write_text((output / "a").read_text().replace("1", "2")), (output / "b").unlink()
    result = cluster.host.gpuexec("cp", "spoilt:output/.", folder)
    assert_refused(result, "output/a: it is not as it was", "has no sandbox/output/b")
    assert os.listdir(folder) == ["c"]


@pytest.mark.parametrize("command", ["kill", "stop"])
def test_a_stop_returns_with_the_results_in_place(cluster, folder, command):
    script = "cd $GPUEXEC_OUTPUT; for i in $(seq 500); do seq 5000 > $i; done; echo up; sleep 999"
    job = submit(cluster, script, "-d", "--output", folder).stdout.strip()
    eventually(lambda: cluster.host.output("gpuexec", "logs", job))
    cluster.host.output("gpuexec", command, job)
    assert len(os.listdir(folder)) == 500


def test_a_failed_attempts_files_go_when_a_retry_has_results(cluster, folder):
    host, out = cluster.host, folder / "out"
    script = f"""cd $GPUEXEC_OUTPUT; if [ -e {folder}/fixed ]; then echo 2 > model
        else mkdir bad; echo 1 | tee model bad/nan edited; chmod 555 bad; exit 3; fi"""
    assert submit(cluster, script, "--name=again", "--output", out).returncode == 3
    assert tree(out) == dict.fromkeys(("model", "bad/nan", "edited"), "1\n")
    put(out, "edited", "mine"), put(out, "notes", "mine"), (folder / "fixed").touch()
    host.output("gpuexec", "retry", "again")
    assert tree(out) == {"model": "2\n", "edited": "mine", "notes": "mine"} and not (out / "bad").exists()
    assert host.output("gpuexec", "cp", "again.0.1:output/bad/nan", "-") == "1\n"


def test_a_gangs_earlier_files_go_too_and_an_only_copy_is_moved_aside(cluster, folder):
    script = f"""cd $GPUEXEC_OUTPUT; mkdir d; if [ -e {folder}/fixed ]; then touch second
        else touch d/first; [ $RANK = 0 ] || {{ sleep 1; exit 1; }}; fi"""
    flags = "--name=gang", "--gang", "--instances=2", "-m", "64m", "--output", (out := folder / "out")
    assert submit(cluster, script, *flags).returncode == 1
    cluster.wait_until_idle(), (folder / "fixed").touch()
    shutil.rmtree(sandbox_of(cluster, "gang"))
    assert "are now in" in cluster.host.gpuexec("retry", "gang").stderr
    assert set(tree(out)) == {"0/second", "0/attempt-1.gpuexec/d/first", "1/second"}


def test_no_link_in_the_place_of_an_instances_folder_is_followed(cluster, folder):
    (out := folder / "out").mkdir(), (folder / "outside").mkdir(), (out / "1").symlink_to("../outside")
    flags = "--name=two", "--instances=2", "-m", "64m", "--output", out
    assert submit(cluster, "echo 1 > $GPUEXEC_OUTPUT/m", *flags).returncode == 125
    (out / "0/output").symlink_to("../../outside")
    result = cluster.host.gpuexec("cp", "two:output", out)
    assert result.returncode == 125 and result.stderr.count("which is never followed") == 2
    assert not os.listdir(folder / "outside")
    cluster.host.output("gpuexec", "rm", "two")


def test_a_running_job_is_copied_as_its_agent_shows_it_and_no_loop_of_links_is_endless(cluster, folder):
    host = cluster.host
    script = """for i in $(seq 20); do mkdir -p alike/$i; echo $i > alike/$i/f; ln -s ../../one alike/$i/data; done
        mkdir one loops; echo x | tee one/f "one/$(printf 'caf\\351')" "one/$(printf 'a\\r\\n\\r\\nb')" loops/f
        ln -s . loops/a; ln -s . loops/b; echo up; sleep 999"""
    job = submit(cluster, script, "-d").stdout.strip()
    eventually(lambda: "up" in host.output("gpuexec", "logs", job))
    host.output("gpuexec", "cp", f"{job}:alike", folder)
    assert {tree(folder / "alike")[f"{n}/f"] for n in range(1, 21)} == {f"{n}\n" for n in range(1, 21)}
    assert tree(folder / "alike/7/data") == dict.fromkeys(("f", "caf\udce9", "a\r\n\r\nb"), "x\n")
    assert_refused(host.gpuexec("cp", f"{job}:loops", folder), "loops/a/b: it is a further link")
    assert set(tree(folder / "loops")) == {"f", "a/f", "b/f"}
    host.output("gpuexec", "kill", job)


def test_only_jobs_with_nothing_to_fetch_are_forgotten_and_by_their_ends(cluster, folder):
    host, env = cluster.host, {"GPUEXEC_STATE_DIR": str(folder / "state")}
    host.configure("history = 1")
    wait = f"echo up; until [ -e {folder}/go ]; do sleep .1; done"
    long = host.spawn("gpuexec", "submit", "--master", MASTER, "--name=long", "--", "sh", "-c", wait, env=env)
    long.stdout.readline()
    submit(cluster, "echo 1 > $GPUEXEC_OUTPUT/m", "--name=unfetched", env=env)
    submit(cluster, "echo 1 > $GPUEXEC_OUTPUT/m", "--name=fetched", "--output", folder / "out", env=env)
    submit(cluster, "echo 1 > model", "--name=beside", env=env)
    (folder / "go").touch(), long.communicate()
    submit(cluster, "true", "--name=last", env=env)
    listed = host.output("gpuexec", "ps", "--jobs", "--all", env=env).splitlines()[1:]
    assert [line.split()[1] for line in listed] == ["last", "beside", "unfetched", "long"]
    assert host.output("gpuexec", "prune", "--older-than=1h", env=env).startswith("removed 0,")
    assert host.output("gpuexec", "prune", env=env).startswith("removed 4,")


@pytest.mark.parametrize("flags", [[], ["--instances=2", "--detach"]], ids=["attached", "in the background"])
def test_neither_submit_nor_the_scheduler_imports_anything_once_the_tasks_run(cluster, folder, flags):
    script = (
        f"touch {folder}/up; until [ -e {folder}/go ]; do sleep .1; done; echo 1 > $GPUEXEC_OUTPUT/m; exit 3"
    )
    env = {"PYTHONPROFILEIMPORTTIME": "1", "GPUEXEC_STATE_DIR": str(folder / "state")}
    with open(folder / "said", "w") as said:
        words = "submit", "--master", MASTER, "--name=i", "--output", folder / "out", *flags, "--", "sh", "-c"
        client = cluster.host.spawn("gpuexec", *words, script, env=env, stderr=said)
    eventually(lambda: (folder / "up").exists() and (not flags or client.poll() is not None))

    def imports():
        logs = folder / "said", *folder.glob("state/scheduler/log")
        return [line for log in logs for line in log.read_text().splitlines() if "import time" in line]

    before = imports()
    (folder / "go").touch(), client.communicate()
    assert cluster.host.gpuexec("wait", "i", env=env).stdout == "3\n" and tree(folder / "out")
    assert imports() == before != []


def test_logs_and_files_are_reached_after_the_agent_has_a_new_id(new_cluster, folder):
    host = (cluster := new_cluster()).host
    (out := folder / "out").mkdir(), (out / "model").mkdir()
    script = "echo hello; echo trained > $GPUEXEC_OUTPUT/model; seq 9999 > beside"
    assert submit(cluster, script, "--name=old", "--output", out).returncode == 125
    for _ in range(2):
        cluster.kill_agent()
        (cluster.folder / "agent/meta/slaves/latest").unlink()
        cluster.start_agent()
        assert host.output("gpuexec", "logs", "old") == "hello\n"
        assert len(host.output("gpuexec", "cp", "old:beside", "-").split()) == 9999
    shutil.rmtree(out)
    host.output("gpuexec", "attach", "old")
    assert tree(out) == {"model": "trained\n"}
    cluster.wait_until_no_framework()
