"""The observer's pages of a task's logs, runs and files, in Chromium, with real tasks on a simulated host."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import eventually
from support.images import put
from support.observer import DESKTOP, Observer, chromium, fits, link, visit

pytestmark = pytest.mark.timeout(300)

BARS = """
import sys
from tqdm import tqdm
print("before the bars", file=sys.stderr)
options = dict(mininterval=0, miniters=1, ncols=70, ascii=True, bar_format="{desc} {n}/{total} |{bar}|")
for _ in tqdm(range(20_000), "flat", **options):
    pass
for epoch in tqdm(range(4), "epoch", **options):
    for batch in tqdm(range(3000), "batch", leave=False, **options):
        if batch == 1500 and epoch in (1, 2):
            sys.stdin.readline()
    tqdm.write(f"loss of epoch {epoch}", file=sys.stderr)
print("after the bars", file=sys.stderr)
"""


@pytest.fixture(scope="module")
def host(boot_for_module):
    return boot_for_module()


@pytest.fixture(scope="module")
def observer(host):
    yield (observer := Observer(host))
    assert not observer.close()


@pytest.fixture(scope="module")
def browser(host):
    with chromium(host) as browser:
        yield browser


@pytest.fixture
def page(browser, observer):
    with visit(browser, observer.link, viewport=DESKTOP) as page:
        yield page


def rows(page):
    return page.locator(".log > div > div")


def expect_rows(page, *wanted):
    """Each row must be as wanted, but for the bar itself."""
    expect(rows(page)).to_have_text([re.compile(rf"^{re.escape(row)}( \|[#0-9 ]+\|)? *$") for row in wanted])


def scroll(page, top):
    page.locator(".log").evaluate("(log, top) => log.scrollTop = top", top)


def go_on(task):
    os.write(task.stdin.fileno(), b"\n")


def job_of(folder, name, *processes, **keys):
    return put(folder, f"{name}.json", json.dumps({"name": name, "processes": processes, **keys}))


def test_the_last_lines_come_to_a_reader_who_had_scrolled_up(page, host, observer, rootfs):
    task = host.start(rootfs, "--name=scrolled", before="seq 300", after="read _; echo Traceback; exit 1")
    page.goto(f"{observer.origin}/task/scrolled/logs")
    expect(rows(page).last).to_have_text("ready")
    scroll(page, 0)
    expect(page.get_by_role("button", name="Follow")).to_be_visible()
    task.communicate("\n")
    expect(page.locator("h1")).to_contain_text("failed (1)")
    # The page asks twice more, so a viewer that gave up at the task's end has done so by now.
    for _ in range(2):
        with page.expect_response("**/api/task/scrolled"):
            pass
    scroll(page, 10**6)
    expect(page.locator(".log-status")).to_contain_text("The task has ended")
    assert rows(page).last.inner_text() == "Traceback"
    expect(rows(page).last).to_be_in_viewport()


def test_progress_bars_are_shown_as_a_terminal_would(page, host, observer, folder):
    argv = "gpuexec", "run", "-i", "--name=bars", "--", sys.executable, put(folder, "bars.py", BARS)
    with open(folder / "errors", "w") as errors:
        task = host.spawn(*argv, stdin=-1, stderr=errors)
    eventually(lambda: (folder / "errors").read_text().count("batch 1500/") == 2)
    start = "before the bars", "flat 20000/20000", "loss of epoch 0"
    page.goto(f"{observer.origin}/task/bars/logs?stream=stderr")
    expect_rows(page, *start, "epoch 1/4", "batch 1500/3000")
    go_on(task)
    expect_rows(page, *start, "loss of epoch 1", "epoch 2/4", "batch 1500/3000")
    fits(page, "bars")
    task.communicate("\n")
    whole = *start, *(f"loss of epoch {n}" for n in (1, 2, 3)), "epoch 4/4", "after the bars"
    expect_rows(page, *whole)
    page.reload()
    expect_rows(page, *whole)
    assert (folder / "errors").stat().st_size > 2 << 20


def test_a_search_sees_through_colours(page, host, observer, rootfs):
    host.says(rootfs, r"printf 'a\n\033[1;31mERROR\033[0m: disk \033[33mfull\033[0m\nb\n'", "--name=colours")
    page.goto(f"{observer.origin}/task/colours/logs")
    page.get_by_role("searchbox").fill("error: disk fu")
    expect(page.locator(".log a")).to_have_text("ERROR: disk full")
    expect(page.locator(".log mark")).to_have_text("ERROR: disk fu")
    expect(page.locator(".log mark .ansi1")).to_have_text("ERROR")
    page.get_by_role("searchbox").fill("33m")
    expect(page.get_by_role("status").last).to_contain_text("0 lines")


def test_lines_that_a_rotation_has_taken_are_marked(page, host, observer, rootfs, folder):
    job = put(folder, "job.toml", 'name = "rotated"\nlogs = {max_size = "20k", backups = 1}')
    # The pauses keep the files small, so that there are many, and their inodes are used again.
    flood = "for n in $(seq 40); do seq ${n}00000 ${n}03000; sleep 0.01; done; echo last"
    task = host.start(rootfs, job, before="seq 200", after=f"read _; {flood}; read _")
    page.goto(f"{observer.origin}/task/rotated/logs?q=150")
    link(page, "150").click()
    expect(page.locator(".chosen")).to_have_text("150")
    shared = page.url
    page.goto(f"{observer.origin}/task/rotated/logs")
    expect(rows(page).last).to_have_text("ready")
    scroll(page, 0)
    expect(page.get_by_role("button", name="Follow")).to_be_visible()
    go_on(task)
    while task.stdout.readline() != "last\n":
        pass
    scroll(page, 10**6)
    expect(rows(page).last).to_have_text("last")
    shown = rows(page).all_inner_texts()
    assert shown[200] == "ready" and shown[201].startswith("Lines are missing here"), shown[199:203]
    assert shown[202:] == host.output("gpuexec", "logs", "rotated").splitlines()
    page.goto(shared)
    expect(page.locator(".chosen")).to_contain_text("Lines are missing here")
    fits(page, "gap")
    task.communicate("\n")


def test_a_process_with_600_runs_shows_its_latest_and_crowds_out_no_other(page, host, observer, folder):
    count = "echo >> runs; n=$(wc -l < runs); echo run $((n - 1)); [ $n = 600 ]"
    often = {"name": "often", "command": count, "max_failures": 0, "min_duration": "0s"}
    steady = {"name": "steady", "command": "sleep 999", "ephemeral": True}
    job = job_of(folder, "many", {"name": "once", "command": "true"}, steady, often)
    assert host.gpuexec("run", job, timeout=280).returncode == 0
    page.goto(f"{observer.origin}/task/many")
    expect(lane := page.locator(".lane", has_text="often")).to_contain_text("last 100 of 600 runs")
    labels = [bar.get_attribute("title") for bar in lane.locator(".run").all()]
    assert [int(re.search(r"run (\d+)", label)[1]) for label in labels] == list(range(500, 600))
    assert all("status 1" in label for label in labels[:-1]) and "status 0" in labels[-1]
    lefts = [bar.bounding_box()["x"] for bar in lane.locator(".run").all()]
    assert (
        lefts == sorted(lefts) and lefts[-1] - lefts[0] > lane.locator(".track").bounding_box()["width"] / 2
    )
    expect(page.get_by_role("link", name="once, run 0: exited with status 0")).to_be_visible()
    expect(page.locator(".lane", has_text="once")).to_contain_text("1 run, earlier")
    expect(page.get_by_role("link", name="steady, run 0: stopped")).to_be_visible()
    fits(page, "runs")
    page.goto(f"{observer.origin}/task/many/logs?process=often")
    expect_rows(page, "run 599")
    page.get_by_label("Run", exact=True).select_option("3")
    expect_rows(page, "run 3")


def test_processes_that_a_kill_stops_have_not_failed(page, host, observer, folder):
    slow = {"name": "slow", "command": "trap 'sleep 1.5; exit 3' TERM; touch up; sleep 999 & wait"}
    broken = {"name": "broken", "command": "exit 5", "ephemeral": True}
    host.output(
        "gpuexec",
        "run",
        "-d",
        job_of(folder, "killed", slow, {"name": "quick", "command": "sleep 999"}, broken),
    )
    eventually(Path(host.path(host.json("ps", "killed")[0]["folder"]), "sandbox/up").exists)
    page.goto(f"{observer.origin}/task/killed")
    expect(page.get_by_role("link", name="broken, run 0: exited with status 5")).to_be_visible()
    host.output("gpuexec", "kill", "killed")
    for name in "quick", "slow":
        expect(page.get_by_role("link", name=f"{name}, run 0: stopped")).to_have_class("run")
    expect(page.locator(".run.bad")).to_have_attribute("title", re.compile("^broken"))
    fits(page, "stopped")


def test_each_restart_of_a_command_is_a_run(page, host, observer, rootfs):
    script = "echo >> /runs; echo try; [ $(wc -l < /runs) = 3 ]"
    assert host.run(rootfs, script, "--name=again", "--restart=on-failure:5").returncode == 0
    page.goto(f"{observer.origin}/task/again")
    expect(page.locator("a.run")).to_have_class(["run bad", "run bad", "run done"])
    page.get_by_role("link", name="command, run 2").click()
    expect_rows(page, "try", "try", "try")


def test_the_logs_of_a_failed_task_open_at_the_process_that_failed_it(page, host, observer, folder):
    bystander = {"name": "bystander", "command": "echo innocent; sleep 999"}
    spared = {"name": "spared", "command": "echo harmless >&2; exit 2"}
    culprit = {"name": "culprit", "command": "sleep 0.5; echo guilty >&2; exit 9"}
    job = job_of(folder, "blamed", bystander, spared, culprit, max_failures=2)
    assert "'culprit'" in host.gpuexec("run", job).stderr
    page.goto(f"{observer.origin}/task/blamed")
    link(page, "Logs").click()
    expect(page.get_by_label("Process")).to_have_value("culprit")
    expect_rows(page, "guilty")


def test_the_logs_of_a_task_that_was_run_with_rm_are_not_called_empty(page, host, observer, rootfs):
    host.says(rootfs, "echo said", "--name=removed", "--rm")
    page.goto(f"{observer.origin}/task/removed/logs")
    expect(page.locator(".log-status")).to_contain_text("because of --rm")


def test_links_large_folders_and_braces(page, host, observer, rootfs):
    name = "sweep {lr} 50%/a?b#c"
    script = """cd $MESOS_SANDBOX; mkdir real many many/zzz; echo found > real/file
        ln -s $MESOS_SANDBOX/real whole; cd many; seq 10000 12999 | xargs touch"""
    host.says(rootfs, script, "--name", name)
    answer = page.goto(f"{observer.origin}/task/sweep%20%7Blr%7D%2050%25%2Fa%3Fb%23c/files")
    assert answer.status == 200
    expect(page.locator("h1")).to_contain_text(name)
    link(page, "whole").click(), link(page, "file").click()
    expect(page.locator("pre")).to_have_text("found")
    link(page, "sandbox").click(), link(page, "many").click()
    names = []
    for number in range(1, 8):
        expect(page.get_by_role("navigation", name="Pages of the folder")).to_contain_text(
            f"Page {number} of 7"
        )
        names += page.locator(".entry").all_inner_texts()
        if number < 7:
            link(page, "Next").click()
    assert names == ["zzz", *map(str, range(10000, 13000))]
    fits(page, "folder")


def test_several_processes_with_no_image_start_in_the_sandbox(page, host, observer, folder):
    writer = {
        "name": "writer",
        "command": 'test "$PWD" = "$MESOS_SANDBOX" && echo made > here; ln -s $PWD/here whole',
    }
    result = host.gpuexec("run", job_of(folder, "imageless", writer, {"name": "other", "command": "true"}))
    assert result.returncode == 0, result.stderr
    page.goto(f"{observer.origin}/task/imageless/files")
    link(page, "whole").click()
    expect(page.locator("pre")).to_have_text("made")
