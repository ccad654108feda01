"""Pulls from a real registry. A small proxy in front of it makes the faults that it cannot."""

import base64
import gzip
import http.client
import json
import os
import pty
import random
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

import pytest
from support import assert_refused, eventually, images
from support.host import STATE
from support.images import entry, put, tar_of
from support.services import Registry, make_certificate, password_auth, serving

NOISE = random.Random(1).randbytes(3 << 20)
HELLO = tar_of(entry("hello", "hi\n"), entry("noise", NOISE))
ALICE = base64.b64encode(b"alice:secret").decode()


@pytest.fixture(scope="module")
def registry(_shared_host):
    return Registry(_shared_host, 5000)


@pytest.fixture(scope="module")
def app(registry, base_layer):
    return registry.push_layers("team/app", [base_layer, HELLO])


@pytest.fixture(scope="module")
def guarded(_shared_host, app):
    return Registry(_shared_host, 5001, auth=password_auth(_shared_host.folder))


@pytest.fixture(autouse=True)
def _empty_store(_shared_host, app, guarded):
    yield
    _shared_host.sh(f"rm -rf {STATE}/images .docker")


def relay(handler, port=5000):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request(
        handler.command,
        urlsplit(handler.path).path,
        headers={k: v for k, v in handler.headers.items() if k in ("Accept", "Range")},
    )
    response = connection.getresponse()
    return response.status, response.read()


def stored(host):
    return [image["reference"] for image in host.json("image", "ls")["images"]]


def layer_count(host):
    return len(list(host.path(f"{STATE}/images/layers").iterdir()))


def log_in(host, config):
    put(host.folder, ".docker/config.json", json.dumps(config))


@pytest.mark.parametrize(
    "flags", [["--format=v2s2"], ["--format=oci"], ["--dest-compress-format=zstd", "--dest-compress"]]
)
def test_by_tag_and_by_digest_in_each_format(host, registry, base_layer, folder, flags):
    marker = tar_of(entry("hello", flags[0]))
    reference = registry.push(
        f"docker-archive:{images.docker_archive(folder / 'i.tar', [base_layer, marker])}",
        "formats:v1",
        *flags,
    )
    assert host.says(reference, "cat /hello; echo; probe cuda", "--gpus", "1") == [
        flags[0],
        "error=0 devices=1",
    ]
    [image] = host.json("image", "ls")["images"]
    assert host.says(f"{registry.address}/formats@{image['digest']}", "cat /hello") == [flags[0]]
    assert layer_count(host) == 2


def test_an_index_gives_this_hosts_platform(host, registry, base_layer, folder):
    entries = []
    for architecture in ("s390x", images.architecture()):
        images.oci_layout(folder, [base_layer, tar_of(entry("hello", architecture))])
        entries.append(
            json.loads((folder / "index.json").read_text())["manifests"][0]
            | {"platform": {"os": "linux", "architecture": architecture}}
        )
    for name, listed in (("multi", entries), ("foreign", entries[:1])):
        kind = "application/vnd.oci.image.index.v1+json"
        index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": listed}).encode()
        put(folder, f"blobs/sha256/{images.digest(index)[7:]}", index)
        put(
            folder,
            "index.json",
            json.dumps(
                {
                    "schemaVersion": 2,
                    "manifests": [{"mediaType": kind, "digest": images.digest(index), "size": len(index)}],
                }
            ),
        )
        registry.push(f"oci:{folder}", name, "--all")
    assert host.says(f"{registry.address}/multi", "cat /hello") == [images.architecture()]
    assert_refused(host.run(f"{registry.address}/foreign", ":"), "the image is for linux/s390x")


def test_pull_policies(host, registry, base_layer):
    reference = registry.push_layers("moving", [base_layer, tar_of(entry("hello", "one"))])
    assert_refused(host.run(reference, ":", "--pull", "never"), "the pull policy is never")
    assert host.says(reference, "cat /hello") == ["one"]
    registry.push_layers("moving", [base_layer, tar_of(entry("hello", "two"))])
    before = registry.blob_downloads()
    assert [
        host.says(reference, "cat /hello", "--pull", policy)[0] for policy in ("missing", "always", "never")
    ] == ["one", "two", "two"]
    assert registry.blob_downloads() - before == 2, "only the config and the new layer"


def test_twenty_tasks_cause_one_pull(host, registry, app):
    before = registry.blob_downloads()
    tasks = [host.spawn("gpuexec", "run", "--image", app, "--", "cat", "/hello") for _ in range(20)]
    assert [task.communicate() for task in tasks] == [("hi\n", "")] * 20
    assert registry.blob_downloads() - before == 3


