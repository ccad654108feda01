"""`gpuexec ps`: lists this host's tasks, the jobs that were submitted from here, or a cluster's tasks."""

import argparse

from executor.cli.flags.master_flags import add_master_flags, destination_from
from executor.cli.flags.scheduler_flags import add_scheduler_flag, where_from
from executor.cli.printing.tables import add_json_flag, print_json, print_table
from executor.config import load_config, state_folder
from executor.handles import lookup
from executor.handles.contract import Status
from isolators.errors import EXIT_USAGE, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="ID", help="only this task, or this job's instances")
    parser.add_argument("-a", "--all", action="store_true", help="ended ones too, with their sizes")
    parser.add_argument("--jobs", action="store_true", help="list your submitted jobs")
    parser.add_argument(
        "--prometheus", action="store_true", help="print metrics for the node exporter's textfile collector"
    )
    add_json_flag(parser)
    add_master_flags(parser, "a cluster's tasks")
    add_scheduler_flag(parser)


def _list_cluster(args: argparse.Namespace) -> None:
    from executor.cli.printing import cluster
    from executor.scheduler.pools.mesos.cluster_view import read_cluster

    if args.task or args.jobs or args.all or args.prometheus:
        remedy = "Leave out the other choices, or --master: a job's own record knows its master."
        raise Invalid("--master lists all of a cluster's live tasks", remedy, EXIT_USAGE)
    agents = read_cluster(destination_from(args, load_config(args.config).submit))
    cluster.print_tasks(agents, as_json=args.json)


def _status(args: argparse.Namespace) -> Status:
    if args.task:
        find = lookup.find_job if args.jobs else lookup.find
        return find(args.task, where_from(args)).status()
    if args.jobs or args.scheduler:
        return lookup.status_of_jobs(where_from(args), ended_too=args.all)
    return lookup.status_of_tasks(ended_too=args.all and not args.prometheus)


def _print_metrics(status: Status, args: argparse.Namespace) -> None:
    from executor.observer import inventory, metrics

    if status.measurements is None:
        raise Invalid("--prometheus is for this host's tasks", "Use --json.", EXIT_USAGE)
    host = inventory.read_inventory(args.config, state_dir := state_folder())
    print(metrics.render(state_dir, host, metrics.ask_queue(state_dir), *status.measurements), end="")


def main(args: argparse.Namespace) -> int:
    if args.master is not None:
        _list_cluster(args)
        return 0
    status = _status(args)
    if args.prometheus:
        _print_metrics(status, args)
    elif args.json:
        print_json(status.entries)
    else:
        print_table(status.headings, status.rows)
    if status.missing:
        raise status.missing
    return 0
