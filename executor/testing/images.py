"""Small images for tests, made of this machine's own programs, so that none has to be pulled."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from executor.images.writer import Tree, write_image
from executor.packaging.bundle import shared_libraries
from isolators.base import programs as installed

_USUAL = ("sh", "cat", "echo", "env", "false", "grep", "id", "ls", "mkdir", "rm", "sleep", "touch", "true")


def write_small_image(
    path: Path, programs: Iterable[str], files: Mapping[str, str | bytes], env: Mapping[str, str]
) -> None:
    """Writes an image with a few tools, these additions and no driver.

    The image is named after its file, as a Mesos agent expects."""
    binaries = {}
    for name in (*_USUAL, *programs):
        if (found := installed.find_program(name)) is None:
            raise FileNotFoundError(f"there is no program {name!r} on this machine to put in the image")
        binaries[f"/bin/{Path(name).name}"] = Path(found)
    tree: Tree = {"/tmp": None, "/etc/passwd": b"root:x:0:0::/:/bin/sh\n", "/etc/group": b"root:x:0:\n"}
    tree |= shared_libraries(list(binaries.values()))
    tree |= binaries
    for name, content in files.items():
        tree[str(Path("/", name))] = content.encode() if isinstance(content, str) else content
    variables = {"PATH": installed.SYSTEM_PATH, **env}
    path.parent.mkdir(exist_ok=True)
    config = {"Env": [f"{name}={value}" for name, value in variables.items()], "Cmd": ["sh"]}
    write_image(str(path), path.stem, tree, config)
