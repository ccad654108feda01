"""`gpuexec image`: the image store."""

import argparse
import os
import sys
import time
from typing import Any

from executor import cleanup
from executor.cli.main import add_verb
from executor.cli.tables import add_json_flag, print_json, print_table
from executor.config import Config, load_config, state_folder
from executor.images.request import ImageRequest
from executor.images.resolve import resolve_image, stored_name
from executor.images.store.collect import Collector, collecting
from executor.job.flags import argument_type, duration
from executor.state import records
from isolators.base import storage, userns
from isolators.base.units import Size
from isolators.errors import EXIT_USAGE, Invalid, one_line

_SHORT_ID = 12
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
    add_json_flag(add_verb(verbs, "ls", "list the stored images"))
    add_verb(verbs, "rm", "remove images that are not in use").add_argument(
        "images", nargs="+", metavar="REF|ID"
    )
    gc = add_verb(
        verbs, "gc", "remove unused layers, and the least recently used images that are over the limit"
    )
    gc.add_argument(
        "--max-size", type=argument_type(Size.parse), metavar="SIZE", help="by default images.max_size"
    )
    gc.add_argument("--all", action="store_true", help="remove every image that is not in use")


def _pull(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    if args.constraints or args.gpus or args.role:
        raise Invalid("agents are chosen, but no cluster is", "Add --master HOST:PORT.", EXIT_USAGE)
    if os.geteuid() != 0:
        userns.enter()
    for reference in args.images:
        with cleanup.stand_in(state_dir, "`gpuexec image pull`") as record:
            hold = records.holder(state_dir, record.id)
            request = ImageRequest(
                reference=reference, state_dir=state_dir, settings=config.images, hold=hold, pull="always"
            )
            image = resolve_image(request)
        print(
            f"sha256:{image.id}"
            if image.id
            else one_line(
                f"{reference} is a {'folder' if image.layers else 'squashfs file'}, which is used where it is"
            )
        )


def _export(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    from executor.cli.image_export import export

    export(args.image, args.output, config, state_dir)


def _ls(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    with storage.locked(state_dir, shared=True):
        store = Collector(state_dir, records.in_use(state_dir))
    entries: list[dict[str, Any]] = [
        {
            "reference": image.record.reference,
            "id": f"sha256:{image.record.id}",
            "digest": image.record.stamp if image.record.stamp.startswith("sha256:") else None,
            "size": image.size,
            "layers": len(image.record.diff_ids),
            "last_used": image.last_used,
            "in_use": image.folder in store.in_use,
        }
        for image in reversed(store.images)
    ]
    if args.json:
        print_json({"size": store.size, "max_size": config.images.max_size, "images": entries})
        return

    def used(entry: dict[str, Any]) -> str:
        return (
            "in use"
            if entry["in_use"]
            else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
        )

    rows = [(e["reference"], e["id"][7 : 7 + _SHORT_ID], Size(e["size"]), used(e)) for e in entries]
    print_table(("IMAGE", "ID", "SIZE", "LAST USED"), rows)
    print(f"gpuexec: the store holds {Size(store.size)} of {config.images.max_size}", file=sys.stderr)


def _rm(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    with collecting(state_dir) as store:
        for name in args.images:
            prefix = name.removeprefix("sha256:")
            found = [
                i
                for i in store.images
                if i.record.reference == name or (len(prefix) >= _SHORT_ID and i.record.id.startswith(prefix))
            ]
            if not (found := found or [i for i in store.images if i.record.reference == stored_name(name)]):
                raise Invalid(f"the store has no image {name}", "`gpuexec image ls` lists them.")
            for image in found:
                store.remove(image)
                print(one_line(image.record.reference))


def _gc(args: argparse.Namespace, config: Config, state_dir: str) -> None:
    with collecting(state_dir) as store:
        store.shrink_to(
            config.images.max_size if args.max_size is None else args.max_size,
            # An archive that is gone can never be asked for again.
            lambda i: (
                not args.all
                and (not i.record.reference.startswith("/") or os.path.exists(i.record.reference))
            ),
        )
    for reference in store.removed:
        print(one_line(reference))


def main(args: argparse.Namespace) -> int:
    config = load_config(args.config)
    if args.verb == "pull" and args.master is not None:
        from executor.cli import image_cluster

        return image_cluster.pull(args, config)
    cleanup.recover(state_dir := state_folder())
    {"pull": _pull, "export": _export, "ls": _ls, "rm": _rm, "gc": _gc}[args.verb](args, config, state_dir)
    return 0
