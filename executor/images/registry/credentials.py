"""Registry credentials from `docker login` and `podman login`, and from their credential helpers."""

import os
import warnings
from typing import Any, NamedTuple

from executor import documents
from executor.images.registry.deadline import deadline
from isolators.errors import Failure

_HELPER_SECONDS = 60.0


class Credentials(NamedTuple):
    username: str = ""
    password: str = ""
    identity_token: str = ""


def _login_files() -> list[str]:
    env, home = os.environ.get, os.path.expanduser("~")
    runtime = env("XDG_RUNTIME_DIR")
    paths = (
        env("REGISTRY_AUTH_FILE") or "",
        f"{env('DOCKER_CONFIG') or f'{home}/.docker'}/config.json",
        f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json",
        f"{env('XDG_CONFIG_HOME') or f'{home}/.config'}/containers/auth.json",
    )
    return list(filter(os.path.isfile, paths))


def _for_repository(logins: dict[str, Any], registry: str, repository: str) -> dict[str, Any]:
    """Keeps only the logins that serve this repository, since Docker's SDK takes any for the whole host's.

    Podman keeps a login for a folder of a registry as HOST/FOLDER, and the longest that fits counts."""
    name, host = f"{registry}/{repository}/", registry.partition("/")[0]
    if fitting := [key for key in logins if key != host and name.startswith(f"{key}/")]:
        return {host: logins[max(fitting, key=len)]}
    whole = ("", "v1", "v2")
    return {k: v for k, v in logins.items() if "://" in k or k.partition("/")[2].strip("/") in whole}


def _from_file(path: str, registry: str, repository: str) -> Credentials | None:
    from docker import auth

    try:
        config = documents.parse(documents.read_bytes(path), "json", path)
        config["auths"] = _for_repository(config.get("auths") or {}, registry, repository)
        wanted = {key: config[key] for key in ("auths", "credsStore", "credHelpers") if config.get(key)}
        # The SDK's warning of a missing helper is followed by an error that says the same.
        with warnings.catch_warnings(action="ignore"), deadline(_HELPER_SECONDS):
            found = auth.load_config(None, wanted).resolve_authconfig(registry) if wanted else None
    # The SDK lets all kinds of error through from a malformed entry or a helper.
    except Exception as error:
        problem = error.problem if isinstance(error, Failure) else error
        raise Failure(f"cannot read the credentials for {registry}: {problem}", f"Check {path}.") from error
    entry = {key.lower(): value for key, value in (found or {}).items()}
    credentials = Credentials(*(entry.get(key) or "" for key in ("username", "password", "identitytoken")))
    return credentials if any(credentials) else None


def host_login(registry: str, repository: str) -> Credentials | None:
    """Returns this host's credentials for a repository, from the first login file that has any."""
    return next(filter(None, (_from_file(path, registry, repository) for path in _login_files())), None)
