"""Every page of the observer in Chromium, with tasks on a real Mesos master and two agents. The GPUs are simulated.

With SCREENSHOTS=FOLDER, each page is also saved there at both widths.
"""

import pwd
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import eventually
from support.cluster import MASTER, Fleet
from support.images import put
from support.ledger import ledger_of
from support.observer import DESKTOP, Observer, chromium, fits, link, visit

pytestmark = pytest.mark.timeout(400)

PIPELINE = r'''
name = "pipeline"
gpus = 2
order = [["fetch", "train"]]
logs = {max_size = "200k", backups = 9}
[[processes]]
name = "fetch"
command = "[ -e tried ] || { touch tried; echo '<b>reset</b>' >&2; exit 7; }"
max_failures = 2
min_duration = "1s"
[[processes]]
name = "train"
command = """mkdir out; echo '<script>alert(1)</script>' > out/report.html; ln -s /etc/passwd out/away
seq -f 'line %g of the log' 40000; printf '10%%\\r99%%\\r\\033[32mgreen\\033[0m\\n'
until [ -e go ]; do sleep 0.2; done; printf 'half'; sleep 2; echo ' and whole'; sleep 999"""
'''


@pytest.fixture(scope="module")
def fleet(boot_for_module, agent_images):
    fleet = Fleet(boot_for_module("--cgroup-v1", gpus=4, nvlinks=[[0, 1, 4]]), agent_images)
    fleet.host.configure('gpu.health.sample_interval = "500ms"')
    fleet.host.sh("for gpu in 0 1 2 3; do gpuexec-sim load $gpu 75 500m; done")
    fleet.master = fleet.spawn_master("master")
    attributes = fleet.host.output("gpuexec", "gpus", "--mesos-attributes").strip()
    fleet.start_agent("a", attributes=attributes), fleet.start_agent("b", attributes=attributes)
    return fleet


def submit(fleet, agent, user, *words):
    sudo = dict.fromkeys(("SUDO_UID", "SUDO_GID"), str(pwd.getpwnam(user).pw_uid))
    result = fleet.submit("-d", f"--constraint=hostname=agent-{agent}", *words, env=sudo)
    assert result.returncode == 0, result.stderr
    return eventually(
        lambda: [t for t in fleet.host.json("ps") if result.stdout.strip() in t["mesos_task_id"]]
    )[0]


@pytest.fixture(scope="module")
def pipeline(fleet):
    return submit(fleet, "a", "daemon", put(fleet.folder, "pipeline.toml", PIPELINE))


@pytest.fixture(scope="module")
def observer(fleet):
    yield (observer := Observer(fleet.host, "--master", MASTER, "--allow-host=agent-a"))
    assert not observer.close()


@pytest.fixture(scope="module")
def browser(fleet):
    with chromium(fleet.host) as browser:
        yield browser


@pytest.fixture
def page(browser, observer):
    with visit(browser, observer.link, viewport=DESKTOP) as page:
        yield page


def test_an_empty_host_says_what_to_do(page):
    expect(page.get_by_role("article", name="GPU 3")).to_contain_text("free")
    expect(page.locator("main")).to_contain_text("Nothing is running")
    expect(page.locator(".findings")).to_contain_text("4 healthy")
    expect(page.locator(".matrix")).to_contain_text("NV4")
    # No task samples it, so the observer does.
    expect(page.get_by_role("article", name="GPU 3")).to_contain_text("75%")
    fits(page, "empty")
    for name, words in {"Tasks": "No task has run here yet", "Usage": "No task ran in this period"}.items():
        link(page, name).click()
        expect(page.locator("main")).to_contain_text(words)


def test_a_task_by_its_mesos_id_and_a_failed_runs_log(page, observer, pipeline):
    page.goto(f"{observer.origin}/task/{pipeline['mesos_task_id']}")
    expect(page.locator("h1")).to_contain_text("pipeline")
    expect(page.locator("gx-chart canvas")).to_have_count(4)
    page.get_by_role("img", name="GPU utilisation over time").hover()
    expect(page.locator(".tip:visible")).to_contain_text("GPU 1 75%")
    expect(page.get_by_role("link", name="train, run 0: running")).to_be_visible()
    fits(page, "task")
    page.get_by_role("link", name="fetch, run 0: exited with status 7").click()
    expect(page.locator(".log")).to_have_text("<b>reset</b>", use_inner_text=True)
    page.get_by_label("Run", exact=True).select_option("1")
    expect(page).to_have_url(re.compile("run=1"))
    expect(page.locator(".log")).not_to_contain_text("reset")
    page.goto(f"{observer.origin}/task/nothing")
    expect(page.locator("main")).to_contain_text("This host knows no such task")


