"""A plain command's health checks and checks, under gpuexec and under Mesos's own executor."""

import itertools

from support import eventually
from support.plain_tasks import duration, environment, heard, in_both_roots

HEALTH_REASON = "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED"
CHECK_REASON = "REASON_TASK_CHECK_STATUS_UPDATED"
IDLE = "exec sleep 600"
SOON = {"delay_seconds": 0, "interval_seconds": 0.1, "timeout_seconds": 10}
# Each run of a check that starts with this has its own number in $n, from 1.
COUNT = "echo >>$MESOS_SANDBOX/runs; n=$(wc -l <$MESOS_SANDBOX/runs)"

_ports = itertools.count(8000)


def health(command=None, **fields):
    """`command` is a CommandInfo or a shell line. With none, `fields` say what is checked."""
    info = {"value": command} if isinstance(command, str) else command
    kind = {"type": "COMMAND", "command": info} if command else {}
    return SOON | {"grace_period_seconds": 0, "consecutive_failures": 1000} | kind | fields


def check(command, **fields):
    info = {"value": command} if isinstance(command, str) else command
    return SOON | {"type": "COMMAND", "command": {"command": info}} | fields


def server(port):
    """Makes a script that serves the sandbox's folder `site`, once the sandbox has a file `go`."""
    wait = "mkdir site; echo hello >site/page; until [ -e go ]; do sleep 0.1; done"
    return f"{wait}; exec busybox httpd -f -p 127.0.0.1:{port} -h site"


def verdicts(task):
    return [update.healthy for update in task.updates if update.reason == HEALTH_REASON]


def results(task, kind="command"):
    return [update.check_status[kind] for update in task.updates if update.reason == CHECK_REASON]


def wait_for_runs(task, count):
    eventually(lambda: len(task.read("runs")) >= count, f"{count} runs of the check")


def wait_for_result(task, kind, **result):
    return heard(task, lambda update: update.check_status == {"type": kind.upper(), kind: result})


def reconciled(framework, task):
    framework.call("RECONCILE", {"tasks": [{"task_id": {"value": task.id}}]})
    return heard(task, lambda update: update.reason == "REASON_RECONCILIATION")


@in_both_roots
def test_every_failure_is_reported_but_only_the_first_of_a_run_of_passes(plain, image):
    # The failures add up to the limit, but are never that many in a row.
    script = f"{COUNT}; case $n in 3 | 4 | 7) exit 1; esac"
    task = plain.start(IDLE, image, health_check=health(script, consecutive_failures=3))
    wait_for_runs(task, 10)
    eventually(lambda: len(verdicts(task)) >= 6, "six verdicts")
    assert reconciled(plain, task).healthy is True
    assert verdicts(task) == [True, False, False, True, False, True]
    assert task.states[0] == "TASK_STARTING" and set(task.states[1:]) == {"TASK_RUNNING"}
    assert (task.updates[1].healthy, task.updates[1].reason) == (None, None)


@in_both_roots
def test_consecutive_failures_kill_the_task(plain, image):
    task = plain.start(IDLE, image, health_check=health("exit 1", consecutive_failures=3))
    end = task.until("TASK_KILLED")
    assert [(update.state, update.healthy, update.reason) for update in task.updates] == [
        ("TASK_STARTING", None, None),
        ("TASK_RUNNING", None, None),
        *[("TASK_RUNNING", False, HEALTH_REASON)] * 3,
        ("TASK_KILLING", None, None),
        ("TASK_KILLED", False, None),
    ]
    assert end.message == "Command terminated with signal Terminated"


def test_the_grace_period_hides_failures_until_it_ends_or_a_check_passes(plain):
    def start(script, seconds):
        fields = health(script, grace_period_seconds=seconds, consecutive_failures=1)
        return plain.start(IDLE, health_check=fields)

    passes_once, never_passes = start(f"{COUNT}; [ $n = 4 ]", 600), start("exit 1", 1.5)
    passes_once.until("TASK_KILLED"), never_passes.until("TASK_KILLED")
    assert (verdicts(passes_once), verdicts(never_passes)) == ([True, False], [False])
    assert never_passes.updates[2].timestamp - never_passes.updates[0].timestamp > 1.4


def test_checks_wait_for_their_delay_and_their_interval(plain):
    task = plain.start(
        IDLE, health_check=health("exit 1", delay_seconds=2, interval_seconds=1, consecutive_failures=2)
    )
    task.until("TASK_KILLED")
    starting, _, first, second = (update.timestamp for update in task.updates[:4])
    assert first - starting > 1.9 and 0.9 < second - first < 5


def test_a_check_that_times_out_is_killed_and_has_no_result(plain):
    hangs = health("/bin/sleep 7003", timeout_seconds=0.3, consecutive_failures=2)
    unhealthy = plain.start(IDLE, health_check=hangs)
    hangs_once = check(f"{COUNT}; [ $n != 2 ] || /bin/sleep 7003; exit 4", timeout_seconds=1.5)
    checked = plain.start(IDLE, "plain", check=hangs_once)
    eventually(lambda: len(results(checked)) >= 3, "three results")
    assert results(checked) == [{"exit_code": 4}, {}, {"exit_code": 4}]
    assert unhealthy.until("TASK_KILLED").healthy is False
    assert verdicts(unhealthy) == [False, False]
    assert not [line for line in plain.host.processes().values() if line.startswith("/bin/sleep 7003")]


