"""The Container Device Interface's format, as far as we use it, and where our specs are."""

import os
import zlib
from contextlib import suppress
from glob import glob
from typing import NamedTuple

import msgspec
from msgspec import Struct

from executor.integrations.installation import HOOKS_MODULE
from isolators.base import storage
from isolators.errors import step

KIND = "nvidia.com/gpu"
_FOLDERS = ("/etc/cdi", "/var/run/cdi")


class _Part(Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class DeviceNode(_Part, frozen=True):
    path: str
    type: str
    major: int
    minor: int
    permissions: str


class CdiMount(_Part, frozen=True):
    host_path: str
    container_path: str
    type: str
    options: tuple[str, ...]


class Hook(_Part, frozen=True):
    hook_name: str
    path: str
    args: tuple[str, ...]
    env: tuple[str, ...]


class ContainerEdits(_Part, frozen=True):
    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[CdiMount, ...] = ()
    hooks: tuple[Hook, ...] = ()


class CdiDevice(_Part, frozen=True):
    name: str
    container_edits: ContainerEdits


class Spec(_Part, frozen=True):
    """A CDI spec file: devices by name, and the edits that a container gets with them."""

    cdi_version: str
    kind: str
    devices: tuple[CdiDevice, ...]
    container_edits: ContainerEdits


class _AnySpec(Struct):
    kind: str = ""


class _Written(storage.Record):
    path: str


class Installed(NamedTuple):
    specs: dict[str, Spec]
    damaged: list[str]


def render(spec: Spec, path: str = "") -> bytes:
    if path.endswith(".yaml"):
        return msgspec.yaml.encode(spec)
    return msgspec.json.format(msgspec.json.encode(spec)) + b"\n"


def write(spec: Spec, path: str, state_dir: str) -> None:
    """Writes a spec so that it appears whole, since engines watch the folder. Its path is noted for `doctor`
    and `gc`."""
    path = os.path.abspath(path)
    with step(f"write {path}"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        storage.write_atomically(path, render(spec, path))
        os.chmod(path, 0o644)
        notes = storage.make_folder(f"{state_dir}/cdi")
        storage.write_record(f"{notes}/{zlib.crc32(os.fsencode(path)):08x}.json", _Written(path=path))


def _our_spec(path: str, content: bytes, *, was_written: bool) -> Spec | None:
    """Decodes a spec if it is gpuexec's, and raises if it is damaged. Other vendors' specs are in the same
    folders, and one may have replaced ours."""
    decode = (msgspec.yaml if path.endswith(".yaml") else msgspec.json).decode
    if HOOKS_MODULE.encode() not in content and (not was_written or decode(content)):
        return None
    spec = decode(content, type=Spec)
    return spec if any(HOOKS_MODULE in hook.args for hook in spec.container_edits.hooks) else None


def _read_by_engines() -> list[str]:
    return [path for folder in _FOLDERS for end in ("json", "yaml") for path in glob(f"{folder}/*.{end}")]


def of_others() -> list[str]:
    """Returns the paths of the specs that engines read, and that offer NVIDIA's GPUs with no lease."""
    found = []
    for path in filter(os.path.isfile, _read_by_engines()):
        # An engine passes over a spec that it cannot read.
        with suppress(OSError, msgspec.DecodeError, RecursionError), open(path, "rb") as file:
            decode, content = (msgspec.yaml if path.endswith(".yaml") else msgspec.json).decode, file.read()
            if HOOKS_MODULE.encode() not in content and decode(content, type=_AnySpec).kind == KIND:
                found.append(path)
    return found


def installed(state_dir: str) -> Installed:
    """Finds gpuexec's specs: those in the engines' folders, and those that `write` put elsewhere."""
    names = storage.list_folder(notes := f"{state_dir}/cdi")
    records = filter(None, (storage.read_record(f"{notes}/{name}", _Written) for name in names))
    written = [os.path.realpath(record.path) for record in records]
    found = Installed({}, [])
    for path in filter(os.path.isfile, dict.fromkeys([*map(os.path.realpath, _read_by_engines()), *written])):
        try:
            with suppress(OSError), open(path, "rb") as file:
                if spec := _our_spec(path, file.read(), was_written=path in written):
                    found.specs[path] = spec
        except (msgspec.DecodeError, RecursionError):
            found.damaged.append(path)
    return found
