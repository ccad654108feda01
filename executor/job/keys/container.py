"""The job keys that say what a task can see, do and reach: its mounts, its privileges and its network."""

import re
from typing import Literal

from msgspec.structs import replace

from executor.job.keys.program import ProgramKeys
from isolators.base.volumes import Tmpfs, Volume, split_device
from isolators.filesystem import Network, network_of
from isolators.security import SecuritySettings, check_capabilities


class ContainerKeys(ProgramKeys, frozen=True):
    volumes: tuple[Volume, ...] = ()
    tmpfs: tuple[Tmpfs, ...] = ()
    devices: tuple[str, ...] = ()
    read_only: bool = False
    ipc: Literal["private", "host"] = "private"

    user: str | None = None
    groups: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ()
    drop_capabilities: tuple[str, ...] = ()
    seccomp: Literal["default", "unconfined"] | None = None
    no_new_privileges: bool | None = None
    privileged: bool = False
    init: bool = True

    network: Network = "host"
    ports: tuple[str, ...] = ()
    publish: tuple[str, ...] = ()
    hostname: str | None = None
    extra_hosts: tuple[str, ...] = ()
    dns: tuple[str, ...] = ()
    dns_search: tuple[str, ...] = ()
    dns_options: tuple[str, ...] = ()

    def _check_privileges(self) -> None:
        check_capabilities((*self.capabilities, *self.drop_capabilities))

    def _check_devices(self) -> None:
        for entry in self.devices:
            split_device(entry)

    def security(self, defaults: SecuritySettings) -> SecuritySettings:
        """Returns the config's security settings, with those that the job sets laid over them."""
        if self.privileged:
            defaults = replace(defaults, capabilities=("ALL",), seccomp="unconfined", no_new_privileges=False)
        own = {"seccomp": self.seccomp, "no_new_privileges": self.no_new_privileges}
        return replace(defaults, **{key: value for key, value in own.items() if value is not None})

    def _check_network(self) -> None:
        if len(self.ports) > 100 or not all(
            re.fullmatch(r"[A-Za-z][\w-]{0,62}", name) for name in self.ports
        ):
            raise ValueError("`ports` takes up to 100 names, such as http")
        if self.publish:
            from executor.job import publishing

            publishing.parse(self.publish)
            if self.network == "none":
                raise ValueError("a task whose `network` is none can publish no port")
        if self.has_own_names:
            from executor.job import host_names

            host_names.check(self.hostname, self.extra_hosts, self.dns, self.dns_search, self.dns_options)

    @property
    def has_own_names(self) -> bool:
        """Whether the job sets its hostname, or anything in /etc/hosts or /etc/resolv.conf."""
        return self.hostname is not None or any(
            (self.extra_hosts, self.dns, self.dns_search, self.dns_options)
        )

    def network_under(self, operators: Network) -> Network:
        """Returns the kind of network that the task gets on a host whose config asks for `operators`.

        Only a private network can keep closed the ports that the job does not publish."""
        return network_of(self.network, operators, "private" if self.publish else "host")
