"""`gpuexec simulate`: runs a command on a simulated GPU host."""

import argparse
import sys

from executor.simulator.machine import simulate
from executor.simulator.scenario import Scenario
from executor.simulator.scenario_file import read_scenario
from isolators.errors import EXIT_USAGE, Invalid

_KEYS = ("gpus", "driver", "layout", "open_time", "real_nvml")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    add = parser.add_argument
    add("--gpus", metavar="N", help="how many GPUs; by default 2")
    add("--driver", metavar="VERSION", help=f"by default {Scenario().driver}")
    add("--layout", help="whose packaging of the driver; by default ubuntu")
    add("--open-time", metavar="DURATION", help="how long opening a GPU takes; by default no time")
    add("--real-nvml", metavar="FOLDER", help="run NVIDIA's own libnvidia-ml and nvidia-smi, unpacked there")
    add("--scenario", metavar="FILE", help="a scenario, or a report of `gpus check`; flags override it")
    add("--mesos", action="store_true", help="start a real Mesos master and GPU agent first")
    add(
        "--private-network",
        action=argparse.BooleanOptionalAction,
        help="give the host only a loopback of its own; by default only with --mesos",
    )
    add("--cgroup-v1", action="store_true", help="on a cgroup v2 machine, give it v1, as Mesos 1.11 needs")


def main(args: argparse.Namespace) -> int:
    if not args.command:
        raise Invalid("there is no command to run", "Give one after --, such as `-- nvidia-smi`.", EXIT_USAGE)
    scenario = read_scenario(args.scenario, {key: getattr(args, key) for key in _KEYS if getattr(args, key)})
    gpus = "1 GPU" if len(scenario.boards) == 1 else f"{len(scenario.boards)} GPUs"
    print(f"gpuexec: simulated host: {gpus}, driver {scenario.driver}", file=sys.stderr)
    # Whoever can reach the simulated Mesos master can run anything as root, so by default nobody can.
    private_network = args.mesos if args.private_network is None else args.private_network
    return simulate(
        scenario, args.command, private_network=private_network, force_v1=args.cgroup_v1, mesos=args.mesos
    )
