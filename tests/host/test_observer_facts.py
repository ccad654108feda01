"""What the observer says of a host's GPUs, tasks and hours, in Chromium. The GPUs are simulated."""

import os
import re
import signal
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import pytest
from playwright.sync_api import expect
from support import eventually
from support.host import STATE
from support.ledger import checked_metrics
from support.observer import DESKTOP, PHONE, Observer, chromium, fits, link, stat, visit

from executor.job.owner import Owner
from executor.simulator.scenario import uuid_of
from executor.state import ledger
from executor.state.ledger import Entry, Ledger
from executor.state.usage import GpuUse, Use

pytestmark = pytest.mark.timeout(300)

QUICK = 'gpu.health.sample_interval = "200ms"\n'
TOKYO = timezone(timedelta(hours=9))
LONG_NAME = "pretrain-llama-70b-mixture-of-experts-lr3e-4-warmup2000-seed17"


@pytest.fixture(scope="module")
def site(boot_for_module):
    return boot_for_module(gpus=6)


@pytest.fixture
def host(site):
    site.configure(QUICK)
    yield site
    site.configure("")
    if live := [task["id"] for task in site.json("ps")]:
        site.gpuexec("kill", *live)
    site.sh(f"rm -rf {STATE}/ledger")
    site.sh(
        "for gpu in 0 1 2 3 4 5; do gpuexec-sim heal $gpu; gpuexec-sim load $gpu 0 0; done; gpuexec gpus clear"
    )


@pytest.fixture(scope="module")
def browser(site):
    with chromium(site) as browser:
        yield browser


@pytest.fixture
def opened(browser, host):
    """Starts an observer, and opens a page of it. Each test has its own, which knows nothing of the others."""

    @contextmanager
    def open_page(path="/", **options):
        observer = Observer(host)
        with visit(browser, observer.link, viewport=DESKTOP, **options) as page:
            page.observer = observer
            page.goto(observer.origin + path)
            yield page
        page.complaints = observer.close()

    return open_page


def gpu(page, number):
    return page.get_by_role("article", name=f"GPU {number}")


def state_in_metrics(observer, number):
    series = checked_metrics(observer.get("/metrics").body.decode())
    ours = f'gpuexec_gpu_state{{gpu="{uuid_of(number)}"'
    [state] = [key.split('"')[-2] for key, is_on in series.items() if is_on and key.startswith(ours)]
    return state


def record(host, name, user, day, *, busy=None, hour=12):
    """Adds to the ledger a task that held one GPU for an hour of that day of March 2025, in Tokyo."""
    began = datetime(2025, 3, day, hour, tzinfo=TOKYO).timestamp()
    use = Use(3600, gpus=[GpuUse(uuid_of(0), busy)])
    times = {"created": began, "started": began, "ended": began + 3600}
    entry = Entry(
        id=os.urandom(6).hex(),
        name=name,
        owner=Owner(user),
        state="finished",
        cause="task",
        usage=use,
        **times,
    )
    Ledger(str(host.path(STATE))).add(entry)


def names(page):
    return page.locator("tbody a.name")


def test_a_fault_names_the_task_that_it_hit_and_no_other(opened, host, rootfs):
    argv = "gpuexec", "run", "--name=trainer", "--gpus=device=0,1", "--", "sleep", "999"
    task = host.spawn(*argv, env={"SUDO_USER": "ana"})
    with opened() as page:
        expect(gpu(page, 1)).to_contain_text("trainer · ana")
        host.sh("gpuexec-sim xid 1 79"), task.wait()
        expect(alert := page.get_by_role("alert").filter(has_text="GPU 1")).to_contain_text(
            "under trainer · ana"
        )
        # The task's other GPU fails later, when it is free.
        host.sh("gpuexec-sim lose 0")
        expect(later := page.get_by_role("alert").filter(has_text="GPU 0")).to_contain_text("fallen off")
        expect(later).not_to_contain_text("trainer")
        assert "6 healthy" not in page.locator("main").inner_text()
        fits(page, "fault")
        link(alert, "trainer").click()
        expect(page.locator("main")).to_contain_text("A GPU failed")


@pytest.mark.parametrize("config", ["", 'gpu.nvml_timeout = "3s"'])
def test_a_free_gpu_that_stops_answering_is_not_called_healthy(opened, host, config):
    host.configure(config)
    with opened() as page:
        expect(stat(page, "Faulty")).to_contain_text("every GPU is healthy")
        # Only the observer may find the fault, so `doctor` must have had its look first.
        expect(page.locator(".findings")).to_contain_text("6 healthy")
        host.sh("gpuexec-sim hang 2")
        if not config:
            expect(page.locator(".notices")).to_contain_text("The driver is slow to answer")
            expect(stat(page, "Faulty")).to_contain_text("not known")
        expect(page.get_by_role("alert")).to_contain_text("GPU 2 is out of use")
        assert [state_in_metrics(page.observer, number) for number in (2, 3)] == ["quarantined", "free"]


