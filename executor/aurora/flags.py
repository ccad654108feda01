"""gpuexec-executor's flags. They are Thermos's, so that -thermos_executor_flags can stay as it is."""

import argparse

from msgspec.structs import replace

from executor import __version__
from executor.cli.parser import Parser
from executor.config import Config
from isolators.filesystem import SANDBOX_PATH

# Thermos needed these, and we have no use for them.
_IGNORED_VALUES = ("--mesos-containerizer-path",)
_IGNORED_SWITCHES = ("--no-create-user", "--nosetuid-health-checks")


def parse_flags(arguments: list[str]) -> tuple[argparse.Namespace, list[str]]:
    """Also returns those that are not known, which must not stop a task."""
    parser = Parser(prog="gpuexec-executor", description="What a Mesos agent starts.", allow_abbrev=False)
    add = parser.add_argument
    add("--version", action="version", version=f"gpuexec-executor {__version__}, which a Mesos agent starts")
    add("--config", metavar="FILE", help="the operator's config")
    for name in ("ensemble", "serverset-path", "hostname", "zookeeper-auth-config"):
        add(f"--announcer-{name}", metavar="VALUE")
    add("--announcer-allow-custom-serverset-path", action="store_true")
    add("--sandbox-mount-point", default=SANDBOX_PATH, metavar="PATH")
    add("--execute-as-user", metavar="USER")
    add("--nosetuid", action="store_true")
    add("--preserve_env", action="store_true")
    add("--runner-logger-destination", choices=("file", "console", "both", "none"), default="file")
    add("--runner-logger-mode", choices=("standard", "rotate"), default="standard")
    add("--runner-rotate-log-size-mb", type=int, default=100, metavar="N")
    add("--runner-rotate-log-backups", type=int, default=5, metavar="N")
    add("--stop_timeout_in_secs", type=float, default=120.0, metavar="N")
    add(*_IGNORED_VALUES, metavar="PATH", help="ignored")
    add(*_IGNORED_SWITCHES, action="store_true", help="ignored")
    return parser.parse_known_args(arguments)


def with_flags(config: Config, flags: argparse.Namespace) -> Config:
    given = {
        "ensemble": flags.announcer_ensemble,
        "root": flags.announcer_serverset_path,
        "hostname": flags.announcer_hostname,
        "auth_file": flags.announcer_zookeeper_auth_config,
        "allow_custom_path": flags.announcer_allow_custom_serverset_path,
    }
    return replace(
        config, announcer=replace(config.announcer, **{key: value for key, value in given.items() if value})
    )
