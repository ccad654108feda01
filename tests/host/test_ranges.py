"""A large layer comes as ranges over several connections, whatever happens to some of them."""

import itertools
import random
import threading
import time
from urllib.parse import urlsplit

import pytest
from support import assert_refused, images
from support.host import STATE
from support.images import entry, tar_of
from support.services import Registry
from support.storage import storage

MIB = 1 << 20
PIECE = 4 * MIB
NOISE = random.Random(1).randbytes(22 * MIB)


@pytest.fixture(scope="module")
def layout(workspace):
    return images.oci_layout(workspace / "one-large", [tar_of(entry("noise", NOISE))], compression="zstd")


@pytest.fixture(autouse=True)
def _empty_store(_shared_host):
    yield
    _shared_host.sh(f"rm -rf {STATE}/images")


def stored_noise(host):
    return [path.read_bytes() == NOISE for path in host.path(f"{STATE}/images/layers").glob("*/diff/noise")]


def pull(host, image):
    """It must need no second try, which would hide a range that was put in the wrong place."""
    result = host.gpuexec("image", "pull", image)
    assert (result.returncode, stored_noise(host)) == (0, [True]), result.stderr
    assert "is bad" not in result.stderr


def resumed(served):
    return any(PIECE < span.start <= PIECE + MIB for span in served.asked)


def starts_at(exchange, position):
    return exchange.is_layer and exchange.span and exchange.span.start == position


def test_the_real_registry_serves_it_in_ranges(host, layout):
    registry = Registry(host, 5000)
    pull(host, registry.push(f"oci:{layout}", "app"))
    registry.stop()
    assert registry.blob_downloads() >= 1 + len(NOISE) // PIECE


