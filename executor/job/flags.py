"""The flags that describe a job, shared by `run`, `submit` and the executor."""

import argparse
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from executor import documents
from executor.documents import env_file
from executor.job.job_file import read_job, with_absolute_paths
from executor.job.model import Job
from isolators.base import log
from isolators.base.units import Duration
from isolators.errors import EXIT_USAGE, Invalid, brief

_PLAIN_FLAGS = (
    *("image", "pull", "name", "gpus", "cpus", "cpu_shares", "memory", "swap", "pids", "shm_size", "disk"),
    *("user", "workdir", "entrypoint", "kill_grace", "network", "read_only", "near_gpus", "deadline"),
    *("instances", "gang", "retries", "placement", "priority", "stop_all", "warn_signal", "inherit"),
    *("ipc", "hostname", "cpuset_cpus", "cpuset_mems", "stop_signal", "restart", "gpu_memory", "rdma"),
    *("init", "privileged"),
)
_ADDED_TO_THE_FILES = (
    *("tmpfs", "devices", "capabilities", "files", "constraints", "publish", "groups", "drop_capabilities"),
    *("extra_hosts", "dns", "dns_search", "dns_options"),
)

T = TypeVar("T")


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser for argparse, which shows an error's text only if it is an ArgumentTypeError."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return checked


duration = argument_type(Duration.parse)


def add_job_arguments(parser: argparse.ArgumentParser, *, with_rare: bool = True) -> None:
    parser.usage = "%(prog)s [OPTIONS] [JOB] [-- COMMAND...]"
    parser.add_argument("job", nargs="*", metavar="JOB", help="a TOML, YAML or JSON file; flags override it")
    add_job_flags(parser, with_rare=with_rare)


def add_rare_job_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that few commands use. To start sooner, `run` adds them only on an unknown flag."""
    add = parser.add_argument
    add("--mount", action="append", metavar="type=bind|volume|tmpfs,source=...,target=...")
    add("--group-add", dest="groups", action="append", metavar="GROUP")
    add("--cap-drop", dest="drop_capabilities", action="append", metavar="NAME")
    add("--security-opt", action="append", metavar="seccomp=unconfined|no-new-privileges[=false]")
    add(
        "--privileged", action="store_const", const=True, help="every capability and device, but no other GPU"
    )
    add("--init", action=argparse.BooleanOptionalAction, help="without an init, the command is PID 1")
    add("--cpuset-cpus", metavar="LIST", help="the CPUs to keep to, such as 0-3,8")
    add("--cpuset-mems", metavar="LIST", help="the NUMA nodes whose memory to use")
    add("--rdma", metavar="auto|all|none|NAME,...", help="RDMA devices; by default those near its GPUs")
    add("--hostname", metavar="NAME", help="by default the host's")
    add("--add-host", dest="extra_hosts", action="append", metavar="NAME:ADDRESS")
    add("--dns", action="append", metavar="ADDRESS")
    add("--dns-search", action="append", metavar="DOMAIN")
    add("--dns-option", "--dns-opt", dest="dns_options", action="append", metavar="OPTION")
    add("--stop-signal", metavar="SIGNAL", help="by default the image's, else TERM")
    add("-l", "--label", action="append", metavar="K=V", help="for `ps --json` and `usage --by label:K`")
    add("--label-file", action="append", metavar="FILE", help="a label on each line")
    add("--restart", metavar="no|always|on-failure[:N]", help="run the command again when it ends")


def add_job_flags(parser: argparse.ArgumentParser, *, with_rare: bool = True) -> None:
    add = parser.add_argument
    add("--image", metavar="REF", help="a registry reference, an archive, an OCI layout or a rootfs folder")
    add("--pull", metavar="missing|always|never")
    add("--gpus", metavar="N|all|device=ID,...", help="the GPUs to grant; by default none")
    add("--gpu-memory", metavar="SIZE", help="a share of one GPU, such as 8g, in place of --gpus")
    add("--cpus", metavar="X", help="how many CPUs")
    add("-m", "--memory", metavar="SIZE", help="how much memory, such as 4g")
    add("-c", "--cpu-shares", metavar="N", help="its weight when CPUs are scarce")
    add("--swap", metavar="SIZE", help="swap on top of the memory; by default none")
    add("--pids-limit", dest="pids", metavar="N")
    add("--shm-size", metavar="SIZE")
    add("--disk", metavar="SIZE", help="how much it may write to its root and sandbox")
    add("--ulimit", dest="rlimits", action="append", default=[], metavar="NAME=SOFT[:HARD]")
    add("--near-gpus", action="store_const", const=True, help="keep to the CPUs and memory beside its GPUs")
    add("--tmpfs", action="append", default=[], metavar="PATH[:OPTIONS]")
    add("--device", dest="devices", action="append", default=[], metavar="HOST[:PATH][:rw]")
    add("--cap-add", dest="capabilities", action="append", default=[], metavar="NAME")
    add("--read-only", action="store_const", const=True, help="mount the image read-only")
    add("--network", "--net", metavar="host|private|none", help="by default the host's; with -p, private")
    add("-p", "--publish", action="append", metavar="[[ADDRESS:]HOST_PORT:]PORT[/udp]")
    add("--ipc", metavar="private|host", help="host shares the host's IPC and /dev/shm")
    add("-e", "--env", action="append", default=[], metavar="K=V", help="K alone passes on your own value")
    add("--env-file", action="append", default=[], metavar="FILE", help="a variable on each line")
    add(
        "--secret",
        action="append",
        default=[],
        metavar="NAME[=env:VARIABLE|=file:PATH]",
        help="a variable that is kept out of records and logs",
    )
    add(
        "--file",
        dest="files",
        action="append",
        default=[],
        metavar="SOURCE[:PATH]",
        help="carry a small file into the task's sandbox",
    )
    add("-v", "--volume", action="append", default=[], metavar="HOST|NAME:PATH[:ro]")
    add("-u", "--user", metavar="USER[:GROUP]")
    add("-w", "--workdir", metavar="FOLDER")
    add("--entrypoint", metavar="PROGRAM", help="replaces the image's; empty for none")
    add("--deadline", metavar="DURATION", help="kill the task after this long")
    add("--name", help="names the task in messages")
    add("--kill-grace", metavar="DURATION", help="how long a stopped task has before SIGKILL")
    add("--stop-all", action="store_const", const=True, help="send the stop signal to every process")
    add("--warn-signal", metavar="SIGNAL@DURATION", help="signal the command this long before the deadline")
    if with_rare:
        add_rare_job_flags(parser)


def _from_file(words: list[str]) -> Job:
    if not words:
        return Job()
    if len(words) > 1 or (documents.syntax_of(words[0]) is None and not os.path.isfile(words[0])):
        raise Invalid(
            f"{' '.join(words)!r} is not a job file",
            "Put the command after --, and name an image with --image.",
            EXIT_USAGE,
        )
    return read_job(words[0])


def variables(entries: list[str], environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Reads `-e` entries. A NAME alone takes its value from `environ`, and is skipped if it is unset."""
    pairs = (entry.partition("=") for entry in entries)
    return {
        name: value if equals else environ[name] for name, equals, value in pairs if equals or name in environ
    }


