"""Decides who may see the observer's pages, by the Host header and the token."""

import hmac
import ipaddress
import os
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler

from executor.observer import peers

_COOKIE_DAYS = 30


def key_for_peers(token: str | None) -> str | None:
    """Returns what an observer shows to other agents' observers. It opens only the list of GPUs, and does not
    give the token away to whatever listens at an agent's address."""
    return token and hmac.new(token.encode(), peers.PATH.encode(), "sha256").hexdigest()


def _matches(given: str | None, wanted: str | None) -> bool:
    assert wanted
    return hmac.compare_digest((given or "").strip().encode(errors="replace"), wanted.encode())


class Gate:
    """Admits a request only if it is addressed to this host and, if a token is set, has it. Static files need
    no token.

    Another site can point its own name at this host, and so have a browser read these pages. Its requests
    carry that name in their Host header, and are refused."""

    def __init__(self, token: str | None, names: Iterable[str], locked_page: bytes) -> None:
        self._token, self._locked_page = token, locked_page
        own = os.uname().nodename
        self._names = {name.lower().rstrip(".") for name in ("localhost", own, own.partition(".")[0], *names)}

    def _is_ours(self, header: str) -> bool:
        with suppress(ValueError):
            name = (urlsplit(f"//{header}").hostname or "").rstrip(".")
            # An IP address is safe, because unlike a name it cannot be pointed at another host.
            return "@" not in header and (name in self._names or bool(ipaddress.ip_address(name)))
        return False

    def _fits(self, given: str | None) -> bool:
        return _matches(given, self._token)

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self._is_ours(request.headers.get("Host", "")):
            text = "The observer does not answer to this name. Start it with --allow-host NAME.\n"
            return web.Response(status=403, text=text)
        if self._token is None or request.path.startswith("/static/"):
            return await handler(request)
        # The cookie's name has the port in it, because a browser sends a host's cookies to all of its ports,
        # and tunnels put many observers on one host.
        cookie = f"gpuexec-{request.host.rpartition(']')[2].partition(':')[2] or 'observer'}"
        if self._fits(request.query.get("token")):
            if "text/html" not in request.headers.get("Accept", ""):
                response = await handler(request)
            else:
                # The redirect takes the token out of the address, so that the address can be shared.
                target = "/" + str(request.rel_url.without_query_params("token")).lstrip("/\\")
                response = web.Response(status=303, headers={"Location": target})
            response.set_cookie(
                cookie, self._token, max_age=_COOKIE_DAYS * 86400, httponly=True, samesite="Lax"
            )
            return response
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        if self._fits(request.cookies.get(cookie)) or (scheme.lower() == "bearer" and self._fits(bearer)):
            return await handler(request)
        if request.path == peers.PATH and _matches(bearer, key_for_peers(self._token)):
            return await handler(request)
        headers = {"WWW-Authenticate": "Bearer"}
        if "text/html" in request.headers.get("Accept", ""):
            return web.Response(status=401, headers=headers, body=self._locked_page, content_type="text/html")
        return web.Response(
            status=401, headers=headers, text="Send the observer's token, as a bearer token.\n"
        )
