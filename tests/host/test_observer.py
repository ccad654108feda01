"""`gpuexec observer` as a client meets it, on simulated GPUs. tests/mesos/test_observer_pages.py has each page."""

import json
import os
import shutil
import signal

import pytest
from playwright.sync_api import expect
from support import assert_refused, eventually
from support.host import STATE
from support.images import put
from support.ledger import checked_metrics
from support.observer import Observer, chromium, visit

MARKUP = "<img src=x onerror=alert(1)>"
HTML = {"Accept": "text/html"}


@pytest.fixture(scope="module")
def host(boot_for_module):
    (host := boot_for_module()).configure('gpu.health.sample_interval = "100ms"')
    return host


@pytest.fixture(scope="module")
def observer(host):
    yield (observer := Observer(host, "--allow-host=https://gpus.example:8443/"))
    assert not observer.close()


def test_it_wants_its_token_and_its_own_name(observer):
    for path in "/", "/api/tasks", "/metrics", "/usage.csv", "/download/x/log", "/static/../api/tasks":
        for headers in {}, {"Authorization": "Bearer é"}, {"Cookie": f"gpuexec-{observer.port}=no"}:
            assert observer.get(path, headers).status in (401, 403, 404), path
    assert observer.get("/api/tasks", {}).status == 401
    entered = observer.get("/tasks", HTML, token=observer.token, q="x")
    assert (entered.status, entered.headers["Location"]) == (303, "/tasks?q=x")
    assert "HttpOnly" in (cookie := entered.headers["Set-Cookie"])
    assert observer.get("/api/tasks", {"Cookie": cookie.partition(";")[0]}).status == 200
    for name, status in {
        "localhost:1": 200,
        "[::1]": 200,
        "GPUS.example": 200,
        "other.example": 403,
        "": 403,
    }.items():
        assert observer.get("/", {"Host": name}, token=observer.token).status == status, name
    assert observer.get("/api/tasks", method="POST").status == 405


def test_its_flags(host, observer, folder):
    kept = Observer(host, "--token-file", put(folder, "token", "\ufeff0123456789abcdef\r\n"))
    assert (
        kept.get("/", {"Authorization": "Bearer 0123456789abcdef"}).status == 200
        and kept.get("/").status == 401
    )
    assert "0123" not in kept.link + kept.close()
    open_one = Observer(host, "--no-auth")
    assert (open_one.get("/", {}).status, open_one.get("/", {"Host": "other.example"}).status) == (200, 403)
    open_one.close()
    assert_refused(host.gpuexec("observer", f"--listen={observer.port}"), "already in use", "--listen")
    assert_refused(host.gpuexec("observer", "--listen=a:b"), "HOST:PORT", code=2)
    assert_refused(host.gpuexec("observer", "--token-file", put(folder, "short", "x")), "16 to 512", code=2)


def test_nothing_outside_the_sandbox_and_no_secret_is_shown(host, observer, rootfs, folder, monkeypatch):
    outside = put(folder, "outside", "hunter22")
    monkeypatch.setitem(host.env, "S", "hunter22")
    script = rf"""cd $MESOS_SANDBOX; mkdir d; echo '<script>' > d/a.html; ln -s d/a.html near; mkfifo pipe
        ln -s {outside} absolute; ln -s ../summary.json up; ln -s / top; ln -s loop loop; echo odd > "$(printf 'caf\351%%')" """
    task = host.start(rootfs, "--name=files", "--secret=S", before=script)
    entries = {entry["name"]: entry for entry in observer.api("/task/files/files")["entries"]}
    assert [name for name, e in entries.items() if e["kind"] == "other"] == [
        "absolute",
        "loop",
        "pipe",
        "top",
        "up",
    ]
    assert observer.api("/task/files/files", path="near")["text"] == "<script>\n"
    assert observer.get("/download/files/file", path=entries[r"caf\udce9%"]["path"]).body == b"odd\n"
    page = observer.get("/download/files/file", path="d/a.html").headers
    assert page["Content-Type"] == "application/octet-stream" and page["Content-Disposition"].startswith(
        "attachment"
    )
    for path in (
        "absolute",
        "up",
        "loop",
        "pipe",
        "../summary.json",
        f"top{outside}",
        str(outside),
        "a\0",
        "x" * 300,
    ):
        assert observer.get("/download/files/file", path=path).status == 404, path
    assert observer.get("/api/task/files/log", process="..", run="0").status == 404
    assert observer.get("/api/task/files/log", stream="summary.json").status == 404
    for path in (
        "/api/host",
        "/api/tasks",
        "/api/task/files",
        "/api/task/files/log?stream=executor",
        "/metrics",
    ):
        assert b"hunter22" not in (answer := observer.get(path)).body and answer.status == 200
    task.communicate("\n")


