"""How a plain command ends, and what its framework hears, under gpuexec and under Mesos's own executor."""

import pytest
from support import eventually, need
from support.plain_tasks import duration, in_both_roots, output

IDLE = "echo ready; while :; do sleep 0.1; done"
STUBBORN = f"trap 'echo term' TERM; {IDLE}"
POLITE = f"trap 'echo term; exit 0' TERM; {IDLE}"
UNTIL_TOLD = "echo ready; until [ -e go ]; do sleep 0.1; done"
KILLED = ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_KILLED"]
BY_SIGKILL = "Command terminated with signal Killed"


def ready(*tasks):
    for task in tasks:
        task.until("TASK_RUNNING")
        task.wait_for_output("ready")
    return tasks


def policy(seconds):
    return {"grace_period": duration(seconds)}


def grace_given(task):
    """Waits for the task to die of SIGKILL, and returns how long it had after TASK_KILLING."""
    end = task.until("TASK_KILLED", seconds=20)
    assert (task.states, end.message) == (KILLED, BY_SIGKILL)
    return end.timestamp - task.until("TASK_KILLING").timestamp


def is_alive(host, marker):
    return any(line.startswith(marker) for line in host.processes().values())


@in_both_roots
def test_the_last_update_says_how_the_command_ended(plain, image):
    ends = {
        "true": ("TASK_FINISHED", "Command exited with status 0"),
        "exit 3": ("TASK_FAILED", "Command exited with status 3"),
        "exit 137": ("TASK_FAILED", "Command exited with status 137"),
        "kill -9 $$": ("TASK_FAILED", BY_SIGKILL),
    }
    tasks = [plain.start(command, image) for command in ends]
    for task, (state, message) in zip(tasks, ends.values(), strict=True):
        assert task.until(state).message == message
        assert task.states == ["TASK_STARTING", "TASK_RUNNING", state]
        details = {(u.source, u.executor_id.value, u.reason, u.healthy, u.check_status) for u in task.updates}
        assert details == {("SOURCE_EXECUTOR", task.id, None, None, None)}
    plain.cluster.wait_until_idle()


@in_both_roots
def test_a_program_that_is_missing_fails_the_task(plain, image):
    shell = plain.start("no-such-program", image)
    argv = plain.start({"shell": False, "value": "/no-such-program", "arguments": ["name"]}, image)
    assert shell.until("TASK_FAILED").message == "Command exited with status 127"
    assert argv.until("TASK_FAILED").source == "SOURCE_EXECUTOR"
    assert "no-such-program" in shell.read("stderr") and "/no-such-program" in argv.read("stderr")


@in_both_roots
def test_a_task_ends_with_its_command_and_its_other_processes_are_killed(plain, image):
    (task,) = ready(plain.start(f"setsid /bin/sleep 7001 & {UNTIL_TOLD}", image))
    eventually(lambda: is_alive(plain.host, "/bin/sleep 7001"), "the child to start")
    (task.sandbox / "go").touch()
    task.until("TASK_FINISHED")
    eventually(lambda: not is_alive(plain.host, "/bin/sleep 7001"), "the child to end")


@in_both_roots
def test_a_kill_sends_sigterm_to_every_process_and_is_killed_whatever_the_status(plain, image):
    # The parent outlasts the signal and waits, so only a SIGTERM that reaches the child ends this in time.
    family = f'trap : TERM; sh -c "{POLITE}"; exit 5'
    commands = "echo ready; exec sleep 600", POLITE, family
    tasks = ready(*(plain.start(command, image, kill_policy=policy(30)) for command in commands))
    for task in tasks:
        task.kill()
    ends = [task.until("TASK_KILLED", seconds=20) for task in tasks]
    assert [(end.message, end.reason, end.healthy) for end in ends] == [
        ("Command terminated with signal Terminated", None, None),
        ("Command exited with status 0", None, None),
        ("Command exited with status 5", None, None),
    ]
    assert [task.states for task in tasks] == [KILLED] * 3
    assert tasks[2].read("stdout") == "ready\nterm\n"


def test_a_framework_without_the_capability_hears_no_task_killing(new_plain):
    (task,) = ready(new_plain(capabilities=()).start(POLITE))
    task.kill()
    task.until("TASK_KILLED")
    assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLED"]


