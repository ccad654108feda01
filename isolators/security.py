"""What a task may ask of the kernel."""

from collections.abc import Iterable
from typing import Literal

from isolators.base.storage import read_text
from isolators.contract import ContainerConfig, Settings
from isolators.edits import Edits, Privileges

# In the order of linux/capability.h.
CAPABILITIES = """
    CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT
    SYS_PTRACE SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE
    AUDIT_WRITE AUDIT_CONTROL SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ
    PERFMON BPF CHECKPOINT_RESTORE
""".split()  # noqa: SIM905

# These are enough to install packages and drop privileges. NET_RAW is left out because the network is the
# host's.
_DEFAULT_CAPABILITIES = (
    *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
    *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"),
)
_MASKED = (
    *(f"/proc/{name}" for name in ("acpi", "asound", "kcore", "keys", "latency_stats", "sched_debug")),
    *("/proc/scsi", "/proc/timer_list", "/sys/devices/virtual/powercap", "/sys/firmware"),
)
_READ_ONLY = tuple(f"/proc/{name}" for name in ("bus", "driver", "fs", "irq", "sys", "sysrq-trigger"))


def plain_name(capability: str) -> str:
    return capability.upper().removeprefix("CAP_")


def check_capabilities(names: Iterable[str]) -> None:
    for name in names:
        if plain_name(name) not in (*CAPABILITIES, "ALL"):
            raise ValueError(f"{name!r} is not a Linux capability; capabilities(7) lists them")


def spelt_out(names: Iterable[str]) -> list[str]:
    """Returns the capabilities' plain names, with ALL as every capability that this process could hand on."""
    if "ALL" not in (plain := list(map(plain_name, names))):
        return plain
    bounding = int(read_text("/proc/self/status").partition("CapBnd:")[2].split()[0], 16)
    return [name for bit, name in enumerate(CAPABILITIES) if bounding >> bit & 1]


class SecuritySettings(Settings, frozen=True):
    """The [security] table of the operator's config."""

    capabilities: tuple[str, ...] = _DEFAULT_CAPABILITIES
    no_new_privileges: bool = True
    seccomp: Literal["default", "unconfined"] = "default"
    user: str | None = None

    def __post_init__(self) -> None:
        check_capabilities(self.capabilities)


class SecurityIsolator:
    """Sets a task's capabilities and seccomp profile, and hides the kernel's sensitive paths."""

    name = "security"

    def __init__(
        self,
        settings: SecuritySettings,
        added_capabilities: Iterable[str],
        dropped: Iterable[str] = (),
        *,
        host_ipc: bool = False,
        ambient: Iterable[str] = (),
        privileged: bool = False,
    ) -> None:
        """As in Docker, a capability that is added by name stays whatever is dropped."""
        self._settings, self._host_ipc = settings, host_ipc
        self._ambient, self._privileged = spelt_out(ambient), privileged
        added, gone = list(map(plain_name, added_capabilities)), set(spelt_out(dropped))
        kept = (name for name in spelt_out((*settings.capabilities, *added)) if name not in gone)
        self._names = dict.fromkeys((*kept, *(name for name in added if name != "ALL")))

    def prepare(self, container: ContainerConfig) -> Edits:
        settings = self._settings
        capabilities = tuple(f"CAP_{name}" for name in self._names)
        ambient = tuple(f"CAP_{name}" for name in self._ambient if name in self._names)
        masked, read_only = ((), ()) if self._privileged else (_MASKED, _READ_ONLY)
        return Edits(
            host_ipc=self._host_ipc,
            privileges=Privileges(
                capabilities,
                settings.no_new_privileges,
                settings.seccomp,
                masked,
                read_only,
                ambient,
                writable_sys=self._privileged,
            ),
        )