def test_a_scrape_alone_finds_a_free_gpu_that_has_stopped_answering(host):
    host.configure('gpu.nvml_timeout = "3s"')
    observer = Observer(host)
    eventually(lambda: "gpuexec_gpu_state{" in observer.get("/metrics").body.decode())
    host.sh("gpuexec-sim hang 2")
    # Nothing asks the observer meanwhile, as between two scrapes.
    eventually(lambda: list(host.path(f"{STATE}/quarantine").glob("*.json")), "the quarantine", 90)
    assert state_in_metrics(observer, 2) == "quarantined"
    observer.close()


def test_gpus_are_counted_one_by_one(opened, host):
    host.configure(QUICK + 'gpu.idle.after = "1s"\ngpu.leasable = ["0", "1", "2", "3", "4"]')
    host.sh("for gpu in 0 1 3; do gpuexec-sim load $gpu 90 500m; done")
    host.output("gpuexec", "run", "-d", "--gpus=device=0,1,2,3", "--", "sleep", "999")
    with opened() as page:
        expect(gpu(page, 2).locator(".pill")).to_contain_text("idle")
        expect(stat(page, "Held but idle")).to_have_text("Held but idle1GPU 2")
        expect(page.locator(".gpu .pill")).to_have_text(
            ["held", "held", re.compile("idle"), "held", "free", "not leasable"]
        )
        expect(stat(page, "GPUs held")).to_have_text("GPUs held4 / 61 free, 1 not leasable")
        assert state_in_metrics(page.observer, 5) == "not_leasable"
        fits(page, "idle")


def test_shares_drains_and_foreign_processes(opened, host, rootfs):
    for name, share, size, percent in ("notebook", "8g", "2g", 10), ("serving", "24g", "20g", 60):
        flags = f"--image={rootfs}", f"--name={name}", f"--gpu-memory={share}", "--gpus=device=0"
        host.output("gpuexec", "run", "-d", *flags, "--", "allocate", size, f"busy={percent}", "hold")
    host.output("gpuexec", "run", "-d", "--name=last", "--gpus=device=1", "--", "sleep", "999")
    host.output("gpuexec", "gpus", "drain", "1", "2", "--reason=<b>new fan</b>")
    with opened() as page:
        expect(gpu(page, 3)).to_contain_text("free")
        pid = host.occupy_gpu(3, "30g", name="mining", uid=65534)
        states = ["shared", "held", "drained", "occupied", "free", "free"]
        expect(page.locator(".gpu .pill")).to_have_text(states)
        parts = gpu(page, 0).locator(".share")
        expect(parts.filter(has_text="notebook")).to_contain_text(re.compile(r"2(\.\d)? GiB of 8 GiB · 10%"))
        expect(parts.filter(has_text="serving")).to_contain_text(re.compile(r"20(\.\d)? GiB of 24 GiB · 60%"))
        expect(gpu(page, 0)).to_contain_text(re.compile(r"8 GiB left to share70%22(\.\d)? GiB of 40 GiB"))
        expect(gpu(page, 1)).to_contain_text(re.compile("last.*Draining: <b>new fan</b>"))
        expect(gpu(page, 2)).to_contain_text("Drained: <b>new fan</b>")
        expect(gpu(page, 3)).to_contain_text(f"mining · nobody · pid {pid} · 30 GiB")
        expect(
            page.get_by_role("row", name="notebook").get_by_role("cell", name="0.2", exact=True)
        ).to_be_visible()
        expect(page.locator(".matrix th")).to_have_text([*"012345"] * 2)
        assert [state_in_metrics(page.observer, number) for number in range(6)] == states
        assert [entry["state"] for entry in host.json("gpus")["gpus"]] == states
        fits(page, "shares")
        host.vacate_gpu(3)
        expect(gpu(page, 3)).to_contain_text("free")


def test_an_ended_task_shows_the_size_of_what_it_keeps(opened, host, rootfs):
    host.says(rootfs, "head -c 3m /dev/zero > $GPUEXEC_OUTPUT/model", "--name=keeper")
    with opened("/tasks?q=keeper") as page:
        expect(page.get_by_role("row", name="keeper")).to_contain_text(re.compile(r"3(\.\d)? MiB"))
        link(page, "keeper").click()
        expect(page.locator("dl")).to_contain_text(re.compile(r"Keeps3(\.\d)? MiB"))


