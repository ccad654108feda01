"""Answers a registry's demand for a login, with a password or a token from its token service."""

import base64
import re
from contextlib import suppress
from urllib.parse import urlencode

import msgspec

from executor.images.registry.answers import SMALL, Response
from executor.images.registry.credentials import Credentials
from executor.images.registry.transport import Transport

_PARAMETER_OR_SCHEME = r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"?|([^\s,]*)))?'
# How token services say that they do not take a request's method.
_WRONG_METHOD = {"GET": (404, 405), "POST": (400, 401, 404, 405)}

Challenges = dict[str, dict[str, str]]


class Refused(Exception):
    """The token service gave no token. The message is what the service said."""


class _Token(msgspec.Struct):
    token: str | None = None
    access_token: str | None = None


def challenges_of(response: Response) -> Challenges:
    """Returns the schemes that a 401 offers, each with its parameters, from one header or several."""
    found: Challenges = {}
    parameters: dict[str, str] = {}
    for match in re.finditer(_PARAMETER_OR_SCHEME, response.headers.get("WWW-Authenticate", "")):
        name, quoted, bare = match.groups()
        if quoted is None and bare is None:
            found.setdefault(name.lower(), parameters := {})
        else:
            parameters[name.lower()] = bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
    return found


def _basic(credentials: Credentials) -> str:
    return "Basic " + base64.b64encode(f"{credentials.username}:{credentials.password}".encode()).decode()


def _ask(
    transport: Transport, method: str, bearer: dict[str, str], scopes: list[str], login: Credentials | None
) -> Response:
    realm = bearer.get("realm", "")
    fields = {"service": bearer["service"]} if bearer.get("service") else {}
    if method == "GET" or login is None:
        url = f"{realm}{'&' if '?' in realm else '?'}{urlencode({**fields, 'scope': scopes}, doseq=True)}"
        if login and login.identity_token:
            login = login._replace(password=login.identity_token)
        return transport.request("GET", url, {"Authorization": _basic(login)} if login else {})
    fields |= {"scope": " ".join(scopes), "client_id": "gpuexec"}
    if login.identity_token:
        fields |= {"grant_type": "refresh_token", "refresh_token": login.identity_token}
    else:
        fields |= {"grant_type": "password", "username": login.username, "password": login.password}
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    return transport.request("POST", realm, form, urlencode(fields).encode())


def _token(transport: Transport, bearer: dict[str, str], scope: str, login: Credentials | None) -> str:
    # A proxy may know the repository by another name, which the scope in its challenge gives.
    scopes = list(dict.fromkeys([*bearer.get("scope", "").split(), scope]))
    first, second = ("POST", "GET") if login and login.identity_token else ("GET", "POST")
    response = _ask(transport, first, bearer, scopes, login)
    if login and response.status in _WRONG_METHOD[first]:
        response.close()
        response = _ask(transport, second, bearer, scopes, login)
    if response.status != 200:
        raise Refused(transport.error_text(response))
    with suppress(ValueError, RecursionError):
        answer = msgspec.json.decode(transport.read(response, SMALL), type=_Token)
        if re.fullmatch(r"[!-~]+", token := answer.token or answer.access_token or ""):
            return token
    raise Refused("its token service gave no token")


def authorization(
    transport: Transport, challenges: Challenges, scope: str, login: Credentials | None
) -> dict[str, str]:
    """Returns the header that meets a challenge. It is empty if a password is wanted and there is none.

    `scope` says all that a token will be used for, since a registry need not say what one lacks."""
    if "bearer" in challenges:
        return {"Authorization": f"Bearer {_token(transport, challenges['bearer'], scope, login)}"}
    return {"Authorization": _basic(login)} if login else {}
