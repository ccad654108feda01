"""Starts `gpuexec observer` on a simulated host, and visits it with plain HTTP or with Chromium."""

import http.client
import json
import os
import shutil
from contextlib import closing, contextmanager
from urllib.parse import urlencode, urlsplit

from support import eventually, need

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}
# Lists the text that an ellipsis or a box's edge cuts off. Only an image's name may be cut.
_CUT_TEXT = """() => [...document.querySelectorAll("main *:not(.clipped, .unseen, .log, pre, gx-chart, gx-chart *, .scroll:has(.matrix))")]
  .filter((one) => getComputedStyle(one).overflowX !== "visible" && !one.matches("input, select") && one.scrollWidth > one.clientWidth + 1)
  .map((one) => one.textContent)"""


class Observer:
    def __init__(self, host, *flags, **options):
        self.host = host
        self.process = host.spawn("gpuexec", "observer", "--listen=127.0.0.1:0", *flags, **options)
        self.link = self.process.stdout.readline().strip()
        assert self.link, self.process.stderr.read()
        self.port, self.token = urlsplit(self.link).port, self.link.partition("token=")[2]
        self.origin = f"http://127.0.0.1:{self.port}"

    def close(self):
        """Returns what it has complained of."""
        self.process.terminate()
        errors = self.process.communicate()[1]
        assert self.process.returncode == 0, errors
        return errors

    def get(self, path, /, headers=None, method="GET", **query):
        """The answer, with its `body` read. It has the token, unless headers are given."""
        with (
            self.host.network(),
            closing(http.client.HTTPConnection("127.0.0.1", self.port, 60)) as connection,
        ):
            headers = {"Authorization": f"Bearer {self.token}"} if headers is None else headers
            connection.request(method, path + f"?{urlencode(query)}" * bool(query), headers=headers)
            answer = connection.getresponse()
            answer.body = answer.read()
        return answer

    def api(self, path, /, **query):
        answer = self.get(f"/api{path}", **query)
        assert answer.status == 200, answer.body
        return json.loads(answer.body)


@contextmanager
def chromium(host):
    """A browser on the simulated host's loopback, from which nothing else can be reached."""
    need(program := shutil.which("chromium-headless-shell"), "Chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=40_000)
    with host.network():
        driver = sync_playwright().start()
    try:
        flags = ["--no-proxy-server", "--disable-gpu", "--host-resolver-rules=MAP agent-* 127.0.0.1"]
        with closing(driver.chromium.launch(executable_path=program, args=flags, timeout=90_000)) as browser:
            yield browser
    finally:
        driver.stop()


@contextmanager
def visit(browser, link, **options):
    """A page in a new profile. A script's error, or anything that the page's policy has to block, fails the test."""
    with closing(browser.new_context(**options)) as profile:
        page, troubles = profile.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: troubles.append(error))
        page.on("console", lambda said: troubles.append(said.text) if _is_trouble(said.text) else None)
        page.goto(link)
        yield page
        assert not troubles, troubles


def fits(page, name):
    """At neither width may the page scroll sideways, or cut any text off.

    With SCREENSHOTS=FOLDER, the page is also saved there at both widths."""
    for device, size in ("phone", PHONE), ("desktop", DESKTOP):
        page.set_viewport_size(size)
        eventually(
            lambda size=size: page.evaluate("document.documentElement.scrollWidth") <= size["width"], name
        )
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{device}.png", full_page=True)
        assert not page.evaluate(_CUT_TEXT), (name, device)


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def stat(page, label):
    return page.locator(".stat").filter(has=page.get_by_text(label, exact=True))


def _is_trouble(text):
    """A page that cannot be drawn says so with a warning, as it does when the server is away."""
    return "Content Security Policy" in text or ("Error" in text and "Failed to fetch" not in text)
