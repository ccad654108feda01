"""What hosted registries, mirrors and token services do that the reference registry does not."""

import base64
import gzip
import json
import shutil
from urllib.parse import parse_qs, urlsplit

import pytest
from support import assert_refused
from support.front import front, pass_on, private_ca
from support.host import STATE
from support.images import entry, put, tar_of
from support.services import Registry

ALICE = base64.b64encode(b"alice:secret").decode()
SHARED = tar_of(entry("shared", "x"))


@pytest.fixture(scope="module")
def registry(_shared_host):
    (registry := Registry(_shared_host, 5000)).push_layers("team/app", [SHARED, tar_of(entry("one", "1"))])
    registry.push_layers("team/other", [SHARED, tar_of(entry("two", "2"))])
    return registry


@pytest.fixture(autouse=True)
def _empty_store(_shared_host, registry):
    yield
    _shared_host.sh(f"rm -rf {STATE}/images .docker .config /etc/containers/certs.d")


def pull(host, reference, **options):
    return host.gpuexec("image", "pull", reference, **options)


def pulled(host, reference, **options):
    return host.output("gpuexec", "image", "pull", reference, **options)


def challenge(text):
    return 401, b"", {"WWW-Authenticate": text}


def test_a_launch_of_a_stored_image_loads_no_http_library(host, registry, base_layer):
    reference, env = registry.push_layers("warm", [base_layer]), {"PYTHONPROFILEIMPORTTIME": "1"}
    cold, warm = (host.run(reference, ":", env=env) for _ in range(2))
    assert warm.returncode == 0 and "urllib3" in cold.stderr and "urllib3" not in warm.stderr


def test_a_check_for_a_newer_image_gets_no_manifest(host, registry):
    registry.push_layers("moving", [SHARED])
    with front(host) as (address, requests):
        first = pulled(host, f"{address}/moving")
        requests.clear()
        assert (pulled(host, f"{address}/moving"), requests) == (first, ["HEAD /v2/moving/manifests/latest"])
        registry.push_layers("moving", [SHARED, tar_of(entry("new", ""))])
        assert pulled(host, f"{address}/moving") != first


@pytest.mark.parametrize("status", [401, 405, 500])
def test_a_registry_that_refuses_head(host, status):
    with front(host, lambda h: h.command == "HEAD" and (status,)) as (address, _):
        ids = [pulled(host, f"{address}/team/{name}") for name in ("app", "other", "app")]
    assert ids[0] == ids[2] != ids[1]


def test_a_stored_layer_still_goes_only_to_an_image_that_may_have_it(host):
    def habit(handler):
        return "/other/blobs/" in handler.path and handler.path.split("/")[-1] in fetched and (403,)

    fetched = set()
    with front(host, habit) as (address, requests):
        pulled(host, f"{address}/team/app")
        fetched |= {request.split("/")[-1] for request in requests}
        assert_refused(pull(host, f"{address}/team/other"), "wants credentials")


@pytest.mark.parametrize(
    ("status", "body", "words"),
    [
        (
            429,
            b'{"errors": [{"code": "TOOMANYREQUESTS", "message": "pull rate limit"}]}',
            "429: pull rate limit",
        ),
        (412, b'{"errors": [{"message": "a", "detail": "b"}, {"code": "UNSIGNED"}]}', "412: a (b); UNSIGNED"),
        (403, b"<Error><Message>Request has expired</Message></Error>", "(Request has expired)"),
        (503, b"down for\nrepairs\x1b[2J", "503: down for repairs\\x1b[2J"),
        (502, b"<html>a page</html>", "502: Bad Gateway"),
    ],
)
def test_a_registrys_own_words_are_shown(host, status, body, words):
    host.configure("images.retry_for = 0")
    with front(host, lambda _: (status, body)) as (address, _):
        assert_refused(pull(host, f"{address}/team/app"), words)


def test_a_token_services_words_and_a_registrys_notice_are_shown(host):
    def habit(handler):
        if handler.path.startswith("/token"):
            return 401, b'{"details": "the account is locked"}'
        return challenge(f'Bearer realm="http://{address}/token"')

    with front(host, habit) as (address, _):
        assert_refused(pull(host, f"{address}/team/app"), "the account is locked")

    def notice(handler):
        handler.send_response = lambda status, send=handler.send_response: (
            send(status),
            handler.send_header("Warning", '299 - "this image is retired"'),
        )

    with front(host, notice) as (address, _):
        assert (
            pull(host, f"{address}/team/app").stderr
            == f"gpuexec: warning: {address} says: this image is retired\n"
        )


@pytest.mark.parametrize(
    ("login", "method", "proof"),
    [
        ({"auth": ALICE}, "GET", f"Basic {ALICE}"),
        ({"auth": ALICE}, "POST", "password=secret"),
        ({"identitytoken": "lasting"}, "POST", "refresh_token=lasting"),
        ({"identitytoken": "lasting"}, "GET", "Basic " + base64.b64encode(b":lasting").decode()),
    ],
)
def test_token_services_of_each_kind_behind_several_challenges(host, login, method, proof):
    def habit(handler):
        if not handler.path.startswith("/token"):
            bearer = (
                f'BEARER realm="http://{address}/token", service=s, scope="repository:inner/app:pull,push"'
            )
            return handler.headers["Authorization"] != "Bearer t" and challenge(
                f'Basic realm="a, b", {bearer}'
            )
        form = handler.rfile.read(int(handler.headers["Content-Length"] or 0)).decode()
        fields = parse_qs(form or urlsplit(handler.path).query)
        if handler.command != method:
            return (405,)
        is_right = proof in f"{form} {handler.headers['Authorization']}" and fields["service"] == ["s"]
        is_right &= "repository:inner/app:pull,push" in " ".join(fields["scope"])
        return (200, b'{"token": null, "access_token": "t"}') if is_right else (403,)

    with front(host, habit) as (address, _):
        put(host.folder, ".docker/config.json", json.dumps({"auths": {address: login}}))
        assert pulled(host, f"{address}/team/app").startswith("sha256:")