def test_a_rotated_log_is_followed_searched_and_downloaded(page, observer, pipeline):
    page.goto(f"{observer.origin}/task/{pipeline['id']}/logs?process=train")
    last = page.locator(".log > div > div").last
    expect(last).to_have_text("green")
    Path(pipeline["folder"], "sandbox/go").touch()
    expect(last).to_have_text("half and whole")
    expect(last).to_be_in_viewport()
    fits(page, "log")
    page.keyboard.press("/"), page.keyboard.type("LINE 123")
    expect(page.locator(".log a")).to_have_count(100)
    page.get_by_role("button", name="Find more").click()
    expect(page.locator(".log a")).to_have_count(111)
    fits(page, "search")
    link(page, "line 1234 of the log").click()
    page.wait_for_url(re.compile("at=")), page.reload()
    expect(page.locator(".chosen")).to_have_text("line 1234 of the log")
    expect(page.locator(".chosen")).to_be_in_viewport()
    for button, times in ("Later lines", 3), ("Earlier lines", 2):
        for _ in range(times):
            before = page.locator(".log").inner_text()
            page.get_by_role("button", name=button).click()
            eventually(lambda before=before: page.locator(".log").inner_text() != before)
        numbers = list(map(int, re.findall(r"line (\d+) of", page.locator(".log").inner_text())))
        assert numbers == list(range(numbers[0], numbers[-1] + 1)) and len(numbers) < 8000
    page.get_by_role("button", name="Follow").click()
    expect(last).to_have_text("half and whole")
    with page.expect_download() as download:
        link(page, "Download").click()
    assert (
        Path(download.value.path())
        .read_text()
        .startswith("".join(f"line {n} of the log\n" for n in range(1, 40001)))
    )


def test_files(page, observer, pipeline):
    page.goto(f"{observer.origin}/task/{pipeline['id']}/files")
    link(page, "out").click()
    expect(page.locator("main")).to_contain_text("away → /etc/passwd (not in the sandbox)")
    fits(page, "files")
    link(page, "report.html").click()
    expect(page.locator("pre")).to_have_text("<script>alert(1)</script>")
    fits(page, "file")
    page.go_back()
    expect(link(page, "report.html")).to_be_visible()


def test_a_fault_appears_live_and_is_found_again_by_keyboard(page, fleet, pipeline):
    doomed = submit(fleet, "b", "nobody", "--gpus=2", "--name=doomed", "--", "sleep", "999")
    page.evaluate("window.isSamePage = true")
    expect(card := page.get_by_role("article", name="GPU 2")).to_contain_text("doomed · nobody")
    fleet.host.sh("gpuexec-sim xid 2 79")
    expect(card).to_contain_text("quarantined")
    expect(page.get_by_role("alert")).to_contain_text("gpuexec gpus clear")
    expect(page.locator(".findings")).to_contain_text("XID 79")
    expect(page.get_by_role("article", name="GPU 3")).to_contain_text("free")
    fits(page, "host")
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()
    fits(page, "tasks")
    page.keyboard.type(f"nobody gpu_fault {doomed['id']}")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.press("Enter"), page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("The hardware was at fault, not the task: XID 79")
    fits(page, "failed")
    assert page.evaluate("window.isSamePage")
    [entry] = ledger_of(fleet.host, id=doomed["id"])
    assert entry["owner"] == {"user": "nobody", "role": "*", "framework": "gpuexec submit", "labels": {}}


def test_usage_and_the_theme(page, pipeline):
    link(page, "Usage").click()
    expect(page.get_by_role("row", name="daemon")).to_contain_text("75%")
    link(page, "Name").click()
    expect(page.get_by_role("row", name="pipeline")).to_be_visible()
    page.get_by_role("button", name="light and dark").click(), page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    expect(page.locator("gx-chart canvas")).to_be_visible()
    fits(page, "usage")
    with page.expect_download() as download:
        link(page, "CSV").click()
    assert re.match(
        r"name,tasks,gpu_hours_held.*\npipeline,1,0\.\d+", Path(download.value.path()).read_text()
    )


def test_the_cluster_leads_to_an_agents_observer_and_outlasts_its_master(page, fleet, observer, pipeline):
    link(page, "Cluster").click()
    expect(agent := page.get_by_role("article", name="agent-a")).to_contain_text("0 of 2 free")
    expect(agent).to_contain_text("pipeline · daemon")
    fits(page, "cluster")
    link(agent, "pipeline").click()
    expect(page.locator("h1")).to_have_text("This page needs its token")
    fits(page, "locked")
    page.get_by_label("Token").fill(observer.token), page.keyboard.press("Enter")
    expect(page.locator("h1")).to_contain_text("pipeline")
    assert page.url == f"http://agent-a:{observer.port}/task/{pipeline['mesos_task_id']}"
    link(page, "Cluster").click()
    fleet.master.kill()
    expect(page.get_by_role("alert")).to_contain_text(f"Cannot reach Mesos at {MASTER}")
    expect(agent).to_be_visible()
    fits(page, "no-master")


def test_a_page_waits_for_an_observer_that_is_restarted(browser, fleet, pipeline):
    first = Observer(fleet.host, "--no-auth")
    with visit(browser, f"{first.origin}/cluster") as page:
        expect(page.locator("main")).to_contain_text("No master is set")
        first.close()
        expect(page.locator("#live")).to_have_text("Reconnecting…")
        second = Observer(fleet.host, "--no-auth", f"--listen={first.port}")
        expect(page.locator("#live")).to_have_text("Live")
    second.close()
    assert fleet.host.json("ps", pipeline["id"])[0]["state"] == "running"
