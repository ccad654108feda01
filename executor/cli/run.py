"""`gpuexec run`: runs a task on this host, with no cluster."""

import argparse
import os

from msgspec.structs import replace

from executor.cli.flags.project_flags import add_project_flags, make_output_folder, with_project
from executor.config import load_config, state_folder
from executor.integrations.schedulers import check_stays_inside, scheduler_of
from executor.job import packing
from executor.job.flags import add_job_arguments, duration, job_from
from executor.job.keys.supervision import DockerCheck
from executor.job.model import Job
from executor.job.request import Outcome, TaskRequest
from executor.supervisor.local_run import LocalRun, local_request
from isolators.base import log
from isolators.base.cgroups.host_cgroups import is_v2
from isolators.base.storage import read_text
from isolators.errors import EXIT_USAGE, Cause, Invalid


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, with_rare=False)
    parser.usage = "%(prog)s [OPTIONS] IMAGE [COMMAND...]\n       %(prog)s [OPTIONS] [JOB] [-- COMMAND...]"
    parser.set_defaults(has_docker_flags=False)
    add_project_flags(parser)
    add = parser.add_argument
    add("-d", "--detach", action="store_true", help="print the task's id once it has started, and leave")
    add("--rm", action="store_true", help="when it ends, remove its files, logs and line in `ps --all`")
    add("--wait", type=duration, default=0.0, metavar="DURATION", help="queue this long for GPUs or --resume")
    add(
        "--backend",
        choices=("oci", "docker", "host"),
        help="by default the config's with an image, and host without",
    )
    add("-i", "--interactive", action="store_true", help="pass standard input on; with -d, keep it open")
    add("-t", "--tty", action="store_true", help="give the command a terminal")
    add("--dry-run", action="store_true", help="show what would be mounted, allowed and set")


def _is_news(outcome: Outcome, job: Job, *, is_detached: bool) -> bool:
    """Says whether the task's end deserves a message.

    A single command's exit code speaks for itself. Like a shell, gpuexec is silent about Ctrl-C and a closed
    pipe."""
    has_failed = outcome.exit_code and outcome.cause is not Cause.KILLED
    is_signalled = outcome.signal not in (None, "SIGINT", "SIGPIPE")
    return bool(outcome.remedy or is_signalled or (has_failed and (job.processes or is_detached)))


def _with_dockers_proxies(request: TaskRequest) -> TaskRequest:
    """Gives a task with an image the proxies that `docker run` would give it."""
    path = f"{os.environ.get('DOCKER_CONFIG') or os.path.expanduser('~/.docker')}/config.json"
    if not request.has_image or '"proxies"' not in (content := read_text(path)).lower():
        return request
    from executor.job import docker_proxies

    proxies = docker_proxies.variables(path, content, os.environ)
    passwords = tuple(docker_proxies.passwords_in(proxies.values()))
    return replace(request, base_env={**request.base_env, **proxies}, passwords=passwords)


def main(args: argparse.Namespace) -> int:
    job, config = packing.packed(with_project(job_from(args), args)), load_config(args.config)
    if args.has_docker_flags:
        from executor.cli.flags import docker_flags

        job, config = docker_flags.applied(args, job, config)
    if job.instances > 1:
        log.warning("the job has %d instances, and only number %d runs here", job.instances, job.instance)
    if (args.interactive or args.tty) and job.processes:
        problem = "-i and -t are for a single command, and the job has `processes`"
        raise Invalid(problem, "Leave them out, and use `gpuexec exec -it` once the task runs.", EXIT_USAGE)
    detach = None
    if args.detach and not args.dry_run:
        from executor.supervisor.detach import into_background

        detach = into_background(keeps_input_open=args.interactive)
    holder = f"`gpuexec run`{f' {job.name!r}' if job.name else ''} (pid {os.getpid()})"
    request = replace(
        _with_dockers_proxies(local_request(job, holder, state_folder())),
        tty=args.tty,
        takes_input=args.interactive,
        scheduler=scheduler_of(os.environ),
        backend=args.backend,
        wait=args.wait,
        config_flags=args.config,
        resume_wait=args.wait,
        dry_run=args.dry_run,
        docker_check=DockerCheck(),
        is_forgotten=args.rm,
        is_detached=detach is not None,
        output=None if args.dry_run else args.output,
    )
    if args.has_docker_flags:
        request = docker_flags.completed(args, request)
    if os.geteuid() == 0:
        check_stays_inside(os.environ, job.resources(config.resources).controllers, is_v2=is_v2())
    make_output_folder(request.output)
    outcome = LocalRun(request, config, detach).run()
    for note in outcome.notes:
        log.warning("the driver reported %s", note)
    for usage in outcome.gpu_usage:
        log.info(
            "%s: mean utilisation %s%%, peak memory %s bytes",
            usage.uuid,
            usage.mean_utilization,
            usage.peak_memory,
        )
    log.at(log.ERROR if _is_news(outcome, job, is_detached=bool(detach)) else log.INFO, "%s", outcome.message)
    return outcome.exit_code
