"""The rarer flags of `docker run`. Each works, changes nothing here, or is refused with what to do
instead."""

import argparse
import os
from typing import Any

from msgspec.structs import replace

from executor.config import Config
from executor.job import publishing
from executor.job.docker_spellings import truth
from executor.job.flags import add_rare_job_flags, argument_type, duration
from executor.job.keys.supervision import DockerCheck, LogSettings
from executor.job.model import Job
from executor.job.request import TaskRequest
from isolators.base import log
from isolators.base.storage import read_text
from isolators.base.units import LONGEST_SECONDS, Duration, Size
from isolators.errors import EXIT_USAGE, Invalid, describe_os_error
from isolators.gpu.request import GpuRequest

_CPU_PERIOD_US = 100_000
_GPU_RUNTIMES, _OCI_RUNTIMES = ("nvidia", "gpuexec"), ("crun", "runc")
_ARCHITECTURES = {"amd64": "x86_64", "x86-64": "x86_64", "arm64": "aarch64"}

_ON_A_SLICE = "Set it on gpuexec's own cgroup, which the task is below, as with `systemd-run --scope -p`."
_BY_PORT = "Publish ports with -p, and use the host's address."
# Each entry has some flags, why they cannot work, and what to do instead.
_REFUSED = (
    (
        "--device-cgroup-rule",
        "a rule could open GPUs that the task does not hold",
        "Name each with --device.",
    ),
    (
        "--pid",
        "the end of its own PID namespace is what ends a task",
        "Use `gpuexec exec` to see its processes.",
    ),
    ("--cgroup-parent", "a task stays below its caller's cgroup", "Start gpuexec in that cgroup."),
    (
        "--blkio-weight --blkio-weight-device --device-read-bps --device-read-iops --device-write-bps "
        "--device-write-iops",
        "gpuexec sets no limit on disk traffic",
        _ON_A_SLICE,
    ),
    ("--cpu-rt-period --cpu-rt-runtime", "gpuexec sets no real-time budget", "Use --ulimit rtprio=N."),
    ("--memory-reservation", "gpuexec sets only a hard limit on memory", "Use -m."),
    (
        "--memory-swappiness",
        "cgroup v2 has no such setting",
        "With -m a task has no swap; --swap gives it some.",
    ),
    ("--kernel-memory", "the kernel's memory counts as the task's own", "Use -m."),
    ("--oom-kill-disable", "a task out of memory would hang and keep its GPUs", "Give it more with -m."),
    ("--oom-score-adj", "a task has its caller's score", "Start it with `choom -n N -- gpuexec run`."),
    (
        "--cpu-count --cpu-percent --io-maxbandwidth --io-maxiops",
        "it is for Windows",
        "Leave it out; --cpus limits the CPU.",
    ),
    ("--ip --ip6 --link-local-ip --mac-address", "a task has no address that others can reach", _BY_PORT),
    ("--link --network-alias --net-alias", "tasks share no network but the host's", _BY_PORT),
    ("--domainname", "gpuexec sets no NIS domain", "Give --hostname the full name."),
    (
        "--sysctl",
        "a task's /proc/sys is read-only",
        "Set it on the host, and use its network and --ipc host.",
    ),
    ("--volumes-from", "an ended task keeps no mounts", "Give both tasks the same -v NAME:PATH."),
    ("--use-api-socket", "it gives the task root on the host", "If you mean that, mount the socket with -v."),
    ("--annotation", "nothing here reads the runtime's annotations", "Use --label."),
    ("-a --attach", "all three streams are always connected", "Redirect those that you do not want."),
    ("--detach-keys", "a task in the foreground cannot be left", "Use -d, and then `gpuexec exec -it`."),
)
# These flags are accepted only with a value that says what gpuexec does anyway. Each entry has those values,
# why no other value works, and what to do instead.
_AS_IT_IS = {
    "--uts": (("host", "private"), "a task has the host's name", "Use --hostname."),
    "--userns": (("host",), "root makes no user namespace", "Run gpuexec as another user to get one."),
    "--cgroupns": (
        ("private",),
        "a task sees only its own cgroups",
        "Mount /sys/fs/cgroup elsewhere with -v.",
    ),
    "--isolation": (("default",), "the others are for Windows", "Leave it out."),
    "--volume-driver": (
        ("local",),
        "volumes are local folders",
        "Mount the storage on the host, and use -v.",
    ),
    "--log-driver": (
        ("json-file", "local", "none"),
        "logs are plain files",
        "Pipe the output, or `gpuexec logs -f`, to where you want it.",
    ),
}


