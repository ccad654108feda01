"""The observer beside a team's scheduler, on one box and on real Mesos, in Chromium. The GPUs are simulated."""

import json
import re
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from support import eventually
from support.ledger import checked_metrics
from support.observer import DESKTOP, Observer, chromium, fits, link, stat, visit

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def opened(team):
    """Starts an observer as some user, and opens its queue."""
    with ExitStack() as stack:
        browser = stack.enter_context(chromium(team.host))

        def open_queue(user=team.host, **options):
            stack.callback((observer := Observer(user, **options)).close)
            link = f"{observer.origin}/queue?token={observer.token}"
            (page := stack.enter_context(visit(browser, link, viewport=DESKTOP))).observer = observer
            return page

        yield open_queue


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def test_who_runs_who_waits_and_why_and_who_may_look(team, opened):
    train = team.held(team.ann, "train", "--gpus=3", "--deadline=1h", "--label=project=atlas")
    team.wait_for_starts(1)
    team.held(team.ann, "second", "--gpus=2")
    team.held(team.ann, "eval", "--gpus=1", "--after=train")
    team.held(team.bob, "big", "--gpus=4")
    team.wait_for_reason("big", "room is kept for it")
    page = opened()
    expect(card(page, "Running").get_by_role("row", name="train")).to_contain_text("ends by")
    waiting = card(page, "Waiting").locator("tbody tr")
    expect(waiting).to_have_text([re.compile(f"^{start}") for start in ("1big", "2second", "heldeval")])
    expect(waiting.locator(".why")).to_have_text([row["why"] for row in team.waiting().values()])
    expect(stat(page, "Jobs waiting")).to_have_text("Jobs waiting3for 7 GPUs")
    expect(card(page, "Fair share").locator("tbody tr")).to_have_text(["2001100%332", "20020%041"])
    fits(page, "queue")
    series = checked_metrics(page.observer.get("/metrics").body.decode())

    def total(name, state=None):
        return sum(
            n
            for key, n in series.items()
            if key.startswith(f"gpuexec_queue_{name}{{") and (state or "") in key
        )

    assert [total("jobs", f'"{state}"') for state in ("running", "waiting", "held_back")] == [1, 2, 1]
    assert total("gpus", '"waiting"') == 6 and 0 < total("median_wait_seconds") < total(
        "longest_wait_seconds"
    )
    link(page, "train").click()
    expect(page.locator("main")).to_contain_text("project=atlas")

    bobs = opened(team.bob)
    expect(card(bobs, "Running")).to_contain_text("train")
    expect(bobs.locator("tbody a[href^='/job/']")).to_have_text(["big"])
    expect(card(bobs, "Fair share").get_by_role("row", name="2001")).to_contain_text("not known")
    assert b"atlas" not in bobs.observer.get("/api/queue").body
    bobs.goto(f"{bobs.observer.origin}/job/{train}")
    expect(bobs.locator("main")).to_contain_text("no such job that this observer may see")

    link(page, "Queue").click()
    expect(waiting).to_have_count(3)
    [pid] = [pid for pid, line in team.host.processes().items() if "gpuexec scheduler" in line]
    team.host.sh(f"kill -STOP {pid}")
    expect(page.locator(".notices")).to_contain_text("The scheduler is slow to answer")
    assert checked_metrics(page.observer.get("/metrics").body.decode())["gpuexec_queue_up"] == 0
    team.kill()
    expect(page.get_by_role("alert")).to_contain_text("systemctl start gpuexec-scheduler")
    expect(page.locator(".stale")).to_contain_text("train")
    series = checked_metrics(page.observer.get("/metrics").body.decode())
    assert series["gpuexec_queue_up"] == 0 and not any("queue_jobs" in key for key in series)
    fits(page, "no-scheduler")


def test_a_jobs_instances_lead_to_the_task_of_each_attempt(team, opened):
    script = "echo lr is $GPUEXEC_PARAM_LR; [ $GPUEXEC_PARAM_LR = 0.1 ] || [ -e /w/tried ] || { touch /w/tried; echo diverged; exit 3; }"
    script += "; head -c 2m /dev/zero > $GPUEXEC_OUTPUT/model"
    job = team.detach(team.ann, "sweep", script, "--gpus=1", "--param=lr=0.1,0.01", "--retries=1")
    assert team.succeed(job)
    page = opened()
    expect(card(page, "Ended last").get_by_role("row", name="sweep")).to_contain_text(
        re.compile(r"4(\.\d)? MiB")
    )
    link(page, "sweep").click()
    expect(page.locator("h1")).to_have_text("sweepfinished")
    expect(page.locator("tbody .tag")).to_have_text(["lr=0.1", "lr=0.01"])
    expect(retried := page.get_by_role("row", name="lr=0.01")).to_contain_text(
        re.compile("1 · failed.*2 · finished")
    )
    fits(page, "job")
    link(retried, "attempt 1").click()
    expect(page.locator("h1")).to_contain_text("failed (3)")
    link(page, "Logs").click()
    expect(page.locator(".log > div > div")).to_have_text(["lr is 0.01", "diverged"])
    link(page, "Overview").click(), link(page, job).click()
    expect(page.locator("h1")).to_have_text("sweepfinished")