def test_it_only_reads_and_a_stopped_supervisor_holds_up_no_page(host, observer, rootfs):
    task = host.start(rootfs, "--gpus=1", "--name=orphan")
    eventually(lambda: observer.api("/host")["doctor"]["value"])
    assert "launch" not in [finding["check"] for finding in observer.api("/host")["doctor"]["value"]]
    assert checked_metrics(observer.get("/metrics").body.decode())["gpuexec_tasks"] == 1
    task.send_signal(signal.SIGSTOP)
    assert observer.api("/task/orphan", series=1)["row"]["state"] == "running"
    host.sh(f"kill -9 {next(pid for pid, line in host.processes().items() if 'gpuexec-guard' in line)}")
    task.kill(), task.wait()
    eventually(lambda: observer.api("/task/orphan")["row"]["state"] == "lost")
    assert host.snapshot()["files"]
    host.output("gpuexec", "ps")
    assert [row["state"] for row in observer.api("/tasks", q="ORPHAN")["tasks"]] == ["lost"]


def test_tasks_that_only_the_ledger_or_only_the_history_knows(host, observer, rootfs):
    host.run(rootfs, "exit 3", "--name=pruned")
    kept = host.path(f"{STATE}/history/{host.json('ps', 'pruned')[0]['id']}")
    summary = json.loads((kept / "summary.json").read_text())
    earlier = {key: value for key, value in summary.items() if key not in ("owner", "usage", "started")}
    put(kept.parent, "0ld/summary.json", json.dumps(earlier | {"id": "0ld", "name": "released"}))
    shutil.rmtree(kept)
    pruned, released = observer.api("/task/pruned"), observer.api("/task/released")
    assert (pruned["is_kept"], pruned["entry"]["exit_code"], released["row"]["exit_code"]) == (False, 3, 3)
    assert [observer.get(path).status for path in ("/task/pruned", "/api/task/pruned/log", "/task/x")] == [
        200,
        404,
        404,
    ]
    assert observer.get("/api/usage", since="soon").status == 400


def test_a_browser_shows_a_task_as_text_follows_its_log_and_sees_its_gpu_fail(host, observer, rootfs):
    task = host.start(
        rootfs, "--gpus=device=1", "--name", MARKUP, after=f"read _; echo '{MARKUP}'; sleep 999"
    )
    with chromium(host) as browser, visit(browser, observer.link) as page:
        assert page.url == f"{observer.origin}/"
        page.get_by_role("article", name="GPU 1").get_by_role("link", name=MARKUP).click()
        page.get_by_role("link", name="Logs").click()
        expect(page.locator(".log")).to_contain_text("ready")
        os.write(task.stdin.fileno(), b"\n")
        expect(page.locator(".log")).to_contain_text(MARKUP)
        assert not page.locator("main img").count()
        page.get_by_role("link", name="Host", exact=True).click()
        expect(page.get_by_role("article", name="GPU 1")).to_contain_text("held")
        host.sh("gpuexec-sim xid 1 79")
        expect(page.get_by_role("alert")).to_contain_text("GPU 1 is out of use: XID 79")
    task.wait(), host.sh("gpuexec-sim reset 1; gpuexec gpus clear")
