"""The rest of an executor's duties, on a real agent."""

import json
from pathlib import Path

import pytest
from support import eventually, need
from support.cluster import Framework
from support.host import BIN
from support.images import put

WAIT = "echo ready; until [ -e go ]; do sleep 0.05; done"
QUICK = {"delay_seconds": 0, "interval_seconds": 0.05, "grace_period_seconds": 600, "consecutive_failures": 2}
SERVER = "echo ok > health; httpd -p 127.0.0.1:{port}; " + WAIT


def touch(task, name):
    (task.sandbox / "sandbox" / name).touch()


@pytest.mark.parametrize("kind", ["COMMAND", "HTTP", "TCP"])
def test_the_task_infos_health_check(framework, kind):
    target = {
        "COMMAND": {"value": "test -e health"},
        "HTTP": {"port": 31999, "path": "/health"},
        "TCP": {"port": 31999},
    }[kind]
    script = SERVER.format(port=31999) + "; rm health; killall httpd; sleep 1000"
    task = framework.launch(
        {"command": script}, taskfs="driverless", health_check={"type": kind, kind.lower(): target, **QUICK}
    )
    eventually(lambda: any(update.healthy for update in task.updates))
    touch(task, "go")
    last = task.until("TASK_KILLED")
    assert [update.healthy for update in task.updates if update.state == "TASK_RUNNING"] == [
        None,
        True,
        False,
        False,
    ]
    assert task.updates[2].reason == "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
    assert last.healthy is False and "failed its health check" in last.message


def test_the_task_infos_check_is_reported_when_it_changes(framework):
    check = {
        "type": "COMMAND",
        "command": {"command": {"value": "test -e up || exit 3"}},
        "delay_seconds": 0,
        "interval_seconds": 0.05,
    }
    task = framework.launch({"command": WAIT}, taskfs="driverless", check=check)

    def codes():
        return [
            u.check_status["command"].get("exit_code")
            for u in task.updates
            if u.reason == "REASON_TASK_CHECK_STATUS_UPDATED"
        ]

    eventually(codes), touch(task, "up")
    eventually(lambda: codes() == [3, 0]), touch(task, "go")
    assert task.until("TASK_FINISHED").check_status and task.updates[0].check_status == {
        "type": "COMMAND",
        "command": {},
    }


def test_max_completion_time(framework):
    task = framework.launch(
        {"command": "trap '' TERM; sleep 1000"},
        taskfs="driverless",
        max_completion_time={"nanoseconds": 10**8},
    )
    assert task.until("TASK_FAILED").reason == "REASON_MAX_COMPLETION_TIME_REACHED"


def test_the_last_update_says_which_process_ended_how_and_what_it_said(framework):
    job = {
        "processes": [
            {"name": "good", "command": "sleep 1000"},
            {"name": "bad", "command": "echo the cause >&2; kill -SEGV $$"},
        ]
    }
    last = framework.launch(job, taskfs="driverless").until("TASK_FAILED")
    assert last.message == "the process 'bad' was ended by SIGSEGV; its stderr ends:\nthe cause"
    assert last.label("exit_code") == "139"


def test_task_killing_goes_only_to_a_framework_that_knows_it(cluster):
    task = (framework := Framework(cluster, capabilities=())).launch({"command": WAIT}, taskfs="driverless")
    task.until("TASK_RUNNING"), task.kill(), task.until("TASK_KILLED"), framework.close()
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLED"]


def test_a_kill_during_a_slow_launch(cluster, framework, folder):
    framework.launch({"command": "true"}).until(), cluster.wait_until_idle()
    before = cluster.host.snapshot()
    cluster.host.configure(
        f'runtime.program = "{put(folder, "slow", "#!/bin/sh" + chr(10) + "exec sleep 1000")}"'
    )
    task = framework.launch({"command": "true"}, gpus=1, taskfs="driverless")
    eventually(lambda: "starting container" in task.read("gpuexec.log"))
    task.kill()
    assert task.until("TASK_KILLED").reason == "REASON_TASK_KILLED_DURING_LAUNCH"
    cluster.host.wait_until_like(before)


def test_a_group_shares_out_its_gpus_and_takes_plain_fields(framework):
    variables = {"variables": [{"name": "A", "value": "b c"}]}
    first, second = framework.launch_group(
        {
            "command": {
                "shell": False,
                "value": "sh",
                "arguments": ["sh", "-c", "echo $A $(whoami) $(ulimit -n) > first"],
                "environment": variables,
            },
            "container": {
                "type": "MESOS",
                "rlimit_info": {"rlimits": [{"type": "RLMT_NOFILE", "soft": 99, "hard": 99}]},
            },
        },
        {"command": {"value": f"{WAIT}; probe cuda"}},
        gpus=1,
    )
    granted = {task.until("TASK_RUNNING").label("gpus") for task in (first, second)}
    eventually(lambda: "command exited with status 0" in first.read("gpuexec.log"))
    # Its end is held back, or Mesos might take the other task's GPU away.
    assert len(granted) == 2 and first.states[-1] == "TASK_RUNNING"
    touch(second, "go"), first.until("TASK_FINISHED"), second.until("TASK_FINISHED")
    assert first.read("sandbox/first") == "b c root 99\n" and "error=0 devices=1" in second.read("stdout")