def _unsupported(flag: str, why: str, way_round: str) -> Invalid:
    return Invalid(f"{flag} is not supported: {why}", way_round, EXIT_USAGE)


def refusal(flag: str) -> Invalid:
    """Returns the error for a flag that the parser lacks, with the reason if it is one of Docker's."""
    for flags, why, way_round in _REFUSED:
        if flag in flags.split():
            return _unsupported(flag, why, way_round)
    return Invalid(f"unrecognized arguments: {flag}", "See `gpuexec run --help`.", EXIT_USAGE)


def truth_of(flag: str, value: str) -> bool:
    """Reads the value of a switch that is written as Docker allows, such as --rm=false."""
    try:
        is_on = truth(value, flag)
    except ValueError as error:
        raise Invalid(str(error), "Leave the value out.", EXIT_USAGE) from error
    if is_on or flag not in ("--sig-proxy", "--disable-content-trust"):
        return is_on
    if flag == "--sig-proxy":
        raise _unsupported("--sig-proxy=false", "a task ends with its `run`", "Use -d and `gpuexec logs -f`.")
    raise _unsupported(f"{flag}=false", "gpuexec checks no signatures", "Name the image by its digest.")


def add_docker_flags(parser: argparse.ArgumentParser) -> None:
    add_rare_job_flags(parser)
    parser.set_defaults(has_docker_flags=True)
    add = parser.add_argument_group("more of Docker's flags").add_argument
    add("--runtime", metavar="nvidia|crun|runc", help="nvidia gives all GPUs, unless --gpus is given")
    add("-P", "--publish-all", action="store_true", help="publish each exposed port under a free number")
    add("--expose", action="append", default=[], metavar="PORT", help="one more for -P")
    add("--stop-timeout", type=int, metavar="SECONDS", help="as --kill-grace")
    add("--memory-swap", metavar="SIZE", help="memory and swap together")
    add("--cpu-quota", type=int, metavar="MICROSECONDS", help="as --cpus, for each period")
    add("--cpu-period", type=int, metavar="MICROSECONDS")
    add("--storage-opt", action="append", default=[], metavar="size=SIZE", help="as --disk")
    add("--health-cmd", metavar="COMMAND", help="a check whose result `ps` shows")
    for name in ("interval", "timeout", "start-period"):
        add(f"--health-{name}", type=duration, default=0, metavar="DURATION")
    add("--health-start-interval", type=duration, help=argparse.SUPPRESS)
    add("--health-retries", type=int, default=0, metavar="N")
    add("--no-healthcheck", action="store_true", help="do not run the image's")
    add("--cidfile", metavar="FILE", help="write the task's id there")
    add("--log-opt", action="append", default=[], metavar="max-size=SIZE|max-file=N")
    add("--platform", type=argument_type(_own_platform), metavar="linux/ARCH", help="must be this host's")
    add("-q", "--quiet", action="store_true", help="show no warnings")
    for flag in ("--sig-proxy", "--disable-content-trust"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _AS_IT_IS:
        add(flag, help=argparse.SUPPRESS)


def _own_platform(text: str) -> str:
    asked, machine = text.lower().removeprefix("linux").strip("/").partition("/")[0], os.uname().machine
    if _ARCHITECTURES.get(asked, asked) not in ("", machine):
        raise ValueError(f"{text} is not this host's {machine}, and only its own programs can use its driver")
    return text


def _visible_gpus(job: Job) -> GpuRequest:
    """Returns the GPUs for `--runtime nvidia`, from NVIDIA_VISIBLE_DEVICES as NVIDIA's runtime would.

    Only the job's own variable counts, because an image must not grant itself GPUs."""
    asked = job.env.get("NVIDIA_VISIBLE_DEVICES", "all").strip()
    return GpuRequest() if asked in ("", "none", "void") else GpuRequest.parse(f"device={asked}")


def _swap(total: str, memory: Size | None) -> Size:
    """Converts Docker's --memory-swap, which counts memory and swap together, into swap alone."""
    if not memory:
        raise ValueError("--memory-swap needs -m")
    if total == "-1":
        return Size(int(read_text("/proc/meminfo").partition("SwapTotal:")[2].split()[0]) << 10)
    if (size := Size.parse(total) or memory) < memory:
        raise ValueError("--memory-swap counts the memory too, so it cannot be less than -m")
    return Size(size - memory)


def _options(entries: list[str], flag: str, *known: str) -> dict[str, str]:
    options = dict(entry.partition("=")[::2] for entry in entries)
    if unknown := options.keys() - set(known):
        raise _unsupported(f"{flag} {min(unknown)}", f"it takes only {' and '.join(known)}", "Leave it out.")
    return options


def _job_changes(args: argparse.Namespace, job: Job, config: Config) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if args.runtime in _GPU_RUNTIMES and args.gpus is None and not job.gpus:
        changes["gpus"] = _visible_gpus(job)
    if args.publish_all and args.network != "host":
        changes["publish"] = *job.publish, *args.expose, publishing.EXPOSED
    if (seconds := args.stop_timeout) is not None:
        changes["kill_grace"] = Duration.parse(LONGEST_SECONDS if seconds < 0 else seconds)
    if args.memory_swap:
        changes["swap"] = _swap(args.memory_swap, job.memory)
    if (args.cpu_quota or 0) > 0:
        changes["cpus"] = args.cpu_quota / (args.cpu_period or _CPU_PERIOD_US)
    if size := _options(args.storage_opt, "--storage-opt", "size").get("size"):
        changes["disk"] = Size.parse(size)
    if (options := _options(args.log_opt, "--log-opt", "max-size", "max-file")) or args.log_driver == "none":
        logs = job.logs or config.logs
        changes["logs"] = LogSettings(
            destination="console" if args.log_driver == "none" else logs.destination,
            max_size=Size.parse(options.get("max-size", int(logs.max_size))),
            backups=int(options.get("max-file", logs.backups + 1)) - 1,
        )
    return changes


def applied(args: argparse.Namespace, job: Job, config: Config) -> tuple[Job, Config]:
    """Returns the job and the config as Docker's flags change them. --quiet takes effect here too."""
    for flag, (values, why, way_round) in _AS_IT_IS.items():
        if (value := getattr(args, flag[2:].replace("-", "_"))) and value not in values:
            raise _unsupported(f"{flag} {value}", why, way_round)
    if args.runtime in _OCI_RUNTIMES:
        config = replace(config, runtime=replace(config.runtime, program=args.runtime))
    elif args.runtime and args.runtime not in _GPU_RUNTIMES:
        raise _unsupported(f"--runtime {args.runtime}", "gpuexec drives only crun and runc", "Leave it out.")
    if args.quiet:
        log.show_from(log.ERROR)
    try:
        return replace(job, **_job_changes(args, job, config)), config
    except ValueError as error:
        raise Invalid(f"the command line: {error}", "Correct it.", EXIT_USAGE) from error


def completed(args: argparse.Namespace, request: TaskRequest) -> TaskRequest:
    """Adds Docker's health check, which is not a key of a job, and writes the --cidfile."""
    test = ("NONE",) if args.no_healthcheck else ("CMD-SHELL", args.health_cmd) if args.health_cmd else None
    times = (
        round(seconds * 1e9)
        for seconds in (args.health_interval, args.health_timeout, args.health_start_period)
    )
    interval, timeout, start_period = times
    if args.cidfile and not request.dry_run:
        try:
            with open(args.cidfile, "x") as file:
                file.write(request.id)
        except OSError as error:
            problem = f"cannot write the --cidfile: {describe_os_error(error)}"
            raise Invalid(problem, "Name a new file in a folder that exists.", EXIT_USAGE) from error
    return replace(
        request,
        docker_check=DockerCheck(test, interval, timeout, start_period, args.health_retries),
    )
