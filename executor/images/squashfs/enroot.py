"""Reads and writes an image's config as enroot keeps it, in /etc/environment and the script /etc/rc."""

import re
import shlex
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from executor.images.model import MAX_METADATA_BYTES, ImageConfig, ImageError
from isolators.base.rootfs import Root

_ENVIRONMENT, _RC, _LOCAL_RC = "/etc/environment", "/etc/rc", "/etc/rc.local"
_WHOLE_CONFIG = "/etc/gpuexec-image.json"
"""Where `gpuexec image export` writes the whole config, since enroot's files cannot hold all of it."""

# The script that `enroot import` writes, less its comments, indents and empty lines.
_USUAL_RC = re.compile(
    r"""(?:mkdir -p "[^"$`\\]*" 2> /dev/null\n)?cd "([^"$`\\]*)" && unset OLDPWD \|\| exit 1
(?:if \[ -s /etc/rc\.local \]; then\n\. /etc/rc\.local\nfi\n)?if \[ \$# -gt 0 \]; then
exec +(.*)"\$@"\nelse\nexec\b(.*)\nfi"""
)
_QUOTED_WORDS = re.compile(r"(?:'[^']*'|\\'| )*+")


def text_of(rootfs: Root, path: str) -> str:
    return (rootfs.read(path, MAX_METADATA_BYTES) or b"").decode(errors="replace")


def commands_in(script: str) -> list[str]:
    return [line for line in map(str.strip, script.split("\n")) if line and not line.startswith("#")]


def _variables(text: str) -> list[str]:
    """Reads /etc/environment as pam_env does. Unlike enroot, it never fills in the host's variables."""
    found = (re.fullmatch(r"""(?:export )?([^\s=]+)=(["']?)(.*)\2""", line) for line in commands_in(text))
    return [f"{match[1]}={match[3]}" for match in found if match]


def _with_script(config: ImageConfig, rootfs: Root) -> ImageConfig:
    """Adds the command that /etc/rc runs to a config.

    enroot's usual script is taken apart, so that it needs no shell and a job can override each part."""
    usual = _USUAL_RC.fullmatch("\n".join(commands_in(text_of(rootfs, _RC))))
    if usual and not commands_in(text_of(rootfs, _LOCAL_RC)) and _QUOTED_WORDS.fullmatch(usual[2] + usual[3]):
        with suppress(ValueError):
            entrypoint, whole = shlex.split(usual[2]), shlex.split(usual[3])
            if whole[: len(entrypoint)] == entrypoint:
                return replace(
                    config, working_dir=usual[1], entrypoint=entrypoint, cmd=whole[len(entrypoint) :]
                )
    return replace(config, entrypoint=["/bin/sh", _RC], cmd=None)


def files_for(config: ImageConfig) -> dict[str, bytes]:
    entrypoint, workdir = config.entrypoint or [], shlex.quote(config.working_dir or "/")
    script = f"""mkdir -p {workdir} 2> /dev/null
cd {workdir} || exit 1
[ $# -gt 0 ] || set -- {shlex.join(config.cmd or ([] if entrypoint else ["/bin/sh"]))}
exec {shlex.join(entrypoint)} "$@"
"""
    lines = "".join(f"{entry}\n" for entry in config.env or () if "\n" not in entry)
    return {_RC: script.encode(), _ENVIRONMENT: lines.encode(), _WHOLE_CONFIG: msgspec.json.encode(config)}


def exported_config(rootfs: Root) -> ImageConfig | None:
    data = rootfs.read(_WHOLE_CONFIG, MAX_METADATA_BYTES)
    try:
        return msgspec.json.decode(data, type=ImageConfig) if data else None
    except (ValueError, RecursionError) as error:
        raise ImageError(f"its {_WHOLE_CONFIG} is bad: {error}", "Export it again.") from error


def read_config(rootfs: Root) -> ImageConfig:
    """Returns the image's config. enroot's files win over an exported config if someone has changed them."""
    exported = exported_config(rootfs)
    config, written = exported or ImageConfig(), files_for(exported) if exported else {}
    if (text := text_of(rootfs, _ENVIRONMENT)).encode() != written.get(_ENVIRONMENT):
        config = replace(config, env=_variables(text))
    if rootfs.is_file(_RC) and text_of(rootfs, _RC).encode() != written.get(_RC):
        config = _with_script(config, rootfs)
    return config
