"""What the backends that run as root share: the task has cgroups of its own, and their removal ends it."""

from collections.abc import Collection
from typing import TYPE_CHECKING, ClassVar

from executor.config import Config
from executor.state.records import TaskRecord
from isolators.base import linux
from isolators.base.cgroups.task_cgroups import TaskCgroups
from isolators.base.rootfs import Root
from isolators.base.users import resolve_user
from isolators.edits import User
from isolators.errors import Failure

if TYPE_CHECKING:
    from executor.images.model import Image


def still_running() -> Failure:
    return Failure("a process of the task cannot be killed; its GPUs stay leased until it ends", "")


class WithCgroups:
    """The base of the backends whose tasks have cgroups of their own."""

    daemon: ClassVar[str | None] = None
    has_cgroups: ClassVar[bool] = True

    @staticmethod
    def describe(config: Config) -> str:
        return "it needs no daemon"

    @staticmethod
    def plan_cgroups(task_id: str, limited: Collection[str], *, confined: bool) -> TaskCgroups:
        return TaskCgroups.plan(f"gpuexec-{task_id}", limited, confined=confined)

    def user(self, rootfs: Root, image: "Image | None", name: str | None) -> User:
        return resolve_user(rootfs, name or "0")

    def owner(self, user: User) -> User:
        return user

    @staticmethod
    def release(state_dir: str, record: TaskRecord, patience: float, *, is_own: bool) -> Failure | None:
        is_gone = record.boot_id != linux.boot_id() or record.cgroups.remove(patience, planned_here=is_own)
        return None if is_gone else still_running()
