"""`gpuexec bundle`: packs the executor for agents."""

import argparse
import os
import re
import shlex
import sys

from executor.cli.main import add_verb
from executor.config import load_config, state_folder
from executor.images.writer import write_image
from executor.packaging import launcher_dir
from executor.packaging.bundle import ENVIRONMENT, executor_tree
from executor.packaging.single_file import write_executable
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, one_line, step

_EVERY_TASK = "every task, since this Mesos has no executor of its own"


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    image = add_verb(verbs, "image", "write the executor's own image, with no Docker and no network")
    for verb in (
        image,
        add_verb(verbs, "executor", "write the executor as one executable file, as Aurora wants it"),
    ):
        verb.add_argument("-o", "--output", required=True, metavar="FILE")
    image.add_argument(
        "--name", metavar="NAME[:TAG]", help="by default the file's name, as a Mesos agent expects"
    )
    folder = add_verb(verbs, "launcher-dir", "make an agent's --launcher_dir, with gpuexec as mesos-executor")
    folder.add_argument(
        "--from", dest="source", required=True, metavar="DIR", help="Mesos's own, such as /usr/libexec/mesos"
    )
    folder.add_argument("-o", "--output", required=True, metavar="DIR")


def _image_name(args: argparse.Namespace) -> str:
    """Returns the image's name. By default that is the file's, because a Mesos agent finds an image by it."""
    stem = os.path.basename(args.output).removesuffix(".tar")
    is_name = re.compile(r"[a-z0-9]+([._/-]+[a-z0-9]+)*(:\w[\w.-]*)?").fullmatch
    name = args.name or (stem if is_name(stem) else "gpuexec")
    if not is_name(name):
        raise Invalid(f"{name!r} is not an image name", "Write one like gpuexec:1.", EXIT_USAGE)
    return str(name)


def _write_launcher_dir(source: str, folder: str) -> None:
    whose = "tasks with GPUs" if launcher_dir.write(source, folder, state_folder()) else _EVERY_TASK
    flag = shlex.quote(f"--launcher_dir={os.path.abspath(folder)}")
    print(
        one_line(f"gpuexec: wrote {folder}: with {flag}, an agent has gpuexec run {whose}"), file=sys.stderr
    )


def main(args: argparse.Namespace) -> int:
    if args.verb == "launcher-dir":
        _write_launcher_dir(args.source, args.output)
        return 0
    path, name = args.output, _image_name(args) if args.verb == "image" else None
    if not os.path.isdir(os.path.dirname(path) or ".") or (os.path.exists(path) and not os.path.isfile(path)):
        raise Invalid(f"cannot write {path}", "Name a regular file in a folder that exists.", EXIT_USAGE)
    tree = executor_tree(load_config(args.config).runtime)
    with step(f"write {path}"):
        if name:
            write_image(path, name, tree, {"Env": ENVIRONMENT, "Cmd": ["gpuexec-executor"]})
        else:
            write_executable(path, tree)
    what = f"image {name}" if name else "the executor"
    print(one_line(f"gpuexec: wrote {path}: {what}, {Size(os.path.getsize(path))}"), file=sys.stderr)
    return 0
