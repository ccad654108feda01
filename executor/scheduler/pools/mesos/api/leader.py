"""Finds the masters, from a list of addresses or from ZooKeeper."""

import logging
import os
import re
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from executor import documents
from executor.job.packing import secret_text
from executor.scheduler.pools.mesos.api.wire import MasterInfo
from executor.scheduler.protocol import Choices
from isolators.errors import EXIT_USAGE, Failure, Invalid

_DEFAULT_PORT = 5050
_ZOOKEEPER_SECONDS = 10.0
_CONTENDER = re.compile(r"json\.info_\d{10}")
_FORMS = "Write it as HOST:PORT, https://HOST:PORT, a list of those, or zk://HOST:PORT,.../PATH."


def _host_and_port(text: str, default_port: int) -> str:
    with suppress(ValueError):
        url = urlsplit(text if "//" in text else f"//{text}")
        is_bare = url.path in ("", "/") and re.fullmatch(r"[\w.:/\[\]-]+", text)
        if url.hostname and url.scheme in ("", "http", "https") and is_bare:
            return url.netloc if url.port is not None else f"{url.netloc.rstrip(':')}:{default_port}"
    raise Invalid(f"{text.rpartition('@')[2]!r} is not a master's address", _FORMS, EXIT_USAGE)


def normalized(master: str) -> tuple[str, bool]:
    """Returns the address as it is stored, and whether it asks for TLS. Masters let anyone read their
    nodes in ZooKeeper, so a password for it is dropped."""
    if (master := master.strip()).startswith("file://"):
        path = os.path.expanduser(master.removeprefix("file://"))
        master = secret_text(documents.read_bytes(path), path).strip()
    if not master.startswith("zk://"):
        addresses = [_host_and_port(part.strip(), _DEFAULT_PORT) for part in master.split(",")]
        return ",".join(addresses), "https://" in master.lower()
    servers, _, path = master.removeprefix("zk://").rpartition("@")[2].partition("/")
    if not path.strip("/"):
        raise Invalid("a zk:// address needs the masters' path, such as /mesos", _FORMS, EXIT_USAGE)
    hosts = ",".join(_host_and_port(server.strip(), 2181) for server in servers.split(","))
    return f"zk://{hosts}/{path.strip('/')}", False


def with_plain_master(choices: Choices) -> Choices:
    """Returns the choices with their master as it is stored, and with TLS if its address asks for that."""
    if not choices.master:
        return choices
    master, is_https = normalized(choices.master)
    return replace(choices, master=master, tls=choices.tls or is_https or None)


class Election:
    """Follows the masters' nodes in ZooKeeper. While ZooKeeper is away, what was last read still holds."""

    def __init__(self, url: str, by_name: bool, on_new_leader: Callable[[str], None]) -> None:
        from kazoo.client import KazooClient
        from kazoo.exceptions import KazooException
        from kazoo.handlers.threading import KazooTimeoutError

        hosts, _, path = url.removeprefix("zk://").partition("/")
        self._path, self._by_name, self._on_new_leader = f"/{path}", by_name, on_new_leader
        self.contenders: list[str] = []
        """The masters' addresses, with the leader's first."""
        logging.getLogger("kazoo").addHandler(logging.NullHandler())
        self._client = KazooClient(hosts, connection_retry={"max_tries": -1, "max_delay": 5}, read_only=True)
        try:
            self._client.start(_ZOOKEEPER_SECONDS)
            exists = self._client.exists(self._path)
        except (KazooException, KazooTimeoutError) as error:
            raise Failure(
                f"cannot reach ZooKeeper at {hosts}: {str(error) or type(error).__name__}",
                "Check the address, and that it runs there.",
            ) from error
        if not exists:
            raise Failure(f"ZooKeeper has no {self._path}", "Use the path in the masters' --zk flag.")
        self._client.ChildrenWatch(self._path, self._read)

    def close(self) -> None:
        self._client.stop()
        self._client.close()

    def _read(self, children: list[str]) -> None:
        from kazoo.exceptions import KazooException

        found = []
        for name in sorted(filter(_CONTENDER.fullmatch, children)):
            with suppress(KazooException, msgspec.DecodeError):
                data = self._client.get(f"{self._path}/{name}")[0]
                found.append(msgspec.json.decode(data, type=MasterInfo).address.endpoint(self._by_name))
        before, self.contenders = self.contenders, found
        if before and found and before[0] != found[0]:
            self._on_new_leader(found[0])
