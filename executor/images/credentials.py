"""Registry credentials from Docker's config file and its credential helpers."""

import os
import warnings
from typing import NamedTuple

from isolators.errors import Failure


class Credentials(NamedTuple):
    username: str = ""
    password: str = ""
    identity_token: str = ""


def from_docker_config(registry: str) -> Credentials | None:
    folder = os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker")
    if not os.path.isfile(path := f"{folder}/config.json"):
        return None
    from docker import auth

    from executor import documents

    try:
        config = documents.parse(documents.read_bytes(path), "json", path)
        wanted = {key: config[key] for key in ("auths", "credsStore", "credHelpers") if config.get(key)}
        # Its warning of a missing helper is followed by an error that says the same.
        with warnings.catch_warnings(action="ignore"):
            found = auth.load_config(None, wanted).resolve_authconfig(registry) if wanted else None
    # The SDK lets all kinds of error through from a malformed entry or a helper.
    except Exception as error:
        problem = error.problem if isinstance(error, Failure) else error
        raise Failure(f"cannot read the credentials for {registry}: {problem}", f"Check {path}.") from error
    entry = {key.lower(): value for key, value in (found or {}).items()}
    credentials = Credentials(*(entry.get(key) or "" for key in ("username", "password", "identitytoken")))
    return credentials if any(credentials) else None
