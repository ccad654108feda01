"""A server in front of the real registry on port 5000, with the habits and faults of other registries."""

import http.client
import ssl
from contextlib import contextmanager
from urllib.parse import urlsplit

from support.services import openssl, serving


def pass_on(handler, path=None):
    """Answers as the real registry does."""
    connection = http.client.HTTPConnection("127.0.0.1", 5000)
    wanted = {name: value for name, value in handler.headers.items() if name in ("Accept", "Range")}
    connection.request("GET", path or urlsplit(handler.path).path, headers=wanted)
    response = connection.getresponse()
    kept = {k: v for k, v in response.getheaders() if k in ("Docker-Content-Digest", "Content-Range")}
    handler.reply(response.status, response.read(), **kept)


@contextmanager
def front(host, habit=lambda handler: False, **options):
    """Yields its address and the requests so far. `habit` returns a reply's arguments, or true once it has
    answered by itself."""
    requests = []

    def respond(handler):
        requests.append(f"{handler.command} {handler.path}")
        if isinstance(answer := habit(handler), tuple):
            status, body, headers = (*answer, *(b"", {})[len(answer) - 1 :])
            handler.reply(status, body, **headers)
        elif not answer:
            pass_on(handler)

    with serving(host, respond, **options) as address:
        yield address, requests


def private_ca(folder, *, wants_client=False):
    """A server's context, under a CA with no key usage, which strict checking refuses. ca.crt, and the
    client's client.cert and client.key, are left in the folder."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    openssl(folder, f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.crt")
    for name in "server", "client":
        signed = (
            "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        )
        openssl(folder, f"req -x509 {new_key} {signed} -subj /CN={name} -keyout {name}.key -out {name}.cert")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.cert", folder / "server.key")
    if wants_client:
        # In later versions the refusal races with the request.
        context.maximum_version = ssl.TLSVersion.TLSv1_2
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(folder / "ca.crt")
    return context
