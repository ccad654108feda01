"""The flags that say how to reach a cluster's masters."""

import argparse
import os
import re
from typing import TYPE_CHECKING

from executor.config.submit import SubmitSettings
from isolators.errors import EXIT_USAGE, Invalid

# `ps` and `gpus` have these flags too, and must not pay for importing the scheduler unless they are used.
if TYPE_CHECKING:
    from executor.scheduler.protocol import Choices
    from executor.scheduler.store.records import Destination


def add_master_flags(parser: argparse.ArgumentParser, lists: str | None = None) -> None:
    """Adds --master and the flags for reaching it.

    A command that otherwise shows this host says in `lists` what it shows of a cluster. Its --master then
    needs no value."""
    add, text = parser.add_argument, "by default GPUEXEC_MASTER, else submit.master in the config"
    if lists:
        add("--master", nargs="?", const="", metavar="HOST:PORT|zk://...", help=f"list {lists}; {text}")
    else:
        add(
            "--master",
            metavar="HOST:PORT|zk://...",
            help=f"{text}; with none, jobs run on the scheduler's host",
        )
    add("--credential", metavar="FILE", help="a principal and its secret")
    add("--tls", action="store_true", help="use HTTPS with the masters and agents")
    add("--ca-file", metavar="FILE", help="the authority that signed their certificates")


def master_address(args: argparse.Namespace, settings: SubmitSettings) -> str | None:
    return args.master or os.environ.get("GPUEXEC_MASTER") or settings.master


def add_deployment_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--role", help="the role to ask for offers in; by default *")
    add(
        "--executor-image", metavar="NAME", help="run the executor in this image, from `gpuexec bundle image`"
    )
    add("--executor-command", metavar="SHELL", help="what the agent runs; by default gpuexec-executor")


def choices_from(args: argparse.Namespace, settings: SubmitSettings | None = None) -> "Choices":
    """Returns the cluster that the flags name. `settings`, if given, supply whatever they leave out."""
    from executor.scheduler.protocol import Choices

    given = {key: getattr(args, key, None) or None for key in Choices.__struct_fields__}
    given["master"] = given["master"] or os.environ.get("GPUEXEC_MASTER") or None
    choices = Choices(**given).with_full_paths()
    if settings:
        choices = choices.laid_over(Choices.of(settings))
    if re.search(r"[\x00-\x20\x7f]", choices.role or ""):
        raise Invalid(f"{choices.role!r} is not a role", "A role has no spaces.", EXIT_USAGE)
    if not choices.master:
        return choices
    from executor.scheduler.pools.mesos.api.leader import with_plain_master

    return with_plain_master(choices)


def destination_from(args: argparse.Namespace, settings: SubmitSettings) -> "Destination":
    if (destination := choices_from(args, settings).destination) is None:
        raise Invalid(
            "no master is given", "Use --master HOST:PORT, or set submit.master in the config.", EXIT_USAGE
        )
    return destination
