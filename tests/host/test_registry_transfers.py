"""Tokens, proxies and slow links, in a pull from the real registry and a push to it."""

import base64
import http.client
import json
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from support import assert_refused
from support.front import front
from support.host import STATE
from support.images import entry, tar_of
from support.services import Registry, serving

PUSH = """import gzip, os, sys
from executor.config.images import ImageSettings
from executor.images.registry.push import push_layer
from isolators.base.units import Duration
settings = ImageSettings(timeout=Duration(int(sys.argv[2])), retry_for=Duration(0))
print(push_layer(sys.argv[1], gzip.compress(os.urandom(int(sys.argv[3]))), settings))"""


@pytest.fixture(scope="module", autouse=True)
def registry(_shared_host):
    layers = [tar_of(entry(name, name)) for name in ("one", "two")]
    (registry := Registry(_shared_host, 5000)).push_layers("team/app", layers)
    return registry


@pytest.fixture(autouse=True)
def _empty_store(_shared_host):
    _shared_host.sh(f"rm -rf {STATE}/images")


def push(host, address, *, timeout=60, size=1000):
    return host.call("python", "-c", PUSH, f"{address}/team/code", timeout, size)


def relay(handler, pause=0):
    """Answers as the real registry does, having read the request's body with a pause after each 64 KiB."""
    size, body = int(handler.headers.get("Content-Length", 0)), b""
    while len(body) < size and (more := handler.rfile.read(min(size - len(body), 1 << 16))):
        body += more
        time.sleep(pause)
    connection = http.client.HTTPConnection("127.0.0.1", 5000)
    connection.request(handler.command, handler.path, body, dict(handler.headers))
    response = connection.getresponse()
    handler.reply(response.status, response.read(), Location=response.getheader("Location", ""))


@pytest.mark.parametrize("refusal", [401, 403])
def test_a_push_asks_for_a_token_that_may_push(host, refusal):
    def respond(handler):
        url, token = urlsplit(handler.path), handler.headers["Authorization"]
        if url.path == "/token":
            handler.reply(200, json.dumps({"token": parse_qs(url.query)["scope"][-1]}).encode())
        elif token is None or (
            handler.command != "HEAD" and token != "Bearer repository:team/code:pull,push"
        ):
            handler.reply(
                refusal if token else 401, WWW_Authenticate=f'Bearer realm="http://{address}/token"'
            )
        else:
            relay(handler)

    with serving(host, respond) as address:
        result = push(host, address)
    assert "/team/code@sha256:" in result.stdout, result.stderr


def test_an_upload_may_take_any_time_while_it_moves(host):
    # This upload cannot take less than twelve times the timeout.
    with serving(host, lambda handler: relay(handler, pause=0.1)) as address:
        result = push(host, address, timeout=1, size=120 << 16)
    assert "/team/code@sha256:" in result.stdout, result.stderr


def test_an_upload_that_stalls_is_given_up(host):
    def respond(handler):
        return time.sleep(30) if handler.command == "PUT" else relay(handler)

    with serving(host, respond) as address:
        assert "timed out" in push(host, address, timeout=1).stderr


def test_a_token_is_renewed_where_its_expiry_gets_a_basic_challenge(host):
    valid, issued = set(), []

    def harbor(handler):
        if handler.path.startswith("/token"):
            issued.append(token := f"t{len(issued)}"), valid.add(f"Bearer {token}")
            return 200, json.dumps({"token": token}).encode()
        if (token := handler.headers["Authorization"]) not in valid:
            offer = 'Basic realm="harbor"' if token else f'Bearer realm="http://{address}/token"'
            return 401, b"", {"WWW-Authenticate": offer}
        return valid.remove(token)

    with front(host, harbor) as (address, _):
        host.output("gpuexec", "image", "pull", f"{address}/team/app")
    assert len(issued) >= 4


def test_a_proxys_password_is_understood_or_its_fault_is_named(host):
    host.configure("images.retry_for = 0")
    logins = set()

    def pull(proxy):
        return host.gpuexec("image", "pull", "far.test/team/app", env={"https_proxy": proxy})

    def refuse(handler):
        logins.add(base64.b64decode(handler.headers["Proxy-Authorization"].split()[1]))
        handler.reply(407)

    with serving(host, refuse) as address:
        for login in ("sam:se@cret", "sam:se%40cret"):
            assert_refused(pull(f"http://{login}@{address}"), "The proxy refuses")
        assert logins == {b"sam:se@cret"}
        for password in ("se#cret", "se@c/ret"):
            assert_refused(result := pull(f"http://sam:{password}@{address}"), "the proxy's login", "%23")
            assert password not in result.stderr
    assert_refused(result := pull(f"http://sam:secret@{address}"), f"cannot reach the proxy {address}")
    assert "secret" not in result.stderr
