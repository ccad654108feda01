"""Reads what Aurora's scheduler sends an executor: an AssignedTask, with the job's configuration inside."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from executor import documents
from executor.aurora import thrift
from executor.job.keys.supervision import Destination
from isolators.base.units import LONGEST_SECONDS
from isolators.errors import Invalid, brief

Seconds = Annotated[float, Meta(ge=0, le=LONGEST_SECONDS)]
Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
# Templates repeat these names, so a long one would make a small job huge. Mesos limits an id likewise.
Name = Annotated[str, Meta(max_length=255)]


class Rotation(Struct):
    log_size: Annotated[int, Meta(ge=0, le=1 << 50)] = 100 << 20
    backups: int = 5


class Logger(Struct):
    destination: Destination | None = None
    mode: str | None = None
    rotate: Rotation | None = None


class ThermosProcess(Struct):
    name: str
    cmdline: str
    max_failures: int = 1
    daemon: bool = False
    ephemeral: bool = False
    final: bool = False
    min_duration: Seconds = 5
    logger: Logger | None = None


class ThermosOrder(Struct):
    order: tuple[str, ...] = ()


class ThermosTask(Struct):
    processes: Annotated[list[ThermosProcess], Meta(min_length=1)]
    constraints: tuple[ThermosOrder, ...] = ()
    max_failures: int = 1
    max_concurrency: int = 0
    finalization_wait: Seconds = 30


class HttpChecker(Struct):
    endpoint: str = "/health"
    expected_response: str = "ok"
    expected_response_code: int = 0


class ShellChecker(Struct):
    shell_command: str


class Checkers(Struct):
    http: HttpChecker = field(default_factory=HttpChecker)
    shell: ShellChecker | None = None


class HealthConfig(Struct):
    health_checker: Checkers = field(default_factory=Checkers)
    initial_interval_secs: Seconds = 15
    interval_secs: Seconds = 10
    timeout_secs: Seconds = 1
    max_consecutive_failures: Count = 0
    min_consecutive_successes: int = 1


class HttpLifecycle(Struct):
    port: str = "health"
    graceful_shutdown_endpoint: str = "/quitquitquit"
    graceful_shutdown_wait_secs: Seconds = 5
    shutdown_endpoint: str = "/abortabortabort"
    shutdown_wait_secs: Seconds = 5


class Lifecycle(Struct):
    http: HttpLifecycle | None = None


class Announcement(Struct):
    primary_port: str = "http"
    portmap: Annotated[dict[str, str | int], Meta(max_length=1000)] | None = None
    zk_path: str | None = None


class AuroraJob(Struct):
    """The parts of an Aurora job's configuration that the executor acts on."""

    task: ThermosTask
    health_check_config: HealthConfig = field(default_factory=HealthConfig)
    lifecycle: Lifecycle = field(default_factory=lambda: Lifecycle(HttpLifecycle()))
    announce: Announcement | None = None


class AssignedTask(Struct):
    """One instance of an Aurora job, with the host and ports that the scheduler gave it."""

    task_id: Name
    hostname: Name
    instance: Count
    ports: dict[str, int]
    role: Name
    environment: str
    name: str
    job: AuroraJob


def _text(value: Any) -> str:
    text: str = value.decode()
    return text


def read_assigned_task(data: bytes) -> AssignedTask:
    try:
        fields = thrift.read_struct(data)
        config = fields[4]
        document = {
            "task_id": _text(fields[1]),
            "hostname": _text(fields.get(3, b"")),
            "instance": fields.get(6, 0),
            "ports": {_text(name): port for name, port in fields.get(5, ())},
            **{
                key: _text(config[28][number])
                for number, key in enumerate(("role", "environment", "name"), 1)
            },
            "job": documents.parse(config[25][2], "json", "Aurora's executor configuration"),
        }
        return msgspec.convert(document, AssignedTask, strict=False)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        problem = "a field has the wrong type"
        if isinstance(error, KeyError | ValueError):
            problem = f"it lacks the field {error}" if isinstance(error, KeyError) else brief(str(error))
        raise Invalid(
            f"Aurora's task cannot be read: {problem}", "Create the job with Aurora's own client."
        ) from error
