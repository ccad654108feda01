"""A pull outlasts an outage, waits for nothing without a bound, and trusts no clock for order."""

import threading
import time
from contextlib import contextmanager

import pytest
from support import assert_refused, images
from support.front import front
from support.host import STATE
from support.images import entry, put, tar_of
from support.services import Registry

HELLO = tar_of(entry("hello", "hi\n"))
AN_HOUR_AHEAD = """import time
time.time = lambda now=time.time: now() + 3600
time.time_ns = lambda now=time.time_ns: now() + 3600 * 10**9
"""


@pytest.fixture(scope="module")
def registry(_shared_host, base_layer):
    (registry := Registry(_shared_host, 5000)).push_layers("app", [base_layer, HELLO])
    return registry


@pytest.fixture(autouse=True)
def _empty_store(_shared_host, registry):
    yield
    _shared_host.sh(f"rm -rf {STATE}/images")


@contextmanager
def stalling(host, is_stalled):
    """A front that stays silent on some requests. Yields its address, and an event that the first one sets."""
    reached, ended = threading.Event(), threading.Event()
    with front(host, lambda handler: is_stalled(handler) and (reached.set() or ended.wait())) as (address, _):
        try:
            yield address, reached
        finally:
            ended.set()


def test_a_pull_says_that_it_waits_and_goes_on_when_the_registry_is_back(host):
    puller = host.spawn("gpuexec", "image", "pull", "127.0.0.1:5001/app")
    assert "Connection refused; trying again for up to" in puller.stderr.readline()
    again = Registry(host, 5001)
    assert puller.wait() == 0
    again.stop()


def test_an_outage_of_a_minute_in_the_middle_of_a_pull(host):
    blobs, back = iter(range(99)), []

    def outage(handler):
        if "/blobs/" in handler.path and next(blobs):
            back.append(time.monotonic() + 60)
            return time.monotonic() < back[0] and (503,)
        return False

    with front(host, outage) as (address, _):
        assert host.says(f"{address}/app", "cat /hello") == ["hi"]


def test_a_mirror_that_is_down_is_waited_for_only_if_nothing_else_will_do(host, registry):
    answers = [(503,)] * 3
    with front(host, lambda _: answers and answers.pop()) as (mirror, requests):
        host.configure(
            "".join(
                f'images.registries."{r}".mirrors = ["{mirror}"]\n' for r in (registry.address, "127.0.0.1:1")
            )
        )
        host.output("gpuexec", "image", "pull", f"{registry.address}/app")
        assert len(requests) == 1
        assert host.says("127.0.0.1:1/app", "cat /hello") == ["hi"]


@pytest.mark.parametrize(
    "start",
    [
        b"HTTP/1.1 200 OK\r\nEndless: ",
        b"HTTP/1.1 200 OK\r\n\r\n",
        b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\n\r\n",
    ],
)
def test_an_answer_that_trickles_for_ever_is_given_up(host, start):
    def trickle(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(b" "), time.sleep(0.02)

    host.configure('images = {timeout = "200ms", retry_for = 0}')
    with front(host, trickle) as (address, _):
        assert_refused(host.gpuexec("image", "pull", f"{address}/app"), "it took more than 1 s")


def test_a_layer_that_trickles_is_given_up(host, registry):
    registry.push_layers("small", [HELLO])
    blobs = iter(range(99))
    host.configure('images = {timeout = "200ms", retry_for = 0}')

    def trickle(handler):
        if "/blobs/" in handler.path and next(blobs):
            handler.reply(200, Content_Length=1000)
            while True:
                handler.wfile.write(b" "), time.sleep(0.05)

    with front(host, trickle) as (address, _):
        assert_refused(
            host.gpuexec("image", "pull", f"{address}/small"), "broke off", "it took more than 1 s"
        )


def test_a_stalled_pull_does_not_hold_up_the_stored_image(host, registry, base_layer):
    registry.push_layers("moving", [base_layer, HELLO])
    is_armed = False
    with stalling(host, lambda handler: is_armed and handler.command == "GET") as (address, reached):
        host.output("gpuexec", "image", "pull", reference := f"{address}/moving")
        registry.push_layers("moving", [base_layer])
        is_armed = True
        puller = host.spawn("gpuexec", "image", "pull", reference)
        assert reached.wait(30)
        for policy in "never", "missing":
            assert host.says(reference, "cat /hello", "--pull", policy) == ["hi"]
        assert puller.poll() is None
        puller.kill(), puller.wait()
    host.output("gpuexec", "image", "gc")


def test_a_stopped_unpacker_is_given_up_by_its_own_pull_and_by_one_that_waits_for_its_layer(
    host, registry, folder
):
    registry.push_layers("small", [HELLO])
    impatient = put(folder, "impatient.toml", 'images.timeout = "1s"')
    host.configure('images.timeout = "6s"')
    blobs = iter(range(99))
    with stalling(host, lambda handler: "/blobs/" in handler.path and next(blobs)) as (address, reached):
        puller = host.spawn("gpuexec", "image", "pull", f"{address}/small")
        assert reached.wait(30)
        unpacker = max(pid for pid, line in host.processes().items() if "image pull" in line)
        host.sh(f"kill -STOP {unpacker}")
        archive = images.docker_archive(folder / "i.tar", [HELLO])
        waiter = host.gpuexec("image", "pull", archive, "--config", impatient)
        assert_refused(waiter, "another process is storing the layer", "Resume or end that pull")
        assert puller.wait() == 125 and "has come to a stop" in puller.stderr.read()
    host.output("gpuexec", "image", "pull", archive)


def test_a_clock_that_is_set_back_skips_no_pull_and_keeps_the_order_of_use(host, registry, folder):
    put(folder, "sitecustomize.py", AN_HOUR_AHEAD)
    older, newer = (
        registry.push_layers(name, [tar_of(entry(name, "x" * 1000))]) for name in ("older", "newer")
    )
    first = host.output("gpuexec", "image", "pull", older, env={"PYTHONPATH": str(folder)})
    host.output("gpuexec", "image", "pull", newer)
    assert host.output("gpuexec", "image", "gc", "--max-size=1500") == f"{older}:latest\n"

    host.output("gpuexec", "image", "pull", older, env={"PYTHONPATH": str(folder)})
    registry.push_layers("older", [HELLO])
    assert host.output("gpuexec", "image", "pull", older) != first
