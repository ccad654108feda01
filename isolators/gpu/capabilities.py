"""NVIDIA_DRIVER_CAPABILITIES: which parts of the driver a task asks for."""

from collections.abc import Mapping

from isolators.errors import Invalid

VARIABLE = "NVIDIA_DRIVER_CAPABILITIES"
ALL = frozenset({"compat32", "compute", "display", "graphics", "ngx", "utility", "video"})
DEFAULT = frozenset({"compute", "utility"})
"""The capabilities that a container is taken to need when it names none."""
USUAL = ALL - {"compat32"}
"""The capabilities that a container gets whatever it names, unless its job narrows them."""

COMPUTE = ("compute", "video")
GRAPHICS = ("graphics", "display")

# A library that is not named here goes to every task, so that next year's driver works unchanged.
_LIBRARIES = {
    ("utility",): "-ml -cfg -nscq",
    COMPUTE: "libcuda libcudadebugger -opencl -ptxjitcompiler -fatbinaryloader -compiler -pkcs11 "
    "-pkcs11-openssl3 -nvvm -nvvm70 -tileiras",
    (*COMPUTE, *GRAPHICS): "-gpucomp -allocator",
    ("video",): "libvdpau_nvidia -encode -opticalflow libnvcuvid",
    GRAPHICS: "-eglcore -glcore -tls -glsi -fbc -ifr -rtcore libnvoptix libGLX_nvidia libEGL_nvidia "
    "libGLESv2_nvidia libGLESv1_CM_nvidia -glvkspirv -cbl -vulkan-producer -present -egl-gbm -egl-wayland "
    "-egl-wayland2 -egl-xcb -egl-xlib",
    ("display",): "libglxserver_nvidia -gtk2 -gtk3 -wayland-client",
    ("ngx",): "-ngx",
}
_BY_STEM = {
    f"libnvidia{name}" if name.startswith("-") else name: capabilities
    for capabilities, names in _LIBRARIES.items()
    for name in names.split()
}


def of_library(file_name: str) -> tuple[str, ...]:
    """Returns the capabilities that each bring this library. If there are none, every task gets it."""
    return _BY_STEM.get(file_name.partition(".so")[0], ())


def is_legacy_image(env: Mapping[str, str]) -> bool:
    return bool(env.get("CUDA_VERSION")) and "NVIDIA_REQUIRE_CUDA" not in env


def requested(env: Mapping[str, str]) -> frozenset[str]:
    if VARIABLE not in env and is_legacy_image(env):
        return ALL
    names = frozenset(env.get(VARIABLE, "").lower().replace(",", " ").split())
    if unknown := names - ALL - {"all"}:
        raise Invalid(
            f"{VARIABLE} names the unknown capability {min(unknown)[:40]!r}",
            f"Use `all`, or some of {', '.join(sorted(ALL))}.",
        )
    return ALL if "all" in names else names or DEFAULT


def provided(named: frozenset[str], *, narrowed: bool) -> frozenset[str]:
    """Returns the capabilities whose files a container gets.

    Only its job can narrow them, not its image: every CUDA image names compute and utility, and NVIDIA's
    toolkit gives such an image the rest too."""
    if not narrowed:
        return USUAL | named
    # EGL, OptiX and NGX load libcuda.
    return named if named.isdisjoint((*GRAPHICS, "ngx")) else named | {"compute"}
