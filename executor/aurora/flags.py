"""Thermos's flags, which gpuexec-executor takes so that -thermos_executor_flags can stay as it is."""

import argparse

from msgspec.structs import replace

from executor.config import Config
from isolators.filesystem import SANDBOX_PATH

# Thermos needs these flags, and gpuexec has no use for them.
_IGNORED_VALUES = ("--mesos-containerizer-path",)
_IGNORED_SWITCHES = ("--no-create-user", "--nosetuid-health-checks")


def add_thermos_flags(group: "argparse._ArgumentGroup") -> None:
    add = group.add_argument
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


def with_announcer_flags(config: Config, flags: argparse.Namespace) -> Config:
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
