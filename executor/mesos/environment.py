"""What an agent tells its executor through the environment."""

import os
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct

from executor.mesos.http import Endpoint
from isolators.base.units import Duration
from isolators.errors import EXIT_USAGE, Invalid

if TYPE_CHECKING:
    import ssl

TOKEN = "MESOS_EXECUTOR_AUTHENTICATION_TOKEN"


def _tls(env: Mapping[str, str]) -> "ssl.SSLContext | None":
    """Returns the TLS context for calls to the agent, or None for plain HTTP.

    The agent gives no hint that it wants TLS, so the operator passes libprocess's own variables on."""

    def is_on(*names: str) -> bool:
        return any(env.get(f"LIBPROCESS_SSL_{name}", "").lower() in ("1", "true") for name in names)

    if not is_on("ENABLED"):
        return None
    import ssl

    try:
        context = ssl.create_default_context(
            cafile=env.get("LIBPROCESS_SSL_CA_FILE"), capath=env.get("LIBPROCESS_SSL_CA_DIR")
        )
        if certificate := env.get("LIBPROCESS_SSL_CERT_FILE"):
            context.load_cert_chain(certificate, env.get("LIBPROCESS_SSL_KEY_FILE"))
    except OSError as error:
        raise Invalid(
            f"cannot load a file that LIBPROCESS_SSL_* names: {error}", "Check those paths."
        ) from error
    if not is_on("VERIFY_SERVER_CERT", "VERIFY_CERT"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _endpoint(env: Mapping[str, str]) -> Endpoint:
    host, _, port = env["MESOS_AGENT_ENDPOINT"].rpartition(":")
    headers = {"Host": env["MESOS_AGENT_ENDPOINT"]}
    if token := env.get(TOKEN):
        headers["Authorization"] = f"Bearer {token}"
    # The path is the host's, so an executor in its own root filesystem may not have it.
    if os.path.exists(path := env.get("MESOS_DOMAIN_SOCKET", "")):
        return Endpoint(socket.AF_UNIX, path, headers)
    if not 0 < int(port) < 65536:
        raise ValueError(f"{port} is not a port")
    return Endpoint(
        socket.AF_INET6 if ":" in host else socket.AF_INET, (host.strip("[]"), int(port)), headers, _tls(env)
    )


class AgentEnvironment(Struct, frozen=True, kw_only=True):
    """Who this executor is, where its agent and sandbox are, and how long it may wait."""

    framework_id: str
    executor_id: str
    endpoint: Endpoint
    sandbox: str
    sandbox_on_host: str
    checkpoint: bool
    recovery_timeout: float
    backoff_max: float
    shutdown_grace: float

    @classmethod
    def read(cls, env: Mapping[str, str]) -> "AgentEnvironment":
        try:
            return cls(
                framework_id=env["MESOS_FRAMEWORK_ID"],
                executor_id=env["MESOS_EXECUTOR_ID"],
                endpoint=_endpoint(env),
                sandbox=env["MESOS_SANDBOX"],
                sandbox_on_host=env.get("MESOS_DIRECTORY", env["MESOS_SANDBOX"]),
                checkpoint=env.get("MESOS_CHECKPOINT") in ("1", "true"),
                recovery_timeout=Duration.parse(env.get("MESOS_RECOVERY_TIMEOUT", "15mins")),
                backoff_max=Duration.parse(env.get("MESOS_SUBSCRIPTION_BACKOFF_MAX", "2secs")),
                shutdown_grace=Duration.parse(env.get("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", "5secs")),
            )
        except (KeyError, ValueError) as error:
            problem = (
                f"{error.args[0]} is not set"
                if isinstance(error, KeyError)
                else f"a MESOS_ variable is bad: {error}"
            )
            remedy = "A Mesos agent starts gpuexec-executor; to run a task by hand, use `gpuexec run`."
            raise Invalid(problem, remedy, EXIT_USAGE) from error

    @property
    def has_own_rootfs(self) -> bool:
        return self.sandbox != self.sandbox_on_host