def test_the_use_of_a_task_whose_supervisor_is_silent_is_not_known(opened, host, rootfs):
    host.sh("gpuexec-sim load 0 90 500m")
    task = host.start(rootfs, "--gpus=device=0", "--name=frozen")
    with opened() as page:
        expect(row := page.get_by_role("row", name="frozen")).to_contain_text("90%")
        task.send_signal(signal.SIGSTOP)
        expect(row).not_to_contain_text("%")
        expect(gpu(page, 0).locator(".figures strong")).to_have_text("\u2013")
        expect(stat(page, "Held but idle")).to_contain_text("1 not measured")
        task.send_signal(signal.SIGCONT), task.communicate("\n")


def test_an_error_in_the_config_is_shown_above_the_gpus(opened, host, rootfs):
    task = host.start(rootfs, "--gpus=device=0", "--name=survivor")
    host.configure("gpu.no_such_key = 1")
    with opened() as page:
        expect(alert := page.get_by_role("alert")).to_contain_text("no_such_key")
        expect(gpu(page, 0)).to_contain_text("survivor")
        expect(page.locator(".gpu .pill")).to_have_text(["held", *["unknown"] * 5])
        assert alert.bounding_box()["y"] < gpu(page, 0).bounding_box()["y"]
        assert checked_metrics(page.observer.get("/metrics").body.decode())["gpuexec_config_valid"] == 0
        fits(page, "config")
        host.configure("")
        expect(gpu(page, 1)).to_contain_text("free")
        expect(alert).to_have_count(0)
    assert "no_such_key" in page.complaints
    task.communicate("\n")


def test_tasks_are_found_by_label_by_how_they_ended_and_by_day(opened, host, rootfs):
    labels = [f"--label=filler{n}={'x' * 100}" for n in range(4)]
    host.run(rootfs, ":", "--name=labelled", *labels, "--label=team=Vision")
    host.run(rootfs, ":", "--name=nearly", "--label=team=Vision2")
    host.run(rootfs, "exec probe allocate 200", "--name=hungry", "-m", "32m")
    host.run(rootfs, "kill -SEGV $$", "--name=crashed")
    for name, day, hour in ("eve", 1, 22), ("dawn", 2, 1), ("dusk", 2, 22), ("next", 3, 1):
        record(host, name, "dee", day, hour=hour)
    with opened("/tasks", timezone_id="Asia/Tokyo") as page:
        found = {"team=vision": ["nearly", "labelled"], "out of memory": ["hungry"], "sigsegv": ["crashed"]}
        for words, wanted in found.items():
            page.get_by_role("searchbox").fill(words)
            expect(names(page)).to_have_text(wanted)
        expect(page.get_by_role("row", name="crashed")).to_contain_text("failed (139, SIGSEGV)")
        page.get_by_role("searchbox").fill("")
        page.get_by_label("From").fill("2025-03-02"), page.get_by_label("To", exact=True).fill("2025-03-02")
        expect(names(page)).to_have_text(["dusk", "dawn"])
        page.reload()
        expect(names(page)).to_have_text(["dusk", "dawn"])
        fits(page, "days")
        page.goto(f"{page.observer.origin}/task/labelled")
        link(page, "team=Vision").click()
        expect(names(page)).to_have_text(["labelled"])


def test_a_day_is_found_however_long_the_ledger_has_grown_since(opened, host, monkeypatch):
    monkeypatch.setattr(ledger, "FILE_BYTES", 1)
    for day in range(1, 10):
        record(host, f"day-{day}", "dee", day)
    with opened("/tasks", timezone_id="Asia/Tokyo") as page:
        expect(page.locator(".notices")).to_contain_text("Older tasks are not searched")
        expect(link(page, "day-2")).to_have_count(0)
        page.get_by_label("From").fill("2025-03-02"), page.get_by_label("To", exact=True).fill("2025-03-02")
        expect(names(page)).to_have_text(["day-2"])
        link(page, "day-2").click()
        expect(page.locator("h1")).to_contain_text("day-2")


def test_usage_for_any_days_with_its_unmeasured_hours_and_exact_links(opened, host):
    (
        record(host, "half", "al", 10, busy=1800),
        record(host, "blind", "al", 11),
        record(host, "other", "alan", 11),
    )
    record(host, "al", "bea", 11, busy=3600), record(host, "outside", "al", 13, busy=3600)
    with opened("/usage", timezone_id="Asia/Tokyo") as page:
        page.get_by_label("From").fill("2025-03-10"), page.get_by_label("To", exact=True).fill("2025-03-12")
        expect(stat(page, "GPU-hours held")).to_have_text("GPU-hours held4by 4 tasks")
        expect(stat(page, "Held but not used")).to_have_text("Held but not used0.5and 2 not measured")
        row = page.get_by_role("row").filter(has=link(page, "al"))
        held, measured, used = (
            row.locator(bar).bounding_box()["width"] for bar in (".hours", ".measured", ".used")
        )
        assert (round(measured / held, 2), round(used / held, 2)) == (0.5, 0.25)
        drawn = page.locator("gx-chart").evaluate("(chart) => chart.given.spec.series")
        totals = {series["label"]: sum(series.get("part") or series["values"]) for series in drawn}
        assert totals == {"Not measured": 2, "Not used": 0.5, "Used": 1.5}
        fits(page, "hours")
        page.get_by_label("From").fill("2025-03-20")
        expect(page.locator("main")).to_contain_text("The period ends before it begins")
        page.get_by_label("From").fill("2025-03-10")
        link(page, "al").click()
        expect(names(page)).to_have_text(["blind", "half"])


