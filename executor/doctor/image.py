"""Checks what an image needs of this host, and what in it would get in the driver's way."""

from collections.abc import Iterator
from functools import partial

from executor.config import Config
from executor.doctor.findings import Finding, fault
from executor.images.request import ImageRequest
from executor.launch import image_without_task
from executor.launch.gpu_setup import requirements_check
from isolators.base import elf
from isolators.base.child import Child, Message, Send
from isolators.base.rootfs import Root
from isolators.errors import Failure
from isolators.gpu import capabilities
from isolators.gpu.driver.compat import find_compat
from isolators.gpu.driver.driver_files import Scanner
from isolators.gpu.driver.locate import MOUNT_POINT, Driver
from isolators.gpu.model import Inventory
from isolators.gpu.requirements import Needs, Requirements


class _Found(Message):
    finding: Finding


def _baked_driver(rootfs: Root, version: str) -> Iterator[Finding]:
    scanner = Scanner(rootfs)
    for folder in dict.fromkeys([*scanner.library_folders(), f"{MOUNT_POINT}/lib64"]):
        if others := [other for other in scanner.versions([folder]) if other != version]:
            yield Finding(
                "image",
                "warning",
                f"the image has driver {', '.join(others)} baked into {folder}, and the host's is {version}",
                "The host's is put first, but a program that names that folder fails with CUDA error 803. "
                "Remove the driver's packages from the image.",
            )
            return


def _examine(
    rootfs: Root, env: dict[str, str], config: Config, driver: Driver, found: Inventory
) -> Iterator[Finding]:
    yield from _baked_driver(rootfs, driver.version)
    if not any(map(rootfs.is_file, elf.LOADERS.values())):
        remedy = "NVIDIA's programs and libraries are built for glibc; use a base image that has it."
        yield Finding("image", "warning", "the image has no glibc loader", remedy)
    requested = capabilities.provided(capabilities.requested(env), narrowed=False)
    compat = find_compat(rootfs) if config.gpu.forward_compatibility else None
    if compat:
        why_not = compat.why_not(driver.version, found.gpus)
        use = f"is not used: {why_not}" if why_not else "is used in place of the host's libcuda"
        yield Finding("image", "ok", f"its compat driver {compat.version} {use}")
    unmet = requirements_check(Requirements(Needs(), env), driver.version, found.cuda_version, compat)
    failures = [unmet(gpu) for gpu in found.gpus if not gpu.fault]
    if failures and all(failures) and failures[0]:
        yield fault("image", failures[0])
    elif failures:
        suited = f"{failures.count(None)} of {len(failures)} GPUs"
        yield Finding("image", "ok", f"{suited} meet its needs; it gets {', '.join(sorted(requested))}")


def examine_image(
    reference: str, config: Config, state_dir: str, driver: Driver | None, found: Inventory | None
) -> Iterator[Finding]:
    """Opens the image in a child, and yields what it needs of this host and what would get in its way."""

    def work(request: ImageRequest, send: Send) -> None:
        image, root = image_without_task.mount(request)
        if driver is None or found is None:
            raise Failure(
                "the image opens, but with no driver its needs cannot be judged", "Mend the faults above."
            )
        for finding in _examine(Root(root), image.config.variables, config, driver, found):
            send(_Found(finding))

    with (
        image_without_task.requesting(reference, config.images, state_dir, "`gpuexec doctor`") as request,
        Child(partial(work, request), "examine the image", _Found) as child,
    ):
        yield from (message.finding for message in child.messages(None))