def test_a_redirect_to_another_registry_gets_its_token_but_no_login(host):
    logins = set()

    def far_habit(handler):
        logins.add(handler.headers["Authorization"])
        if handler.path.startswith("/token"):
            return 200, b'{"token": "t"}'
        return handler.headers["Authorization"] != "Bearer t" and challenge(
            f'Bearer realm="http://{far}/token"'
        )

    with (
        front(host, far_habit) as (far, _),
        front(host, lambda h: (307, b"", {"Location": f"http://{far}{h.path}"})) as (near, _),
    ):
        put(
            host.folder,
            ".docker/config.json",
            json.dumps({"auths": {a: {"auth": ALICE} for a in (near, far)}}),
        )
        pulled(host, f"{near}/team/app")
    assert logins == {None, "Bearer t"}


def test_podmans_logins_and_the_one_for_the_nearest_folder(host, folder):
    with front(host, lambda h: h.headers["Authorization"] != f"Basic {ALICE}" and challenge("Basic")) as (
        at,
        _,
    ):
        wrong = {"auth": base64.b64encode(b"bob:other").decode()}
        logins = json.dumps({"auths": {f"{at}/te": wrong, at: wrong, f"{at}/team": {"auth": ALICE}}})
        put(folder, "containers/auth.json", logins)
        for env in (
            {"XDG_RUNTIME_DIR": str(folder)},
            {"XDG_CONFIG_HOME": str(folder)},
            {"REGISTRY_AUTH_FILE": f"{folder}/containers/auth.json"},
        ):
            pulled(host, f"{at}/team/app", env=env)
        put(folder, "containers/auth.json", json.dumps({"auths": {f"{at}/elsewhere": {"auth": ALICE}}}))
        assert_refused(pull(host, f"{at}/team/app", env=env), "wants credentials")


def test_the_registrys_ca_serves_its_token_service_and_a_client_certificate_is_presented(host, folder):
    tls = private_ca(folder, wants_client=True)
    with (
        front(host, lambda _: (200, b'{"token": "t"}'), tls=tls) as (realm, _),
        front(
            host,
            lambda h: not h.headers["Authorization"] and challenge(f'Bearer realm="https://{realm}"'),
            tls=tls,
        ) as (address, _),
    ):
        (certificates := host.path(f"/etc/containers/certs.d/{address}")).mkdir(parents=True)
        shutil.copy(folder / "ca.crt", certificates)
        assert_refused(pull(host, f"{address}/team/app"), "wants a client certificate", "NAME.cert")
        for name in "client.cert", "client.key":
            shutil.copy(folder / name, certificates)
        # Python 3.13 and later check strictly unless they are told not to.
        put(folder, "sitecustomize.py", STRICT)
        pulled(host, f"{address}/team/app", env={"PYTHONPATH": str(folder)})


STRICT = """import ssl
def strict(usual=ssl.create_default_context):
    (context := usual()).verify_flags |= ssl.VERIFY_X509_STRICT
    return context
ssl.create_default_context = strict
"""


def test_plain_http_on_its_usual_port_and_a_network_in_no_proxy(host):
    host.sh("echo 127.0.0.1 plain.test >> /etc/hosts")
    host.configure('images.registries."plain.test".plain_http = true')
    with front(host, port=80):
        pulled(host, "plain.test/team/app")
    with front(host) as (proxy, requests):
        host.configure(f'images.proxy = "{proxy}"')
        pulled(host, "127.0.0.1:5000/team/app", env={"no_proxy": "a.test, 127.0.0.0/8"})
    assert not requests


def test_a_mirror_below_a_path_that_wants_a_login_and_the_registrys_name(host):
    def habit(handler):
        if handler.headers["Authorization"] != f"Basic {ALICE}":
            return challenge("Basic")
        path, _, query = handler.path.partition("?")
        return (404,) if query != "ns=origin.test" else not pass_on(handler, path.removeprefix("/cache"))

    with front(host, habit) as (address, _):
        put(host.folder, ".docker/config.json", json.dumps({"auths": {address: {"auth": ALICE}}}))
        host.configure(f'images.registries."origin.test".mirrors = ["http://{address}/cache/v2/"]')
        result = pull(host, "origin.test/team/app")
    assert (result.returncode, result.stderr) == (0, "")


def test_a_compressed_manifest_and_a_store_that_refuses_ranges(host):
    cut = set()

    def habit(handler):
        reply = handler.reply
        if "Range" in handler.headers:
            return (416,)
        if "/manifests/" in handler.path:
            handler.reply = lambda status, body, **_: reply(
                status, gzip.compress(body), Content_Encoding="gzip"
            )
        elif handler.path not in cut:
            cut.add(handler.path)
            handler.reply = lambda status, body, **_: reply(status, body[:20], Content_Length=len(body))
        return False

    with front(host, habit) as (address, _):
        assert pulled(host, f"{address}/team/app") == pulled(host, "127.0.0.1:5000/team/app")