def test_signing_in_leads_to_the_shared_view_and_a_wrong_token_is_told(browser, host):
    observer = Observer(host)
    with visit(
        browser, shared := f"{observer.origin}/tasks?q=a+b%26c&state=failed", viewport=DESKTOP
    ) as page:
        expect(page.get_by_role("alert")).to_have_count(0)
        page.get_by_label("Token").fill("wrong"), page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("That is not this observer's token")
        assert page.url == shared
        fits(page, "wrong-token")
        page.get_by_label("Token").fill(observer.token), page.keyboard.press("Enter")
        expect(page.get_by_role("searchbox")).to_have_value("a b&c")
        expect(page.get_by_role("link", name="Failed")).to_have_attribute("aria-current", "true")
    observer.close()


def test_long_names_can_be_read_on_a_phone(opened, host):
    argv = "run", "-d", f"--name={LONG_NAME}", "--gpus=1", "--", "sleep", "999"
    host.output("gpuexec", *argv, env={"SUDO_USER": "maximiliana.featherstonehaugh"})
    with opened() as page:
        for path in "/", "/tasks", "/usage?by=name", f"/task/{LONG_NAME}":
            page.goto(page.observer.origin + path)
            name = (gpu(page, 0) if path == "/" else page).get_by_text(LONG_NAME).first
            expect(name).to_be_visible()
            fits(page, f"long-{re.sub('[^a-z]', '', path)[:5]}")
            page.set_viewport_size(PHONE)
            assert (box := name.bounding_box())["x"] + box["width"] <= PHONE["width"] and box["width"] > 100


def test_the_keyboards_focus_stays(opened, host, rootfs):
    for number in range(60):
        record(host, f"old-{number}", "keys", 20)
    first = host.start(rootfs, "--name=keys-first", before="seq 20000")
    second = host.start(rootfs, "--name=keys-second")
    with opened("/tasks?q=keys") as page:
        # When the newer task ends, the two rows change places.
        link(page, "keys-first").focus()
        second.communicate("\n")
        expect(names(page).first).to_have_text("keys-first")
        expect(link(page, "keys-first")).to_be_focused()
        link(page, "Older").focus(), page.keyboard.press("Enter")
        expect(page.locator(".pager")).to_contain_text("Page 2 of 2")
        expect(link(page, "Older")).to_be_focused()
        page.goto(f"{page.observer.origin}/task/keys-first/logs")
        (earlier := page.get_by_role("button", name="Earlier lines")).focus(), page.keyboard.press("Enter")
        expect(earlier).to_be_hidden()
        expect(page.get_by_role("region", name="Log")).to_be_focused()
        page.get_by_role("button", name="Follow").focus(), page.keyboard.press("Enter")
        expect(page.locator(".log-status")).to_contain_text("Following")
        expect(page.locator("gx-log :focus")).to_have_count(1)
        link(page, "Files").focus(), page.keyboard.press("Enter")
        expect(link(page, "output")).to_be_visible()
        expect(link(page, "Files")).to_be_focused()
        link(page, "output").focus(), page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("This folder is empty")
        expect(page.locator("main :focus")).to_have_count(1)
    first.communicate("\n")


def test_a_users_own_scheduler_is_neither_started_nor_kept_running(opened, host):
    def schedulers():
        return [line for line in host.processes().values() if "scheduler.server.main" in line]

    with opened("/queue") as page:
        expect(page.locator("main")).to_contain_text("No job runs or waits")
        host.output("gpuexec", "submit", "--name=mine", "--gpus=1", "--param=n=1,2", "--", "true")
        eventually(lambda: not schedulers(), "the scheduler to leave")
        link(page, "mine").click()
        expect(page.locator("tbody .tag")).to_have_text(["n=1", "n=2"])
        assert page.observer.api("/usage", by="name")["rows"][0]["tasks"] == 2 and not schedulers()
        job = host.output("gpuexec", "submit", "-d", "--", "sleep", "999").strip()
        host.kill_scheduler()
        link(page, "Queue").click()
        expect(page.get_by_role("alert")).to_contain_text("not running, and has unfinished jobs")
        assert not schedulers()
        host.gpuexec("kill", job)