def test_one_failure_ends_the_group(framework):
    bad, other = framework.launch_group(
        {"command": {"value": "exit 3"}}, {"command": {"value": "sleep 1000"}}
    )
    bad.until("TASK_FAILED")
    assert "another task of its group" in other.until("TASK_KILLED").message


def test_one_job_file_runs_here_and_under_mesos(cluster, rootfs, folder):
    job = Path(__file__).parents[2] / "configs/jobs/service.yaml"
    here = cluster.host.gpuexec("run", job, "--image", rootfs)
    there = cluster.submit(job, "--image", rootfs)
    for result in (here, there):
        assert result.returncode == 0, result.stderr
        assert result.stdout.startswith("GPU 0: Simulated") and result.stdout.endswith("done\n")


def test_ps_logs_exec_and_kill_reach_a_task_whose_executor_is_in_its_own_rootfs(cluster, framework):
    state = {"host_path": "/var/lib/gpuexec", "container_path": "/var/lib/gpuexec", "mode": "RW"}
    host, task = (
        cluster.host,
        framework.launch({"command": WAIT}, gpus=1, taskfs="driverless", own_rootfs=True, volumes=[state]),
    )
    task.until("TASK_RUNNING"), task.wait_for_output("ready")
    assert [(entry["mesos_task_id"], entry["state"]) for entry in host.json("ps")] == [(task.id, "running")]
    assert host.output("gpuexec", "logs", task.id) == "ready\n"
    assert host.output("gpuexec", "exec", task.id, "probe", "cuda") == "error=0 devices=1\n"
    host.output("gpuexec", "kill", task.id)
    assert "gpuexec kill" in task.until("TASK_KILLED").message


@pytest.mark.parametrize("stage", ["launching", "running", "killing", "finalizing", "ended"])
def test_the_agent_is_killed_at_each_stage(new_cluster, stage):
    cluster = new_cluster()
    host, gate = cluster.host, cluster.folder / "gate"
    slow = put(cluster.folder, "crun", f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done; exec crun "$@"')
    host.configure(f'runtime.program = "{slow}"')

    def until(name):
        return f": > {name}; until [ -e {name}-go ]; do sleep 0.05; done"

    main = {
        "name": "main",
        "command": f"trap '{until('killing')}; exit' TERM; : > running; while :; do sleep 0.05; done",
    }
    job = {
        "processes": [main, {"name": "last", "command": until("finalizing"), "final": True}],
        "kill_grace": 600,
        "finalization_wait": 600,
    }
    task = Framework(cluster).launch(job, gpus=1, taskfs="driverless")

    def reach(now, is_there, go_on):
        eventually(is_there, now)
        if now == stage:
            cluster.agent.kill(), cluster.agent.wait()
        go_on()

    def restart_if(now):
        if now == stage:
            cluster.start_agent()

    def has(name):
        return (task.sandbox / "sandbox" / name).exists

    reach("launching", lambda: "starting container" in task.read("gpuexec.log"), gate.touch)
    eventually(has("running")), restart_if("launching")
    task.until("TASK_RUNNING")
    reach("running", has("running"), lambda: restart_if("running"))
    eventually(lambda: task.kill() or has("killing")(), "the kill", 60)
    reach("killing", has("killing"), lambda: (restart_if("killing"), touch(task, "killing-go")))
    reach("finalizing", has("finalizing"), lambda: restart_if("finalizing"))
    reach("ended", has("finalizing"), lambda: touch(task, "finalizing-go"))
    eventually(lambda: "TASK_KILLED" in task.read("gpuexec.log")), restart_if("ended")
    assert task.until("TASK_KILLED").label("cause") == "killed"
    cluster.wait_until_idle()
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_KILLED"]
    assert "last exited with status 0" in task.read("gpuexec.log")


def test_a_pymesos_framework_launches_a_gpu_task(cluster):
    need((python := Path(__file__).parents[2] / ".lab/pymesos/bin/python").exists(), "pymesos")
    states = cluster.host.output(
        python, Path(__file__).with_name("pymesos_framework.py"), BIN / "gpuexec-executor"
    )
    assert states.split() == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]
    [stdout] = cluster.folder.glob("agent/slaves/*/frameworks/*/executors/pymesos/runs/latest/stdout")
    assert "error=0 devices=1" in stdout.read_text()


def test_ports_come_from_the_tasks_resources(framework):
    job = {"ports": ["http", "admin"], "command": "echo {{ports.http}} $PORT_ADMIN"}
    task = framework.launch(
        job,
        ports=2,
        discovery={"visibility": "CLUSTER", "ports": {"ports": [{"name": "admin", "number": 31000}]}},
    )
    task.until("TASK_FINISHED")
    assert task.read("stdout").endswith("31001 31000\n")
    assert "none left" in framework.launch(json.dumps(job).encode(), ports=1).until("TASK_FAILED").message
