"""The proxies that Docker's client is set up to give every container, from the `proxies` of its config."""

from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

import msgspec

from isolators.base import log

_USUAL_DAEMON = "unix:///var/run/docker.sock"
_KINDS = "http", "https", "ftp", "all", "no"


class _ClientConfig(msgspec.Struct):
    proxies: dict[str, dict[str, str | None]] | None = None


def variables(path: str, content: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that `docker run` would set, given the content of the client's config file."""
    try:
        tables = msgspec.json.decode(content, type=_ClientConfig).proxies or {}
    except (ValueError, RecursionError) as error:
        log.warning("the task gets none of the proxies in %s, which is malformed: %s", path, error)
        return {}
    table = tables.get(environ.get("DOCKER_HOST") or _USUAL_DAEMON, tables.get("default", {}))
    # Docker is written in Go, where a key may have any case.
    values = {key.lower(): value for key, value in table.items()}
    lower = {f"{kind}_proxy": value for kind in _KINDS if (value := values.get(f"{kind}proxy"))}
    return lower | {name.upper(): value for name, value in lower.items()}


def passwords_in(addresses: Iterable[str]) -> Iterator[str]:
    """Yields the password in each proxy's address, as it is written and as it is meant."""
    for address in addresses:
        login = (address.partition("://")[2] or address).rpartition("@")[0]
        # A login with no colon is a token.
        if password := login.split(":", 1)[-1]:
            yield from (password, unquote(password))
