"""Turns the job flags that have a language of their own in Docker into a job's keys."""

import csv
from collections.abc import Iterable
from typing import Any

from isolators.base.volumes import Volume

_MOUNT_ALIASES = {"src": "source", "dst": "target", "destination": "target", "ro": "readonly"}
_TMPFS_OPTIONS = {"tmpfs-size": "size", "tmpfs-mode": "mode"}
_MOUNT_KEYS = {
    "bind": {"source", "bind-propagation", "bind-create-src"},
    "volume": {"source", "volume-nocopy", "volume-label"},
    "tmpfs": set(_TMPFS_OPTIONS),
}
_MOUNT_DEFAULTS = {("volume-driver", "local"), ("bind-recursive", "enabled"), ("bind-nonrecursive", "false")}
_NETWORKS = dict.fromkeys(("bridge", "default", "private", "slirp4netns", "pasta"), "private")
_GPU_KIND = "nvidia.com/gpu="


def truth(word: str, flag: str) -> bool:
    if word.lower() not in ("", "1", "t", "true", "0", "f", "false"):
        raise ValueError(f"{flag} is true or false, not {word!r}")
    return word.lower() in ("", "1", "t", "true")


def mount(text: str) -> Volume | str:
    """Reads a `--mount` flag, as a volume or as an entry of `tmpfs`."""
    pairs = (field.strip().partition("=") for field in next(csv.reader(text.splitlines()[:1]), ()) if field)
    fields = {_MOUNT_ALIASES.get(key.lower(), key.lower()): value for key, _, value in pairs}
    fields = dict(fields.items() - _MOUNT_DEFAULTS)
    kind, target, source = (
        fields.pop("type", "volume").lower(),
        fields.pop("target", ""),
        fields.get("source"),
    )
    if kind not in _MOUNT_KEYS:
        raise ValueError(f"--mount type={kind} is not supported; unpack its files, and use type=bind")
    if unknown := fields.keys() - _MOUNT_KEYS[kind] - {"readonly", "consistency"}:
        raise ValueError(
            f"--mount type={kind} does not take {min(unknown)}; for other storage, or a part of a volume, "
            "mount it on the host and use type=bind"
        )
    if not target or (kind == "bind" and not source):
        raise ValueError(f"--mount {text} needs a {'source' if target else 'target'}=PATH")
    flags = {
        key for key in ("readonly", "volume-nocopy", "bind-create-src") if truth(fields.get(key, "0"), key)
    }
    words = {"ro"} if "readonly" in flags else set()
    if kind == "tmpfs":
        words |= {f"{ours}={fields[key]}" for key, ours in _TMPFS_OPTIONS.items() if key in fields}
        return f"{target}:{','.join(sorted(words))}"
    words |= {fields.get("bind-propagation", "rprivate"), kind}
    if "volume-nocopy" in flags:
        words.add("nocopy")
    if "bind-create-src" in flags and source:
        words, source = words - {"bind"}, source if source.startswith(("/", "~")) else f"./{source}"
    return Volume.checked(source or "", target, words, text)


def security_options(entries: Iterable[str]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for entry in entries:
        name, _, value = entry.partition("=" if "=" in entry else ":")
        if name == "no-new-privileges":
            keys["no_new_privileges"] = truth(value, name)
        elif name == "seccomp" and value in ("unconfined", "builtin"):
            keys["seccomp"] = value.replace("builtin", "default")
        elif name == "seccomp":
            raise ValueError(
                "--security-opt seccomp takes no profile of your own; add the capability that a system call "
                "needs with --cap-add, or use seccomp=unconfined"
            )
        # gpuexec gives a task no AppArmor profile and no SELinux label to begin with.
        elif (name, value) not in (("apparmor", "unconfined"), ("label", "disable")):
            raise ValueError(
                f"--security-opt {entry} is not supported: gpuexec sets only seccomp and no-new-privileges; "
                "leave it out, or confine gpuexec itself"
            )
    return keys


def network(name: str, publish: list[str]) -> dict[str, Any]:
    name = name.strip().lower()
    if name not in ("host", "none", *_NETWORKS):
        raise ValueError(
            f"--network {name} is not host, private or none, and tasks share no other network; "
            "publish ports with -p, and use the host's address"
        )
    return {"network": _NETWORKS.get(name, name), "publish": [] if name == "host" else publish}


def ipc(mode: str) -> str:
    if mode not in ("", "host", "private", "shareable"):
        raise ValueError(
            f"--ipc {mode} is not host or private; to share memory, use --ipc host in each task, "
            "or give one job several `processes`"
        )
    return "host" if mode == "host" else "private"


def cdi_devices(entries: list[str], gpus: str | None) -> dict[str, Any]:
    """Returns the job keys for `--device` entries, among which a GPU's CDI name is a request for that GPU."""
    names = [entry for entry in entries if "=" in entry and not entry.startswith("/")]
    if other := next((name for name in names if not name.startswith(_GPU_KIND)), None):
        raise ValueError(f"--device {other} is a CDI name, and no spec is read; give its nodes under /dev")
    if names and gpus:
        raise ValueError(f"both --gpus and --device {names[0]} ask for GPUs; keep one")
    ids = [name.removeprefix(_GPU_KIND) for name in names]
    asked = {"gpus": "all" if "all" in ids else f"device={','.join(ids)}"} if ids else {}
    return asked | {"devices": [entry for entry in entries if entry not in names]}


def translated(given: dict[str, Any], mounts: list[str], options: list[str]) -> dict[str, Any]:
    """Returns the job keys that Docker's spellings change. `given` has the flags' values as typed."""
    keys = security_options(options) | cdi_devices(given["devices"], given.get("gpus"))
    if "network" in given:
        keys |= network(given["network"], given["publish"])
    if "ipc" in given:
        keys["ipc"] = ipc(given["ipc"])
    parsed = list(map(mount, mounts))
    keys["volumes"] = [*given["volumes"], *(each for each in parsed if isinstance(each, Volume))]
    return keys | {"tmpfs": [*given["tmpfs"], *(each for each in parsed if isinstance(each, str))]}