def test_basic_auth_from_dockers_config_and_from_a_helper(host, guarded, folder):
    reference = f"{guarded.address}/team/app"
    assert_refused(host.run(reference, ":"), "wants credentials", "docker login")
    log_in(host, {"auths": {guarded.address: {"auth": base64.b64encode(b"alice:wrong").decode()}}})
    assert_refused(host.run(reference, ":"), "refused the credentials")
    log_in(host, {"auths": {guarded.address: {"auth": ALICE}}})
    assert host.says(reference, "cat /hello") == ["hi"]
    log_in(host, {"credHelpers": {guarded.address: "test"}})
    assert_refused(
        host.run(reference, ":", "--pull=always"), "cannot read the credentials", "docker-credential-test"
    )
    put(folder, "docker-credential-test", """#!/bin/sh\necho '{"Username": "alice", "Secret": "secret"}'""")
    assert host.says(
        reference, "cat /hello", "--pull=always", env={"PATH": f"{folder}:{host.env['PATH']}"}
    ) == ["hi"]


def test_token_auth_and_a_private_ca(host, folder):
    certificate, key = make_certificate(folder)

    def encoded(data):
        return base64.urlsafe_b64encode(
            data if isinstance(data, bytes) else json.dumps(data).encode()
        ).rstrip(b"=")

    def issue(handler):
        if handler.headers["Authorization"] != f"Basic {ALICE}":
            return handler.reply(401)
        query = parse_qs(urlsplit(handler.path).query)
        kind, name, action = query["scope"][0].split(":")
        claims = {
            "iss": "test",
            "aud": query["service"][0],
            "exp": int(time.time()) + 600,
            "access": [{"type": kind, "name": name, "actions": [action]}],
        }
        signed = (
            encoded({"alg": "RS256", "x5c": ["".join(certificate.read_text().splitlines()[1:-1])]})
            + b"."
            + encoded(claims)
        )
        signature = subprocess.check_output(["openssl", "dgst", "-sha256", "-sign", key], input=signed)
        return handler.reply(
            200, json.dumps({"token": (signed + b"." + encoded(signature)).decode()}).encode()
        )

    with serving(host, issue) as realm:
        auth = {
            "token": {
                "realm": f"http://{realm}/token",
                "service": "test",
                "issuer": "test",
                "rootcertbundle": str(certificate),
            }
        }
        secure = Registry(host, 5002, auth=auth, tls=(certificate, key))
        reference = f"{secure.address}/team/app"
        assert_refused(host.run(reference, ":"), "is not trusted", "ca_file")
        host.configure(f'images.registries."{secure.address}".ca_file = "{certificate}"')
        assert_refused(host.run(reference, ":"), "wants credentials")
        log_in(host, {"auths": {f"https://{secure.address}/v1/": {"auth": ALICE}}})
        assert host.says(reference, "cat /hello") == ["hi"]
    secure.stop()


def test_plain_http_is_only_for_loopback_and_listed_hosts(host):
    host.sh("echo 127.0.0.1 registry.test >> /etc/hosts")
    assert_refused(host.run("registry.test:5000/team/app", ":"), "does not speak HTTPS", "plain_http = true")
    host.configure('images.registries."registry.test:5000".plain_http = true')
    assert host.says("registry.test:5000/team/app", "cat /hello") == ["hi"]


def test_a_mirror_is_tried_first_and_a_proxy_is_used(host, registry, guarded):
    host.configure(
        f'images.registries."origin.test".mirrors = ["{guarded.address}", "http://{registry.address}"]'
    )
    result = host.run("origin.test/team/app", "cat /hello")
    assert (result.stdout, f"the mirror {guarded.address} is passed over" in result.stderr) == ("hi\n", True)
    asked = []
    with serving(host, lambda handler: (asked.append(handler.path), handler.reply(*relay(handler)))) as proxy:
        host.configure(
            '[images.registries]\n"other.test".mirrors = ["http://far.test"]\n"far.test".plain_http = true'
        )
        assert host.says("other.test/team/app", "cat /hello", env={"http_proxy": f"http://{proxy}"}) == ["hi"]
    assert asked[0] == "http://far.test/v2/team/app/manifests/latest"


def test_a_redirect_does_not_carry_credentials_on(host):
    seen = []

    def front(handler):
        if handler.headers["Authorization"] != f"Basic {ALICE}":
            return handler.reply(401, WWW_Authenticate='Basic realm="x"')
        return handler.reply(307, Location=f"http://{storage}{handler.path}")

    with (
        serving(host, lambda h: (seen.append(h.headers["Authorization"]), h.reply(*relay(h)))) as storage,
        serving(host, front) as address,
    ):
        log_in(host, {"auths": {address: {"auth": ALICE}}})
        assert host.says(f"{address}/team/app", "cat /hello") == ["hi"]
    assert seen == [None] * 4


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_broken_download_resumes_and_retry_after_is_respected(host, honours_range):
    ranges, times = [], []

    def flaky(handler):
        if (
            "manifests" in handler.path
            and len(times) < 2
            and not times.append(time.monotonic())
            and len(times) == 1
        ):
            return handler.reply(429, Retry_After=1)
        if "Range" in handler.headers:
            ranges.append(handler.headers["Range"])
            if not honours_range:
                del handler.headers["Range"]
            return handler.reply(*relay(handler))
        status, body = relay(handler)
        return handler.reply(status, body[:1_000_000], Content_Length=len(body))

    with serving(host, flaky) as address:
        assert host.says(f"{address}/team/app", "sha256sum /noise")[0].startswith(images.digest(NOISE)[7:])
    assert set(ranges) == {"bytes=1000000-"} and times[1] - times[0] >= 1