@in_both_roots
def test_a_command_check_has_the_tasks_files_and_variables_and_its_own(plain, image):
    script = "echo $TASKS $BOTH $(cat /in-image || echo host) >$MESOS_SANDBOX/$0; echo noise"

    def probe(name):
        argv = {"shell": False, "value": "/bin/sh", "arguments": ["sh", "-c", script, name]}
        return argv | {"environment": environment(BOTH="check")}

    command = {"value": IDLE, "environment": environment(TASKS="task", BOTH="task")}
    once = {"interval_seconds": 600}
    task = plain.start(
        command, image, health_check=health(probe("a"), **once), check=check(probe("b"), **once)
    )
    heard(task, lambda update: update.healthy), wait_for_result(task, "command", exit_code=0)
    assert task.read("a") == task.read("b") == f"task check {image or 'host'}\n"
    assert task.read("stdout") == ""


def test_with_no_image_a_check_starts_in_the_tasks_working_folder(plain):
    task = plain.start(f"touch made; {IDLE}", check=check("test -e made && exit 9"))
    assert wait_for_result(task, "command", exit_code=9).state == "TASK_RUNNING"


@in_both_roots
def test_a_check_reports_each_change_of_its_result_and_never_kills(plain, image):
    task = plain.start(
        IDLE, image, check=check(f"{COUNT}; case $n in 1 | 2) exit 1 ;; 3 | 4) exit 0; esac; exit 7")
    )
    wait_for_runs(task, 9), wait_for_result(task, "command", exit_code=7)
    assert reconciled(plain, task).check_status["command"] == {"exit_code": 7}
    task.kill()
    task.until("TASK_KILLED")
    assert results(task) == [{"exit_code": 1}, {"exit_code": 0}, {"exit_code": 7}]
    others = [(update.state, update.check_status) for update in task.updates if not update.reason]
    states = "TASK_STARTING", "TASK_RUNNING", "TASK_KILLING", "TASK_KILLED"
    assert others == [(state, {"type": "COMMAND", "command": {}}) for state in states]
    assert {update.healthy for update in task.updates} == {None}


def test_a_check_and_a_health_check_each_keep_the_others_last_word(plain):
    fields = {"health_check": health("test -e go", grace_period_seconds=600), "check": check("test -e stop")}
    task = plain.start(IDLE, **fields)
    assert wait_for_result(task, "command", exit_code=1).healthy is None
    (task.sandbox / "go").touch()
    healthy = heard(task, lambda update: update.healthy)
    assert (healthy.reason, healthy.check_status["command"]) == (HEALTH_REASON, {"exit_code": 1})
    (task.sandbox / "stop").touch()
    changed = wait_for_result(task, "command", exit_code=0)
    assert (changed.reason, changed.healthy) == (CHECK_REASON, True)


def test_no_check_is_reported_after_task_killing(plain):
    script = "trap 'touch stopping' TERM; echo ready; while :; do sleep 0.1; done"
    fields = {"health_check": health("test ! -e stopping"), "check": check("test ! -e stopping")}
    task = plain.start(script, kill_policy={"grace_period": duration(1.5)}, **fields)
    task.wait_for_output("ready")
    heard(task, lambda update: update.healthy), wait_for_result(task, "command", exit_code=0)
    task.kill()
    assert task.until("TASK_KILLED").healthy is None
    assert (task.sandbox / "stopping").exists()
    assert task.states[task.states.index("TASK_KILLING") :] == ["TASK_KILLING", "TASK_KILLED"]


@in_both_roots
def test_http_and_tcp_checks_follow_the_tasks_server(plain, image):
    def start(kind, **more):
        target = {"type": kind.upper(), kind: {"port": (port := next(_ports)), **more}}
        fields = {"health_check": health(**target, interval_seconds=0.3), "check": SOON | target}
        return plain.start(server(port), image, **fields)

    http, tcp = start("http", path="/page"), start("tcp")
    wait_for_result(tcp, "tcp", succeeded=False)
    for task in http, tcp:
        heard(task, lambda update: update.healthy is False)
        (task.sandbox / "go").touch()
    for task in http, tcp:
        heard(task, lambda update: update.healthy)
    wait_for_result(http, "http", status_code=200), wait_for_result(tcp, "tcp", succeeded=True)
    (http.sandbox / "site/page").unlink()
    wait_for_result(http, "http", status_code=404)
    eventually(lambda: verdicts(http)[-1] is False, "a 404 to be unhealthy")
    assert results(http, "http") == [{"status_code": 200}, {"status_code": 404}]
    assert results(tcp, "tcp") == [{"succeeded": False}, {"succeeded": True}]


def test_an_http_check_follows_a_redirection(plain):
    # The server redirects a folder's name to the same with a slash.
    target = {"type": "HTTP", "http": {"port": (port := next(_ports)), "path": "/folder"}}
    script = f"touch go; mkdir -p site/folder; echo hello >site/folder/index.html; {server(port)}"
    task = plain.start(script, check=SOON | target)
    assert eventually(lambda: results(task, "http"), "a result") == [{"status_code": 200}]


def test_checks_go_on_after_a_restart_of_the_agent(plain):
    task = plain.start(
        IDLE, "plain", health_check=health("test ! -e $MESOS_SANDBOX/ill", consecutive_failures=2)
    )
    heard(task, lambda update: update.healthy)
    plain.cluster.restart_agent()
    (task.sandbox / "ill").touch()
    assert task.until("TASK_KILLED").healthy is False
    assert verdicts(task) == [True, False, False]
