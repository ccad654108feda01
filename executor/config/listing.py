"""A config as a flat list of keys and values: what is in force, and how two configs differ."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from executor import documents
from executor.config import Config, ConfigFlags, config_documents, state_folder
from executor.config.layers import Layer, Stack
from isolators.base import log

_PASSWORD = re.compile(r"(://[^:/@]*:)[^/\s]*(?=@)")
# A proxy's address needs no scheme, and a login with no colon is a token.
_PROXYS_PASSWORD = re.compile(r"^((?:\w+://)?(?:[^:@]*:)?).*(?=@)", re.DOTALL)


class Setting(NamedTuple):
    """One value in force."""

    key: str
    value: Any
    source: str
    """The files or the variable that the value comes from, or `default`."""


def _leaves(table: dict[str, Any], *above: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, *above, key)
        elif (*above, key) != ("roles",):
            yield (*above, key), value


def _dotted(keys: tuple[str, ...]) -> str:
    return ".".join(key if key.replace("_", "").isalnum() else json.dumps(key) for key in keys)


def _without_passwords(key: str, value: Any) -> Any:
    """Returns a setting's value with `***` for the password of each address in it."""
    if isinstance(value, list | tuple):
        return [_without_passwords(key, item) for item in value]
    if not isinstance(value, str):
        return value
    return (_PROXYS_PASSWORD if key == "images.proxy" else _PASSWORD).sub(r"\1***", value)


def settings_in_force(flags: ConfigFlags, role: str | None) -> list[Setting]:
    """Lists every setting for a task of that Mesos role, then the roles with tables, and the state folder."""
    stack = Stack(Config, config_documents(flags))
    chosen_by = "--config" if flags else "GPUEXEC_CONFIG" if os.environ.get("GPUEXEC_CONFIG") else None

    def source(layer: Layer | None) -> str:
        if layer is None:
            return "default"
        return f"{layer.name} ({chosen_by})" if chosen_by else layer.name

    if role and stack.layers(role) == stack.layers():
        log.warning("the config has no table for the role %s", role)
    settings = [
        Setting(
            _dotted(keys),
            _without_passwords(_dotted(keys), value),
            " + ".join(map(source, stack.origins(keys, role))),
        )
        for keys, value in _leaves(documents.plain(stack.resolve(role)))
    ]
    with_roles = dict.fromkeys(source(layer) for layer in stack.layers() if layer.has(["roles"]))
    settings.append(Setting("roles", stack.roles, " + ".join(with_roles) or "default"))
    is_named = os.environ.get("GPUEXEC_STATE_DIR")
    settings.append(Setting("state folder", state_folder(), "GPUEXEC_STATE_DIR" if is_named else "default"))
    return settings


def changed_settings(before: Config, after: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value of each key that differs."""
    old, new = (dict(_leaves(documents.plain(config))) for config in (before, after))
    values = {_dotted(keys): (old.get(keys), new.get(keys)) for keys in old | new}
    # A table that is empty on one side shows through the keys that it has on the other.
    return {
        key: (_without_passwords(key, was), _without_passwords(key, now))
        for key, (was, now) in values.items()
        if was != now and {} not in (was, now)
    }
