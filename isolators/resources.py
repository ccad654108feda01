"""How much of the machine a task may use."""

import os
import resource
from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec.structs import replace

from isolators.base import log
from isolators.base.paths import is_within
from isolators.base.storage import read_text
from isolators.base.units import Duration, Size
from isolators.base.volumes import Tmpfs
from isolators.contract import ContainerConfig, Settings
from isolators.edits import Edits, Limits, Mount, Rlimit
from isolators.errors import Failure

RLIMITS = (
    "as",
    "core",
    "cpu",
    "data",
    "fsize",
    "memlock",
    "msgqueue",
    "nice",
    "nofile",
    "nproc",
    "rtprio",
    "sigpending",
    "stack",
)
SHM = "/dev/shm"
UNLIMITED = (1 << 64) - 1
_MOST_FILES = 1 << 20
_LIMITS = ("cpus", "cpu_shares", "memory", "swap", "pids", "near_gpus", "cpuset_cpus", "cpuset_mems")
_NEEDS = {"cpus": {"cpu"}, "cpu_shares": {"cpu"}, "pids": {"pids"}, "near_gpus": {"cpu", "cpuset"}}
_NEEDS |= dict.fromkeys(("cpuset_cpus", "cpuset_mems"), _NEEDS["near_gpus"])


class RlimitValue:
    """An rlimit's value as jobs and configs write it: `SOFT[:HARD]`."""

    def __init__(self, soft: int, hard: int) -> None:
        self.soft, self.hard = soft, hard

    @classmethod
    def parse(cls, value: object) -> "RlimitValue":
        """Reads SOFT[:HARD], as `docker run --ulimit` does."""
        words = str(value).lower().split(":", 1)
        soft, hard = (
            UNLIMITED if w.strip() in ("-1", "unlimited") else int(Size.parse(w))
            for w in (words[0], words[-1])
        )
        if soft > hard:
            raise ValueError(f"the soft limit in {value!r} is above the hard one")
        return cls(soft, hard)

    def __str__(self) -> str:
        return ":".join("unlimited" if limit == UNLIMITED else str(limit) for limit in (self.soft, self.hard))


def check_rlimit_names(rlimits: Iterable[str]) -> None:
    if unknown := set(rlimits) - set(RLIMITS):
        raise ValueError(f"{min(unknown)!r} is not an rlimit; they are {', '.join(RLIMITS)}")


class _Defaultable(Settings, frozen=True):
    swap: Size = Size(0)
    pids: int | None = None
    shm_size: Size | None = None
    disk: Size | None = None
    rlimits: dict[str, RlimitValue] = {}  # noqa: RUF012
    near_gpus: bool = False


class ResourceSettings(_Defaultable, frozen=True):
    """Defaults for every task, and the most that a framework's job may ask for."""

    disk_interval: Duration = Duration(15)

    def __post_init__(self) -> None:
        check_rlimit_names(self.rlimits)
        if self.disk_interval < 0.01 or not 0 <= (self.pids or 0) <= 1 << 22:
            raise ValueError("disk_interval must be at least 10ms, and pids from 0 to 4194304")


def _number(name: str) -> int:
    return int(getattr(resource, f"RLIMIT_{name.upper()}"))


def inherited_limit(name: str) -> int:
    return resource.getrlimit(_number(name))[1] % (1 << 64)


def can_set(name: str, hard: int) -> bool:
    """Says whether a task may be given this hard limit.

    It raises the limit of this process to find out, so call it only in a process that is soon gone."""
    if hard <= inherited_limit(name):
        return True
    try:
        resource.setrlimit(
            _number(name), (resource.getrlimit(_number(name))[0], -1 if hard == UNLIMITED else hard)
        )
    except (ValueError, OSError):
        return False
    return True


def _rlimits(asked: Mapping[str, RlimitValue], required: Collection[str], rootless: bool) -> Iterator[Rlimit]:
    """Yields the task's rlimits, lowering with a warning any that this host does not allow.

    One config may serve hosts that allow more and less, so only a `required` limit, which is the job's own,
    fails the task instead. Without root, none does."""
    # RDMA and NCCL pin memory, and data loaders open many files.
    memlock = UNLIMITED if can_set("memlock", UNLIMITED) else inherited_limit("memlock")
    nofile = min(inherited_limit("nofile"), _MOST_FILES)
    defaults = {"memlock": RlimitValue(memlock, memlock), "nofile": RlimitValue(nofile, nofile)}
    for name, value in {**defaults, **asked}.items():
        if can_set(name, value.hard):
            yield Rlimit(name, value.soft, value.hard)
            continue
        problem = f"the rlimit {name} cannot be raised to {value} from {(most := inherited_limit(name))}"
        if name in required and not rootless:
            raise Failure(problem, "Ask for less, or give gpuexec CAP_SYS_RESOURCE.")
        log.warning("%s%s", "without root, " if rootless else "", problem)
        yield Rlimit(name, min(value.soft, most), most)


def _numbers(ranges: str) -> set[int]:
    parts = (part.partition("-") for part in ranges.strip().split(",") if part)
    return {number for low, _, high in parts for number in range(int(low), int(high or low) + 1)}


