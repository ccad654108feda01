"""Opens an image as a launch would, for the commands that start no task: `image pull`, `image export` and
`doctor --image`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from executor import cleanup
from executor.backends.oci import overlay
from executor.config.images import ImageSettings
from executor.images.model import Image
from executor.images.request import ImageRequest
from executor.images.resolve import resolve_image
from executor.state import records
from isolators.base import linux, userns


@contextmanager
def requesting(
    reference: str, settings: ImageSettings, state_dir: str, holder: str
) -> Iterator[ImageRequest]:
    """Yields a request for an image. `gc` spares what the request opens, until the block ends.

    `holder` names the command, for others who find the image in use."""
    with cleanup.stand_in(state_dir, holder) as record:
        yield ImageRequest(
            reference=reference,
            state_dir=state_dir,
            settings=settings,
            hold=records.gc_protector(state_dir, record.id),
            scratch=record.scratch,
        )


def pull(
    reference: str, settings: ImageSettings, state_dir: str, *, waits_for_publisher: bool = False
) -> Image:
    """Brings an image into the store, or up to date. Without root, this process enters a user namespace.

    With a shared store, the image is found or published there. Publishing goes on after the return, unless
    `waits_for_publisher` is set."""
    if os.geteuid() != 0:
        userns.enter()
    with requesting(reference, settings, state_dir, "`gpuexec image pull`") as request:
        request = replace(request, waits_for_publisher=waits_for_publisher)
        # With no scratch folder a squashfs file is only looked at, and not mounted.
        return resolve_image(replace(request, pull="always", repair=True, scratch=None))


def mount(request: ImageRequest) -> tuple[Image, str]:
    """Mounts a writable view of the image, and returns the image and that view's path.

    Call it in a child: the process enters a mount namespace of its own, which takes the mount with it."""
    assert request.scratch
    is_unprivileged = os.geteuid() != 0
    if is_unprivileged:
        userns.enter()
    linux.enter_private_mounts()
    image = resolve_image(request)
    return image, overlay.mount(image.layers, request.scratch, rootless=is_unprivileged)