@pytest.mark.parametrize("image", [pytest.param(None, id="host"), "plain"])
def test_the_grace_period_is_the_kills_or_the_tasks_or_three_seconds(plain, image):
    fields = {}, {"kill_policy": policy(0.5)}, {"kill_policy": policy(60)}, {"kill_policy": policy(0.1)}
    usual, own, shortened, lengthened = ready(*(plain.start(STUBBORN, image, **each) for each in fields))
    usual.kill(), own.kill(), shortened.kill(grace=0.5), lengthened.kill(grace=2)
    assert 2.9 < grace_given(usual) < 6
    assert 0.4 < grace_given(own) < 2.9
    assert 0.4 < grace_given(shortened) < 2.9
    assert 1.9 < grace_given(lengthened) < 6


def test_a_second_kill_can_shorten_the_grace_period_but_not_lengthen_it(plain):
    shortened, kept = ready(plain.start(STUBBORN), plain.start(STUBBORN))
    shortened.kill(grace=60), kept.kill(grace=4)
    shortened.wait_for_output("term"), kept.wait_for_output("term")
    shortened.kill(grace=1), kept.kill(grace=60)
    assert 0.9 < grace_given(shortened) < 2.9
    assert 3.9 < grace_given(kept) < 8
    assert shortened.read("stdout") == kept.read("stdout") == "ready\nterm\n"


@in_both_roots
def test_max_completion_time_fails_a_task_with_no_grace_and_no_task_killing(plain, image):
    late = plain.start(STUBBORN, image, max_completion_time=duration(1.5), kill_policy=policy(60))
    in_time = plain.start("echo done", image, max_completion_time=duration(60))
    end = late.until("TASK_FAILED", seconds=20)
    assert (end.reason, end.message) == ("REASON_MAX_COMPLETION_TIME_REACHED", BY_SIGKILL)
    assert late.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_FAILED"]
    assert end.timestamp - late.updates[0].timestamp > 1.4
    assert output(in_time) == ["done"]


def test_a_kill_cancels_max_completion_time(plain):
    (task,) = ready(plain.start(STUBBORN, max_completion_time=duration(4)))
    task.kill(grace=5)
    assert grace_given(task) > 4.9
    assert task.updates[-1].reason is None


@pytest.mark.parametrize("image", [pytest.param(None, id="host"), "plain"])
def test_a_shutdown_kills_the_task_within_its_kill_policy(plain, image):
    polite, stubborn = ready(plain.start(POLITE, image), plain.start(STUBBORN, image, kill_policy=policy(1)))
    for task in polite, stubborn:
        plain.call("SHUTDOWN", {"executor_id": {"value": task.id}, "agent_id": task.updates[0].agent_id})
    end = polite.until("TASK_KILLED")
    assert (polite.states, end.source, end.message) == (
        KILLED,
        "SOURCE_EXECUTOR",
        "Command exited with status 0",
    )
    assert 0.9 < grace_given(stubborn) < 2.1


def test_a_teardown_gives_the_task_its_sigterm(plain):
    (task,) = ready(plain.start(POLITE, "plain"))
    plain.close()
    plain.cluster.wait_until_idle()
    assert task.read("stdout") == "ready\nterm\n"


def test_tasks_outlive_a_restart_of_the_agent(plain):
    on_host, in_image, to_kill = ready(
        plain.start(UNTIL_TOLD), plain.start(UNTIL_TOLD, "plain"), plain.start(POLITE, "plain")
    )
    plain.cluster.restart_agent()
    for task in on_host, in_image:
        (task.sandbox / "go").touch()
        assert task.until("TASK_FINISHED").message == "Command exited with status 0"
        assert task.states == ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"]
    to_kill.kill()
    to_kill.until("TASK_KILLED")
    assert to_kill.states == KILLED


def test_a_task_that_does_not_checkpoint_is_stopped_when_the_agent_dies(new_plain):
    framework = new_plain(checkpoint=False)
    (task,) = ready(framework.start(f"/bin/sleep 7002 & {IDLE}"))
    eventually(lambda: is_alive(framework.host, "/bin/sleep 7002"), "the child to start")
    framework.cluster.kill_agent()
    try:
        eventually(lambda: not is_alive(framework.host, "/bin/sleep 7002"), "the task to end")
    finally:
        framework.cluster.start_agent()
    assert task.until().state == "TASK_LOST"


@in_both_roots
def test_a_task_fails_if_any_of_its_processes_runs_out_of_memory(plain, image):
    need(plain.cluster.has_memory_cgroup, "a v1 memory cgroup")
    task = plain.start("dd if=/dev/zero bs=600M count=1 | wc -c; sleep 2", image)
    assert task.until("TASK_FAILED").reason == "REASON_CONTAINER_LIMITATION_MEMORY"