def _secrets(entries: list[str]) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in entries)
    sources = {name: source if equals else f"env:{name}" for name, equals, source in pairs}
    if not all(source.startswith(("env:", "file:")) for source in sources.values()):
        raise Invalid(
            "--secret takes no value, since every user can read a command line",
            "Write NAME, NAME=env:VARIABLE or NAME=file:PATH.",
            EXIT_USAGE,
        )
    return sources


def _labels(args: argparse.Namespace) -> dict[str, str]:
    files, entries = (getattr(args, key, None) or [] for key in ("label_file", "label"))
    entries = [*(entry for path in files for entry in env_file.entries(path)), *entries]
    return dict(entry.partition("=")[::2] for entry in entries)


def _respelt(given: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags' values with Docker's spellings turned into job keys."""
    # A path alone is a volume with no name.
    volumes = [
        f":{text}:volume" if text[:1] == "/" and ":" not in text else text for text in given["volumes"]
    ]
    given = given | {"volumes": volumes} | ({"pids": 0} if given.get("pids") == "-1" else {})
    mounts, options = (getattr(args, key, None) or [] for key in ("mount", "security_opt"))
    is_plain = given.get("network", "none") == "none" and given.get("ipc", "host") == "host"
    if is_plain and not (mounts or options or given["devices"]):
        return given
    from executor.job.docker_spellings import translated

    try:
        return given | translated(given, mounts, options)
    except ValueError as error:
        problem, _, remedy = str(error).partition("; ")
        remedy = f"{remedy[:1].upper()}{remedy[1:]}." if remedy else "Correct it."
        raise Invalid(brief(problem), remedy, EXIT_USAGE) from error


def job_from(args: argparse.Namespace) -> Job:
    """Returns the job that a command line describes: its job file, with its flags laid over that.

    A relative path starts at the job file's folder, or for a flag at the current folder."""
    return with_flags(_from_file(args.job), args, ".", os.environ)


def with_flags(job: Job, args: argparse.Namespace, folder: str, environ: Mapping[str, str]) -> Job:
    """Lays the flags over the job. Their paths start at `folder`, and `-e NAME` looks in `environ`."""
    given: dict[str, Any] = {
        key: getattr(args, key) for key in _PLAIN_FLAGS if getattr(args, key, None) is not None
    }
    given |= {"command": args.command} if args.command else {}
    env = variables(
        [*(entry for path in args.env_file for entry in env_file.entries(path)), *args.env], environ
    )
    given |= {"env": env, "secrets": _secrets(args.secret), "volumes": args.volume, "rlimits": args.rlimits}
    given |= {key: getattr(args, key, None) or [] for key in _ADDED_TO_THE_FILES}
    given |= {"labels": _labels(args), "after": getattr(args, "after", None) or []}
    given = _respelt(given, args)
    flags = with_absolute_paths(documents.convert(given, Job, "the command line"), folder)
    replaced = {volume.container_path for volume in flags.volumes}
    volumes = (*(v for v in job.volumes if v.container_path not in replaced), *flags.volumes)
    changes = {key: getattr(flags, key) for key in given}
    changes |= {key: getattr(job, key) + changes[key] for key in _ADDED_TO_THE_FILES}
    changes |= {key: getattr(job, key) | changes[key] for key in ("env", "secrets", "rlimits", "labels")}
    changes["after"] = job.awaited_jobs + flags.awaited_jobs
    changes["volumes"] = volumes
    if given.get("network") == "host":
        changes["publish"] = ()
        if job.publish or args.publish or getattr(args, "publish_all", False):
            log.warning("with --network host, no port is published: each of the task's is open on the host")
    if args.command:
        changes |= {"processes": (), "order": ()}
    try:
        return replace(job, **changes)
    except ValueError as error:
        remedy = "Leave out the flag, or change the job."
        raise Invalid(f"a flag conflicts with the job: {brief(str(error))}", remedy, EXIT_USAGE) from error