@pytest.mark.parametrize("where", [20, 2_000_000, -3])
def test_a_corrupt_layer_is_named_and_leaves_the_store_usable(host, app, where):
    def corrupt(handler):
        status, body = relay(handler)
        if len(body := bytearray(body)) > len(NOISE) and gzip.decompress(body) == HELLO:
            body[where] ^= 1
        handler.reply(status, bytes(body))

    with serving(host, corrupt) as address:
        assert_refused(host.run(f"{address}/team/app", ":"), f"the layer {images.digest(HELLO)[7:19]} is bad")
    assert not stored(host)
    assert host.says(app, "sha256sum /noise")[0].startswith(images.digest(NOISE)[7:])


@pytest.mark.parametrize("request_number", range(4))
def test_a_pull_killed_at_any_point_leaves_the_store_usable(host, app, request_number):
    count, stalled, finished = iter(range(99)), threading.Event(), threading.Event()

    def stall(handler):
        status, body = relay(handler)
        if next(count) != request_number:
            return handler.reply(status, body)
        handler.reply(status, body[: len(body) * 2 // 3], Content_Length=len(body))
        return stalled.set(), finished.wait()

    with serving(host, stall) as address:
        puller = host.spawn("gpuexec", "image", "pull", f"{address}/team/app")
        stalled.wait(30)
        if request_number > 1:
            eventually(lambda: list(host.path(f"{STATE}/images/layers").glob("*/.building/*")))
        puller.kill(), puller.wait(), finished.set()
        assert not stored(host)
        assert host.says(f"{address}/team/app", "sha256sum /noise")[0].startswith(images.digest(NOISE)[7:])
    host.output("gpuexec", "image", "gc", "--all")
    assert layer_count(host) == 0


def test_a_full_disk_is_named_and_leaves_the_store_usable(host, app):
    host.sh(f"mkdir -p {STATE}/images; mount -t tmpfs -o size=2m tmpfs {STATE}/images")
    try:
        assert_refused(
            host.run(app, ":"), "cannot unpack a layer", "No space left on device", "Free some space"
        )
        host.sh(f"mount -o remount,size=50m {STATE}/images")
        assert host.says(app, "cat /hello") == ["hi"]
    finally:
        host.sh(f"umount {STATE}/images")


def test_rm_and_gc_never_take_an_image_in_use(host, registry, app, base_layer):
    other = registry.push_layers("other", [base_layer, tar_of(entry("x", "x"))])
    host.output("gpuexec", "image", "pull", other)
    task = host.start(app, after="read _; cat /hello")
    assert_refused(host.gpuexec("image", "rm", app), "is in use")
    assert host.output("gpuexec", "image", "gc", "--all") == f"{other}:latest\n"
    assert "in use" in host.output("gpuexec", "image", "ls")
    assert task.communicate("\n")[0] == "hi\n"
    assert host.output("gpuexec", "image", "rm", app) == f"{app}:latest\n"
    assert layer_count(host) == 0
    assert_refused(host.gpuexec("image", "rm", app), "has no image")


def test_a_launch_keeps_to_the_size_limit_by_dropping_the_least_recently_used(host, registry, base_layer):
    names = [
        registry.push_layers(f"big{n}", [base_layer, tar_of(entry("big", bytes([n]) * (10 << 20)))])
        for n in range(3)
    ]
    host.configure('images.max_size = "30m"')
    for name in (names[0], names[1], names[0], names[2]):
        host.says(name, ":")
    assert stored(host) == [f"{names[2]}:latest", f"{names[0]}:latest"]
    host.configure('images.max_size = "8m"')
    assert_refused(host.run(names[1], ":"), "images.max_size")


def test_progress_bars_show_on_a_terminal(host, app):
    ours, theirs = pty.openpty()
    host.output("gpuexec", "image", "pull", app, stderr=theirs, env={"TERM": "xterm"})
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours), os.close(theirs)
    assert images.digest(HELLO)[7:19] in shown and "MiB" in shown


def test_bad_references(host, registry):
    assert_refused(host.run(f"{registry.address}/absent", ":"), "does not have it")
    assert_refused(host.run("Upper Case", ":"), "not an image reference")
    host.configure('images.retry_for = "1s"')
    assert_refused(host.run("127.0.0.1:1/app", ":"), "cannot reach 127.0.0.1:1: Connection refused")