def test_ranges_that_come_in_reverse_are_unpacked_in_order(host, layout):
    sent, order = [threading.Event() for _ in range(7)], []
    sent[6].set()

    def reverse(exchange):
        if exchange.span and (number := exchange.span.start // PIECE):
            sent[number + 1].wait(30)
            order.append(number), exchange.send_blob(), sent[number].set()
            return True
        return False

    with storage(host, layout, reverse) as served:
        pull(host, served.image)
    assert list(dict.fromkeys(order)) == [5, 4, 3, 2, 1] and None not in served.asked


def test_a_range_that_is_cut_goes_on_from_there(host, layout):
    def cut(exchange):
        exchange.cut_after = MIB if exchange.span and exchange.span.start % PIECE == 0 else None

    with storage(host, layout, cut) as served:
        pull(host, served.image)
    assert None not in served.asked and resumed(served)


@pytest.mark.parametrize("has_answered", [True, False])
def test_a_starved_connection_is_replaced_and_its_bytes_are_kept(host, layout, has_answered):
    starved, over = [], threading.Event()

    def starve(exchange):
        if starts_at(exchange, PIECE) and not starved:
            starved.append(exchange)
            exchange.cut_after = MIB
            return (has_answered and exchange.send_blob()) or over.wait()
        return False

    host.configure('images.timeout = "1h"')
    with storage(host, layout, starve) as served:
        try:
            pull(host, served.image)
        finally:
            over.set()
    assert None not in served.asked and (resumed(served) or not has_answered)


def _shifted(exchange):
    exchange.span = range(exchange.span.start + 512, exchange.span.stop)


NO_RANGES = {
    "ignores": lambda exchange: setattr(exchange, "span", None),
    "refuses": lambda exchange: exchange.reply(416),
    "gives another": _shifted,
}


@pytest.mark.parametrize("since", [0, 2 * PIECE])
@pytest.mark.parametrize("habit", NO_RANGES)
def test_one_stream_where_ranges_are_not_served(host, layout, habit, since):
    def serve(exchange):
        return exchange.span and exchange.span.start >= since and NO_RANGES[habit](exchange)

    with storage(host, layout, serve) as served:
        pull(host, served.image)
    assert since or served.asked == [range(PIECE), None]


def test_a_host_that_shortens_ranges_or_takes_few_connections(host, layout):
    def grudging(exchange):
        exchange.span = exchange.span and exchange.span[:MIB]
        return exchange.number > 2 and exchange.reply(429)

    with storage(host, layout, grudging) as served:
        pull(host, served.image)
    assert None not in served.asked


@pytest.mark.parametrize("is_whole_blob_bad", [False, True])
@pytest.mark.parametrize("how", ["flipped", "swapped"])
def test_a_corrupt_range_is_never_stored(host, layout, how, is_whole_blob_bad):
    def spoil(exchange):
        if not (
            starts_at(exchange, PIECE) or (is_whole_blob_bad and exchange.is_layer and not exchange.span)
        ):
            return False
        data = bytearray(exchange.file.read_bytes())
        if how == "flipped":
            data[PIECE + 99] ^= 1
        else:
            data[PIECE : 2 * PIECE] = data[2 * PIECE : 3 * PIECE]
        if not exchange.span:
            return exchange.reply(200, data)
        where = f"bytes {PIECE}-{2 * PIECE - 1}/{len(data)}"
        return exchange.reply(206, data[PIECE : 2 * PIECE], Content_Range=where)

    with storage(host, layout, spoil) as served:
        result = host.gpuexec("image", "pull", served.image)
    assert "is bad" in result.stderr and "again as one stream" in result.stderr
    assert (result.returncode, stored_noise(host)) == ((125, []) if is_whole_blob_bad else (0, [True]))


def test_tokens_and_signed_redirects_are_renewed(host, layout):
    """Both expire when the third piece is asked for."""
    epoch, logins, seen_by_store = [0], [], []

    def store(exchange):
        seen_by_store.append(exchange.headers["Authorization"])
        epoch[0] |= bool(exchange.span and exchange.span.start >= 2 * PIECE)
        return urlsplit(exchange.path).query != f"signed={epoch[0]}" and exchange.reply(403)

    def registry(exchange):
        if exchange.path.startswith("/token"):
            logins.append(now := epoch[0])
            return exchange.reply(200, b'{"token": "t%d"}' % now)
        if exchange.headers["Authorization"] != f"Bearer t{epoch[0]}":
            return exchange.reply(401, WWW_Authenticate=f'Bearer realm="http://{front.address}/token"')
        location = f"http://{behind.address}{exchange.path}?signed={epoch[0]}"
        return exchange.is_layer and exchange.reply(307, Location=location)

    with storage(host, layout, store) as behind, storage(host, layout, registry) as front:
        pull(host, front.image)
    assert logins == [0, 1] and set(seen_by_store) == {None} and None not in behind.asked


def test_a_signed_redirect_serves_every_range(host, layout):
    def redirect(exchange):
        return exchange.is_layer and exchange.reply(307, Location=f"http://{behind.address}{exchange.path}?s")

    with storage(host, layout) as behind, storage(host, layout, redirect) as front:
        pull(host, front.image)
    assert len(front.asked) == 1 < len(behind.asked)


@pytest.mark.parametrize(("key", "most"), [("connections", 1), ('registries."{}".connections', 3)])
def test_all_the_layers_together_keep_to_the_hosts_connections(host, folder, key, most):
    layers = [tar_of(entry(name, NOISE)) for name in ("noise", "second")]
    layers += [tar_of(entry(name, NOISE[: 2 * MIB])) for name in "ab"]
    layout = images.oci_layout(folder, layers, compression="zstd")
    with storage(host, layout, lambda exchange: setattr(exchange, "rate", 100e6)) as served:
        host.configure(f"images.{key.format(served.address)} = {most}")
        pull(host, served.image)
    assert served.most_open == most


def test_an_outage_is_waited_out_and_then_given_up(host, layout):
    faults = itertools.count()

    def outage(length):
        return lambda e: e.span and e.span.start >= PIECE and next(faults) < length and e.reply(503)

    with storage(host, layout, outage(12)) as served:
        pull(host, served.image)
    assert None not in served.asked
    host.configure('images.retry_for = "300ms"')
    with storage(host, layout, outage(10**9)) as served:
        assert_refused(host.gpuexec("image", "pull", served.image), "answered 503")


def test_ranges_that_trickle_for_ever_are_given_up(host, layout):
    def trickle(exchange):
        if exchange.is_layer:
            exchange.wfile.write(b"HTTP/1.1 206 OK\r\nEndless: ")
            while True:
                exchange.wfile.write(b" "), time.sleep(0.02)

    host.configure('images = {timeout = "300ms", retry_for = 0}')
    with storage(host, layout, trickle) as served:
        assert_refused(host.gpuexec("image", "pull", served.image), "it took more than 1.5 s")
