"""`gpuexec gpus --master` and `ps --master`: who holds which of a cluster's GPUs, and since when."""

import argparse
import os
import re
import time
from collections.abc import Iterator

from executor.cli.tables import print_json, print_table
from executor.config import load_config
from executor.config.submit import SubmitSettings
from executor.framework import leader, wording
from executor.framework.access import Destination
from executor.framework.cluster_view import AgentView, Holder, read_cluster
from isolators.errors import EXIT_USAGE, Invalid


def destination_from(args: argparse.Namespace, settings: SubmitSettings) -> Destination:
    def path(chosen: str | None) -> str | None:
        return chosen and os.path.abspath(os.path.expanduser(chosen))

    if not (address := args.master or os.environ.get("GPUEXEC_MASTER") or settings.master):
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


def _agents(args: argparse.Namespace) -> list[AgentView]:
    return read_cluster(destination_from(args, load_config(args.config).submit))


def _since(holder: Holder) -> tuple[str | None, str | None]:
    if not holder.since:
        return None, None
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(holder.since)), wording.clock(
        time.time() - holder.since
    )


def _gpu_rows(agent: AgentView) -> Iterator[tuple[object, ...]]:
    where, holders = (agent.hostname, agent.attributes.get("gpu_model")), [h for h in agent.holders if h.gpus]
    for holder in holders:
        uuids = ",".join(holder.gpu_uuids) or None
        yield *where, holder.gpus, holder.task_id, holder.name, holder.user, *_since(holder), uuids
    unseen = agent.gpus - agent.free_gpus - sum(holder.gpus for holder in holders)
    idle = "free" if agent.state == "active" else f"idle ({agent.state})"
    for count, text in (unseen, "held by no task that you can see"), (agent.free_gpus, idle):
        if count > 0:
            yield *where, count, text, *[None] * 5


def list_gpus(args: argparse.Namespace) -> int:
    agents = _agents(args)
    if args.json:
        print_json({"agents": agents})
        return 0
    free = sum(agent.free_gpus for agent in agents if agent.state == "active")
    print(f"{free} of {sum(agent.gpus for agent in agents)} GPUs are free")
    headings = "AGENT", "MODEL", "GPUS", "HOLDER", "NAME", "USER", "SINCE", "TIME", "UUIDS"
    print_table(headings, (row for agent in agents for row in _gpu_rows(agent)))
    return 0


def list_tasks(args: argparse.Namespace) -> int:
    if args.task or args.jobs or args.all or args.prometheus:
        remedy = "Leave out the other choices, or --master: a job's own record knows its master."
        raise Invalid("--master lists all of a cluster's live tasks", remedy, EXIT_USAGE)
    tasks = [holder for agent in _agents(args) for holder in agent.holders]
    if args.json:
        print_json(tasks)
        return 0
    health = {True: " (healthy)", False: " (unhealthy)", None: ""}
    rows = (
        (t.task_id, t.name, t.user, t.state + health[t.healthy], t.hostname, t.gpus, *_since(t), t.framework)
        for t in tasks
    )
    print_table(("TASK", "NAME", "USER", "STATE", "AGENT", "GPUS", "SINCE", "TIME", "FRAMEWORK"), rows)
    return 0