def test_usage_covers_the_jobs_that_ran_elsewhere(team, opened, folder):
    assert team.succeed(team.detach(team.cy, "far", "sleep 1", "--gpus=2"))
    # With a state folder of its own, the observer knows no task, as on a machine that only has the scheduler.
    page = opened(env={"GPUEXEC_STATE_DIR": str(folder / "state")})
    assert page.observer.api("/tasks")["known"] == 0
    page.goto(f"{page.observer.origin}/usage?by=name")
    expect(page.locator(".heading")).to_contain_text("wherever its scheduler's jobs ran")
    expect(link(page, "far")).to_be_visible()
    team.kill()
    page.reload()
    expect(page.locator(".notices")).to_contain_text("The scheduler's jobs may not all be counted")
    expect(page.locator("main")).to_contain_text("No task could be counted")
    assert page.request.get(f"{page.observer.origin}/usage.csv").status == 503


def test_the_pages_data_is_that_of_the_commands_on_a_busy_host_with_faults(team, opened, rootfs):
    host = team.host
    team.configure('gpu.health.sample_interval = "200ms"')
    host.run(rootfs, "exec probe allocate 200", "-m", "32m", "--gpus=1")
    host.run(rootfs, "kill -SEGV $$", "--gpus=1")
    host.run(rootfs, "seq 9999 > $GPUEXEC_OUTPUT/kept", "--gpus=2")
    team.held(team.ann, "train", "--gpus=2", "--deadline=1h"), team.wait_for_starts(1)
    doomed = host.start(rootfs, "--gpus=device=3")
    host.sh("gpuexec-sim xid 3 79"), doomed.wait()
    local = host.start(rootfs, "--gpus=device=2")
    waiter = host.spawn("gpuexec", "run", "--wait=10m", "--name=waiter", "--gpus=device=2", "--", "true")
    team.held(team.bob, "big", "--gpus=3"), team.held(team.bob, "later", "--after=big")
    eventually(lambda: "waiting" in [task["state"] for task in host.json("ps")])
    until = f"{host.output('date', '-Iseconds').strip()}"
    observer = opened().observer

    def same(ours, theirs):
        """Both are asked again until they agree, because either may be a moment behind."""
        try:
            eventually(lambda: ours() == theirs())
        except AssertionError:
            assert ours() == theirs()

    def only(keys, entries):
        return [{key: entry[key] for key in keys} for entry in entries]

    gpus = host.json("gpus")["gpus"]
    assert [bool(gpu["fault"]) for gpu in gpus] == [False, False, False, True] and all(
        g["holder"] for g in gpus[:3]
    )
    same(lambda: only(gpus[0], observer.api("/host")["gpus"]), lambda: host.json("gpus")["gpus"])

    def by_id(entries):
        keys = (
            "name",
            "mesos_task_id",
            "state",
            "cause",
            "exit_code",
            "message",
            "gpus",
            "created",
            "size",
            "missing",
        )
        return {entry["id"]: only(keys, [entry]) for entry in entries}

    same(lambda: by_id(observer.api("/tasks")["tasks"]), lambda: by_id(host.json("ps", "--all")))
    table = {line.split()[0]: line for line in host.output("gpuexec", "ps", "--all").splitlines()}
    assert all(f"  {task['status']}  " in table[task["id"]] for task in observer.api("/tasks")["tasks"])
    causes = {task["cause"] for task in host.json("ps", "--all")}
    assert causes >= {"oom", "gpu_fault", "task", None}

    # The times that are expected move with the clock.
    keys = host.json("queue")[0].keys() - {"starts", "ends"}
    assert len(host.json("queue")) == 3
    same(lambda: only(keys, observer.api("/queue")["value"]["rows"]), lambda: only(keys, host.json("queue")))

    for by in "user", "name":
        flags = "--since=2020-01-01", f"--until={until}", f"--by={by}"
        theirs = json.loads(host.output("gpuexec", "usage", "--json", *flags))
        ours = observer.api("/usage", since="2020-01-01", until=until, by=by)["rows"]
        # The hours of a task that still runs are shared out by its mean use so far.
        assert {row[by]: row for row in ours} == {row[by]: pytest.approx(row, abs=1e-4) for row in theirs}
        assert len(theirs) > 1
    waiter.terminate(), waiter.wait(), local.communicate("\n")
    host.sh("gpuexec-sim heal 3; gpuexec gpus clear")
