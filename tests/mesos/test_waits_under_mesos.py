"""What a framework hears of a task that cannot be killed, and `submit` with a reader that has stopped."""

import fcntl
import os
import subprocess

from support import eventually
from support.cluster import MASTER


def test_a_task_that_cannot_be_killed_ends_only_if_it_has_no_gpu(cluster, framework):
    with_gpu, without = (framework.launch({"command": "sleep 1000"}, gpus=count) for count in (1, 0))
    with_gpu.until("TASK_RUNNING"), without.until("TASK_RUNNING")
    freezers = list(cluster.host.path("/sys/fs/cgroup/freezer").glob("**/gpuexec-*/freezer.state"))
    assert len(freezers) == 2
    try:
        for state in freezers:
            state.write_text("FROZEN")
        with_gpu.kill(0), without.kill(0)
        assert "cannot be killed" in without.until("TASK_KILLED").message
        [report] = eventually(lambda: [update for update in with_gpu.updates if update.label("unkillable")])
        assert "cannot be killed" in report.message and with_gpu.states[-1] == "TASK_KILLING"
        assert any("cannot be killed" in (gpu["holder"] or "") for gpu in cluster.host.json("gpus")["gpus"])
    finally:
        subprocess.run(["tee", *freezers], input=b"THAWED", capture_output=True)
    with_gpu.until("TASK_KILLED")
    eventually(lambda: not cluster.host.json("ps"))


def test_submit_runs_its_job_while_nobody_reads_its_messages(cluster):
    reader, writer = os.pipe()
    os.write(writer, b"\n" * fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096))
    words = "submit", "--master", MASTER, "--verbose", "--name=unread", "--", "true"
    client = cluster.host.spawn("gpuexec", *words, stderr=writer)
    os.close(writer)
    eventually(lambda: [job["exit_code"] for job in cluster.host.json("ps", "--jobs", "--all")] == [0])
    with open(reader) as messages:
        assert "submitted job-" in messages.read()
    assert client.wait() == 0
