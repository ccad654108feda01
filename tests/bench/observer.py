"""How soon Chromium shows 10,000 ended tasks and the end of a 1 GiB log, and the memory that the server takes."""

import http.client
from contextlib import closing
from statistics import median

from msgspec.structs import replace
from support.host import STATE
from support.observer import Observer, chromium, visit

from bench.common import Figure, booted, counter
from bench.inside import timed
from executor.state import accounts
from executor.state.history import History

TASKS, LOG_BYTES, RUNS = 10_000, 1 << 30, 5
LINE = "2025-03-01 09:00:00 INFO step 123456  loss 1.234  lr 3.0e-4  tokens/s 81234\n"


def fill(host):
    """Copies of one real task's record, each in both the history and the ledger. Returns the large log's path."""
    host.output("gpuexec", "run", "--gpus=1", "--name=large", "--", "true")
    [real] = History(state := str(host.path(STATE))).all()
    for number in range(1, TASKS):
        times = {key: getattr(real, key) - 60 * number for key in ("created", "started", "ended", "stamp")}
        accounts.record_end(state, replace(real, id=f"{number:012x}", name=f"task-{number}", **times))
    with host.path(f"{real.folder}/stdout").open("w") as log:
        log.write("the first line\n")
        while log.tell() < LOG_BYTES:
            log.write(LINE * 10_000)
        log.write("the last line\n")
    return f"{real.folder}/stdout"


def opening(browser, observer, path, text):
    """In a new profile, so that nothing is cached."""
    with visit(browser, "about:blank") as page:

        def open_it():
            page.goto(f"{observer.origin}{path}?token={observer.token}", wait_until="commit")
            page.wait_for_function(
                "text => document.querySelector('main')?.textContent.includes(text)", arg=text
            )

        return timed(open_it)


def search(observer):
    answer = observer.api("/task/large/search", q="first line")
    while answer["resume"]:
        answer = observer.api("/task/large/search", q="first line", before=answer["resume"])
    assert answer["hits"][0]["text"] == "the first line"


def download(observer):
    with (
        observer.host.network(),
        closing(http.client.HTTPConnection("127.0.0.1", observer.port)) as connection,
    ):
        connection.request("GET", f"/download/large/log?token={observer.token}")
        answer = connection.getresponse()
        assert sum(map(len, iter(lambda: answer.read(1 << 20), b""))) > LOG_BYTES


def measure(workspace, base_layer):
    pages = {
        "10,000 ended tasks": ("/tasks", "task-49"),
        "a 1 GiB log": ("/task/large/logs", "the last line"),
        "their usage": ("/usage", "by 10,000 tasks"),
    }
    with booted(workspace, gpus=8) as host, chromium(host) as browser:
        log, observer = fill(host), Observer(host)
        for name, (path, text) in pages.items():
            seconds = [opening(browser, observer, path, text) for _ in range(RUNS)]
            yield Figure(
                f"observer opens {name}",
                "ms",
                median(seconds) * 1000,
                "at worst",
                max(seconds) * 1000,
                most=1000,
            )
        grep = timed(lambda: host.output("grep", "-iF", "first line", log))
        yield Figure("observer searches that log", "s", timed(lambda: search(observer)), "grep -iF", grep)
        download(observer), opening(browser, observer, "/", "healthy")
        [pid] = [pid for pid, line in host.processes().items() if "gpuexec observer" in line]
        yield Figure(
            "observer's peak memory", "MiB RSS", counter(host, pid, "status", "VmHWM") / 1024, most=100
        )
        observer.close()
