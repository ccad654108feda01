"""Checkpoints of submitted jobs, and of other frameworks' jobs, on real Mesos."""

import json
import os
import re

import pytest
from support import eventually
from support.cluster import MASTER, Framework
from support.host import STATE
from support.images import put
from support.services import Dockerd

IMAGE = "--taskfs", "driverless"
COUNT = "echo >> $GPUEXEC_RESUME/runs; echo $GPUEXEC_PARAM_X $(wc -l < $GPUEXEC_RESUME/runs)"


def said(result):
    assert result.returncode == 0, result.stderr
    return sorted(re.sub(r"^\[\d+\] ", "", line) for line in result.stdout.splitlines())


def test_a_sweep_goes_on_by_name_and_values_and_a_job_id_leads_there(cluster, folder):
    flags = *IMAGE, "--resume", folder, "-m", "64m", "--cpus=0.1", "-u", "1000"
    first = cluster.submit(*flags, "--name=exp", "--param=x=a,b", "--", "sh", "-c", COUNT)
    assert said(first) == ["a 1", "b 1"]
    second = cluster.submit(*flags, "--name=exp", "--param=x=c,a,a", "--", "sh", "-c", COUNT)
    assert said(second) == ["a 1", "a 2", "c 1"]
    assert cluster.host.says(None, COUNT, "--resume", folder, "--name=exp", "--param=x=b") == ["b 2"]
    file = put(folder, "job.json", json.dumps({"resume_key": re.search(r"job-\w+", first.stderr)[0]}))
    assert said(cluster.submit(file, *flags, "--param=x=b", "--", "sh", "-c", COUNT)) == ["b 3"]


def test_a_gang_shares_a_folder_but_not_with_another_gang(cluster, folder):
    flags = *IMAGE, "--resume", folder, "-m", "64m", "--cpus=0.1", "--name=g", "--gang", "--instances=2"
    script = "cd $GPUEXEC_RESUME; touch $RANK; until [ -e go ]; do sleep 0.05; done; echo first > last"
    job = cluster.submit("--detach", *flags, "--", "sh", "-c", script).stdout.strip()
    eventually(lambda: (folder / "g/0/0").exists() and (folder / "g/0/1").exists())
    second = cluster.host.spawn(
        "gpuexec", "submit", "--master", MASTER, *flags, "--", "sh", "-c", "cat $GPUEXEC_RESUME/last"
    )
    assert any("waiting up to 120 s for another task" in line for line in second.stderr)
    (folder / "g/0/go").touch()
    assert sorted(second.communicate()[0].splitlines()) == ["[0] first", "[1] first"]
    assert cluster.host.output("gpuexec", "wait", job) == "0\n"


_AS_TAKEN_OVER = """import sqlite3, sys
changed = "CAST(json_set(CAST(stored AS TEXT), '$.resumes_by_name', json('false')) AS BLOB)"
with sqlite3.connect(sys.argv[1]) as database:
    database.execute(f"UPDATE jobs SET stored = {changed} WHERE id = ?", sys.argv[2:])"""


def test_a_job_that_the_release_submitted_keeps_its_numbered_folders(cluster, folder):
    flags = *IMAGE, "--resume", folder, "-m", "64m", "--cpus=0.1", "--name=older", "--param=x=a,b"
    failed = cluster.submit(*flags, "--", "sh", "-c", "cat $GPUEXEC_RESUME/ck")
    job = re.search(r"job-\w+", failed.stderr)[0]
    cluster.wait_until_no_framework()
    cluster.host.kill_scheduler()
    # A job that is taken over from a release has this in its record.
    cluster.host.output("python", "-c", _AS_TAKEN_OVER, f"{STATE}/scheduler/queue.db", job)
    (folder / f".{job}.key").unlink()
    put(folder, f"{job}/0/ck", "of a\n"), put(folder, f"{job}/1/ck", "of b\n")
    assert sorted(cluster.host.output("gpuexec", "retry", job).splitlines()) == ["[0] of a", "[1] of b"]


@pytest.mark.parametrize(("closed", "resume", "key"), [("a/0", ".", "a"), ("a", ".", "a"), ("a", "a", "b")])
def test_a_job_cannot_reach_another_users_checkpoint(cluster, framework, folder, closed, resume, key):
    cluster.host.configure(f'policy.host_paths = ["{folder}"]')
    for path in ("a/0", "a/b/0"):
        put(folder, f"{path}/ck", "secret").parent.chmod(0o777)
    os.chown(folder / closed, 1000, 1000), (folder / closed).chmod(0o700)
    job = {"resume": str(folder / resume), "resume_key": key, "user": "2000:2000", "command": "true"}
    last = framework.launch(job, taskfs="driverless").until()
    assert last.label("cause") == "invalid" and "owner 1000 and the mode 700" in last.message
    assert (folder / closed).stat().st_uid == 1000


def test_a_label_cannot_lead_out_of_the_storage(framework):
    labels = {"labels": [{"key": "gpuexec.checkpoint", "value": '{"key": "..", "number": 0}'}]}
    last = framework.launch({"resume": ".", "command": "true"}, labels=labels).until()
    assert last.label("cause") == "invalid" and "gpuexec.checkpoint is not valid" in last.message


def test_an_executor_in_its_own_image(cluster, folder):
    flags = *IMAGE, "--executor-image=gpuexec", "--resume", folder, "--name=own", "-u", "1000"
    assert [said(cluster.submit(*flags, "--", "sh", "-c", COUNT)) for _ in "12"] == [["1"], ["2"]]


def test_docker_mounts_what_mesos_has_mounted_and_no_more_openly(new_cluster, rootfs, folder):
    host = (cluster := new_cluster()).host
    Dockerd(host)
    host.configure('runtime.backend = "docker"')
    flags = "--image", rootfs, "--resume", folder, "--name=d", "-v", f"{folder}:/v:ro"
    script = f"{COUNT}; wc -l < /v/d/0/runs"
    assert [said(cluster.submit(*flags, "--", "sh", "-c", script)) for _ in "12"] == [["1", "1"], ["2", "2"]]

    host.configure(f'runtime.backend = "docker"\npolicy.host_paths = ["{rootfs}"]')
    volume = {"host_path": str(folder), "container_path": "given", "mode": "RO"}
    job = {"image": str(rootfs), "volumes": ["./given:/v"], "command": "ls /v; touch /v/new"}
    task = (framework := Framework(cluster)).launch(job, volumes=[volume])
    assert "Read-only file system" in task.until().message and "d\n" in task.read("stdout")
    framework.close()