def _among_ours(asked: str | None, kind: str) -> str | None:
    """Refuses a cpuset that gpuexec itself lacks. A runtime would only say that an argument is invalid."""
    if asked:
        ours = read_text("/proc/self/status").partition(f"{kind}_allowed_list:")[2].split()[0]
        if not _numbers(asked) <= _numbers(ours):
            raise Failure(
                f"cpuset_{kind.lower()} is {asked}, and gpuexec has only {ours}", "Choose among those."
            )
    return asked


def _near(nodes: set[int]) -> tuple[str, str]:
    """Returns the CPUs and memory nodes beside the GPUs, or all of the caller's if it has none of those."""
    allowed_cpus = os.sched_getaffinity(0)
    allowed_nodes = _numbers(
        read_text("/proc/self/status").partition("Mems_allowed_list:")[2].partition("\n")[0]
    )
    cpus = {
        cpu for node in nodes for cpu in _numbers(read_text(f"/sys/devices/system/node/node{node}/cpulist"))
    }
    # On Grace Hopper and Grace Blackwell a GPU's own memory is a node too, and has no CPU.
    cpuless = {n for n in allowed_nodes if not read_text(f"/sys/devices/system/node/node{n}/cpulist").strip()}
    near = nodes & allowed_nodes - cpuless
    chosen = cpus & allowed_cpus or allowed_cpus, near | cpuless if near else allowed_nodes
    return ",".join(map(str, sorted(chosen[0]))), ",".join(map(str, sorted(chosen[1])))


class ResourceRequest(_Defaultable, frozen=True):
    """A job's limits, with the operator's defaults filled in."""

    cpus: float | None = None
    cpu_shares: int | None = None
    memory: Size | None = None
    cpuset_cpus: str | None = None
    cpuset_mems: str | None = None
    own_rlimits: tuple[str, ...] = ()
    """The names of the rlimits that the job itself sets."""

    @property
    def controllers(self) -> list[str]:
        is_pinned = self.near_gpus or self.cpuset_cpus or self.cpuset_mems
        used = {
            # crun sets a cpuset only where it also has the cpu controller.
            "cpu": self.cpus or self.cpu_shares or is_pinned,
            "memory": self.memory,
            "pids": self.pids,
            "cpuset": is_pinned,
        }
        return [name for name, limit in used.items() if limit]

    @property
    def shm_option(self) -> str:
        # Shared memory counts towards the memory limit, so a smaller cap would only break PyTorch.
        return f"size={int(self.shm_size or self.memory or 0) or '50%'}"

    def mount_of(self, tmpfs: Tmpfs) -> Mount:
        """Returns the mount for a job's tmpfs. Under /dev/shm, a tmpfs with no size gets /dev/shm's size."""
        mount = tmpfs.mount()
        if tmpfs.size is None and is_within(tmpfs.path, SHM):
            return replace(mount, options=(*mount.options, self.shm_option))
        return mount

    def unenforced(self, controllers: Collection[str], *, rootless: bool = False) -> list[str]:
        """Returns the job keys of the limits that are asked for, and that these controllers cannot enforce.

        Root can lack a controller only under Mesos, where the container's own memory limit stands in."""
        needs = _NEEDS | ({"memory": {"memory"}, "swap": {"memory"}} if rootless else {})
        return [
            key for key in _LIMITS if getattr(self, key) and not needs.get(key, set()) <= set(controllers)
        ]


class ResourcesIsolator:
    """Gives a task its limits, and a /dev/shm of the right size."""

    name = "resources"

    def __init__(self, request: ResourceRequest, enforced: Iterable[str], *, rootless: bool = False) -> None:
        """`enforced` names the controllers that can limit this task."""
        self._request, self._enforced, self._rootless = request, set(enforced), rootless

    def prepare(self, container: ContainerConfig) -> Edits:
        request = self._request
        lacking = request.unenforced(self._enforced, rootless=self._rootless)
        if lacking and self._rootless:
            log.warning("without root, these limits are not enforced: %s", ", ".join(lacking))
        elif lacking:
            isolators = sorted(
                {f"cgroups/{name}" for key in lacking for name in _NEEDS[key] - self._enforced}
            )
            log.warning(
                "these limits are not enforced: %s. The agent's --isolation needs %s.",
                ", ".join(lacking),
                " and ".join(isolators),
            )
        request = replace(request, **{key: None for key in lacking if key != "memory"})
        memory = request.memory if "memory" in self._enforced else None
        nodes = {gpu.numa_node for gpu in container.gpus if gpu.numa_node is not None}
        cpuset, memory_nodes = _near(nodes) if request.near_gpus else (None, None)
        limits = Limits(
            cpus=request.cpus or None,
            cpu_shares=request.cpu_shares,
            memory=memory or None,
            swap=request.swap if memory else None,
            pids=request.pids or None,
            cpuset=_among_ours(request.cpuset_cpus, "Cpus") or cpuset,
            memory_nodes=_among_ours(request.cpuset_mems, "Mems") or memory_nodes,
            rlimits=tuple(_rlimits(request.rlimits, request.own_rlimits, self._rootless)),
        )
        edits = Edits(limits=limits)
        if all(volume.container_path != SHM for volume in container.volumes):
            edits.mounts.append(Mount(SHM, options=("nosuid", "nodev", "mode=1777", request.shm_option)))
        return edits
