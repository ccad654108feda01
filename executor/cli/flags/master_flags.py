"""The flags that say how to reach a cluster's masters."""

import argparse
import os
import re
from typing import TYPE_CHECKING

from executor.config.submit import SubmitSettings
from isolators.errors import EXIT_USAGE, Invalid

# `ps` and `gpus` have these flags too, and must not pay for importing the framework unless they are used.
if TYPE_CHECKING:
    from executor.framework.access import Destination
    from executor.framework.task_builder import Deployment


def add_master_flags(parser: argparse.ArgumentParser, lists: str | None = None) -> None:
    """Adds --master and the flags for reaching it.

    A command that otherwise shows this host says in `lists` what it shows of a cluster. Its --master then
    needs no value."""
    add, text = parser.add_argument, "by default GPUEXEC_MASTER, else submit.master in the config"
    if lists:
        add("--master", nargs="?", const="", metavar="HOST:PORT|zk://...", help=f"list {lists}; {text}")
    else:
        add("--master", metavar="HOST:PORT|zk://...", help=text)
    add("--credential", metavar="FILE", help="a principal and its secret")
    add("--tls", action="store_true", help="use HTTPS with the masters and agents")
    add("--ca-file", metavar="FILE", help="the authority that signed their certificates")


def master_address(args: argparse.Namespace, settings: SubmitSettings) -> str | None:
    return args.master or os.environ.get("GPUEXEC_MASTER") or settings.master


def destination_from(args: argparse.Namespace, settings: SubmitSettings) -> "Destination":
    """Returns the cluster that the flags name. The config supplies whatever they leave out."""
    from executor.framework import leader
    from executor.framework.access import Destination

    def path(chosen: str | None) -> str | None:
        return chosen and os.path.abspath(os.path.expanduser(chosen))

    if not (address := master_address(args, settings)):
        raise Invalid(
            "no master is given", "Use --master HOST:PORT, or set submit.master in the config.", EXIT_USAGE
        )
    if re.search(r"[\x00-\x20\x7f]", role := getattr(args, "role", None) or settings.role):
        raise Invalid(f"{role!r} is not a role", "A role has no spaces.", EXIT_USAGE)
    master, is_https = leader.normalized(address)
    return Destination(
        master=master,
        role=role,
        credential=path(args.credential or settings.credential),
        tls=args.tls or settings.tls or is_https,
        ca_file=path(args.ca_file or settings.ca_file),
    )


def deployment_from(args: argparse.Namespace, settings: SubmitSettings) -> "Deployment":
    """Returns how agents are to start the executor. The config supplies whatever the flags leave out."""
    from executor.framework.task_builder import Deployment

    return Deployment(
        executor_image=args.executor_image or settings.executor_image,
        executor_command=args.executor_command or settings.executor_command,
        taskfs=getattr(args, "taskfs", None),
    )
