"""`gpuexec image`: pulls, exports, lists and removes images."""

import argparse
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from executor import cleanup
from executor.cli.flags.master_flags import choices_from, destination_from
from executor.cli.main import add_verb
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import Config, load_config, state_folder
from executor.images import upkeep
from executor.job.flags import argument_type, duration
from executor.launch import image_without_task
from isolators.base import log
from isolators.base.units import Size
from isolators.errors import EXIT_LAUNCH_FAILED, EXIT_USAGE, Failure, Invalid, one_line, step

if TYPE_CHECKING:
    from executor.images.shared.collect import SharedImage

_COLUMNS = "IMAGE", "ID", "SIZE", "LAST USED"
_AS_FOR_SUBMIT = {
    "--role": "ROLE",
    "--credential": "FILE",
    "--ca-file": "FILE",
    "--executor-image": "NAME",
    "--executor-command": "SHELL",
}


def _add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on a cluster").add_argument
    add("--master", metavar="HOST:PORT|zk://...", help="pull on every fitting agent, and not on this host")
    add("--constraint", dest="constraints", action="append", metavar="ATTRIBUTE=VALUE")
    add("--gpus", type=int, metavar="N", help="only on agents that have this many; the pull holds none")
    add("--wait", type=duration, metavar="DURATION", help="for a busy agent to have room; by default 60s")
    add("-u", "--user", help="for agents whose policy does not allow the image's own")
    for flag, metavar in _AS_FOR_SUBMIT.items():
        add(flag, metavar=metavar, help="as for submit")
    add("--tls", action="store_true", help="as for submit")


def configure(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True)
    pull = add_verb(verbs, "pull", "bring images into the store, or up to date")
    pull.add_argument("images", nargs="+", metavar="REF")
    _add_cluster_flags(pull)
    export = add_verb(verbs, "export", "write an image as one squashfs file, which runs with no unpacking")
    export.add_argument("image", metavar="REF")
    export.add_argument("-o", "--output", required=True, metavar="FILE.sqsh")
    add_json_flag(ls := add_verb(verbs, "ls", "list the stored images"))
    rm = add_verb(verbs, "rm", "remove images that are not in use")
    rm.add_argument("images", nargs="+", metavar="REF|ID")
    gc = add_verb(
        verbs, "gc", "remove unused layers, and the least recently used images that are over the limit"
    )
    gc.add_argument(
        "--max-size",
        type=argument_type(Size.parse),
        metavar="SIZE",
        help="by default images.max_size; with --shared, no limit",
    )
    gc.add_argument("--all", action="store_true", help="remove every image that is not in use")
    for verb in (ls, rm, gc):
        verb.add_argument(
            "--shared", action="store_true", help="in images.shared_store, and not on this host"
        )
    gc.add_argument(
        "--verify", action="store_true", help="with --shared, read every image and remove damaged ones"
    )


def _pull_on_agents(args: argparse.Namespace, config: Config) -> int:
    from executor.scheduler.pools.mesos.errands import cluster_pull

    destination, deployment = (
        destination_from(args, config.submit),
        choices_from(args, config.submit).deployment,
    )
    jobs = [cluster_pull.job_for(reference, args.user, args.constraints) for reference in args.images]
    code = 0
    for pulled in cluster_pull.pull(jobs, destination, deployment, args.gpus or 0, args.wait):
        if pulled.problem:
            log.error("%s", one_line(f"{pulled.hostname}: {pulled.problem}"))
            code = EXIT_LAUNCH_FAILED
        else:
            print(one_line(f"{pulled.hostname} has {pulled.image}"), flush=True)
    return code


def _for_each(names: list[str], action: Callable[[str], None]) -> int:
    """Acts on every image, even after one has failed, and returns the exit code of the first failure."""
    code = 0
    for name in names:
        try:
            action(name)
        except Failure as failure:
            log.error("%s", failure)
            code = code or failure.exit_code
    return code


def _pull(args: argparse.Namespace, config: Config, state_dir: str) -> int:
    if args.constraints or args.gpus or args.role:
        raise Invalid("agents are chosen, but no cluster is", "Add --master HOST:PORT.", EXIT_USAGE)

    def pull(reference: str) -> None:
        image = image_without_task.pull(reference, config.images, state_dir, waits_for_publisher=True)
        if image.id:
            print(f"sha256:{image.id}")
        else:
            kind = "folder" if image.layers else "squashfs file"
            print(one_line(f"{reference} is a {kind}, which is used where it is"))

    return _for_each(args.images, pull)


def _export(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    from executor.images.squashfs.export import export

    holder = "`gpuexec image export`"
    with (
        step(f"write {args.output}"),
        image_without_task.requesting(args.image, config.images, state_dir, holder) as request,
    ):
        export(partial(image_without_task.mount, request), args.output)


def _row(name: str, size: object, image: "upkeep.ListedImage | SharedImage") -> tuple[object, ...]:
    used = "in use" if image.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(image.last_used))
    return name, image.id.removeprefix("sha256:")[: upkeep.SHORT_ID], size, used


def _ls(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    size, images = upkeep.listing(state_dir)
    if args.json:
        print_json({"size": size, "max_size": config.images.max_size, "images": images})
        return
    print_table(
        _COLUMNS,
        (_row(each.reference, "shared" if each.shared else Size(each.size), each) for each in images),
    )
    print(f"gpuexec: the store holds {Size(size)} of {config.images.max_size}", file=sys.stderr)


def _rm(args: argparse.Namespace, config: Config, state_dir: str) -> int:
    def remove(name: str) -> None:
        upkeep.remove(state_dir, [name], lambda reference: print(one_line(reference)))

    return _for_each(args.images, remove)


def _gc(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    if args.verify:
        raise Invalid("only the shared store can be verified", "Add --shared.", EXIT_USAGE)
    max_size = config.images.max_size if args.max_size is None else args.max_size
    for reference in upkeep.collect_garbage(state_dir, max_size, removes_all=args.all):
        print(one_line(reference))


def _ls_shared(args: argparse.Namespace, images: "list[SharedImage]") -> None:
    size = sum(image.size for image in images)
    if args.json:
        print_json({"size": size, "images": images})
        return
    print_table(_COLUMNS, (_row(image.reference or "(damaged)", Size(image.size), image) for image in images))
    print(f"gpuexec: the shared store holds {Size(size)}", file=sys.stderr)


def _in_shared_store(args: argparse.Namespace, config: Config) -> None:
    from executor.images.shared import collect

    if args.verb == "ls":
        _ls_shared(args, collect.listing(config.images))
        return
    if args.verb == "rm":
        removed = collect.remove(config.images, args.images, upkeep.SHORT_ID)
    else:
        removed = collect.collect_garbage(
            config.images, 0 if args.all else args.max_size, verifies=args.verify
        )
    for image in removed:
        print(one_line(image.name))


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    if args.verb == "pull" and args.master is not None:
        return _pull_on_agents(args, config)
    if getattr(args, "shared", False):
        _in_shared_store(args, config)
        return 0
    cleanup.recover(state_dir := state_folder())
    if args.verb in ("pull", "rm"):
        return {"pull": _pull, "rm": _rm}[args.verb](args, config, state_dir)
    {"export": _export, "ls": _ls, "gc": _gc}[args.verb](args, config, state_dir)
    return 0
