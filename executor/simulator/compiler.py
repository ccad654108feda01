"""Builds the stand-in libraries and nvidia-smi from the C files beside this one."""

import json
import os
import tempfile
from pathlib import Path

from msgspec.structs import replace

from executor.simulator.kernel import state_text
from executor.simulator.real_nvml import RealNvml
from executor.simulator.scenario import Scenario, cuda_of
from isolators.base import programs
from isolators.errors import Failure

_SOURCES = Path(__file__).parent
# With plain C11 and POSIX, the programs call only functions that an old image's libc has too.
_DIALECT = ("-std=c11", "-D_POSIX_C_SOURCE=200809L", "-fno-stack-protector", "-U_FORTIFY_SOURCE")
# GCC 14 treats these warnings as errors, so an older compiler must not let them pass.
_REFUSED = ("implicit", "int-conversion", "incompatible-pointer-types", "return-type")
_FLAGS = (*_DIALECT, *(f"-Werror={name}" for name in _REFUSED))
_REMEDY = "The simulator needs a C compiler and a static libc: `apt-get install gcc libc6-dev`."
_SONAME_SLOT, _VERSION_SLOT = b"S" * 64, b"V" * 32


def _compile(output: Path, *arguments: str) -> bytes:
    if (compiler := programs.find_program("cc") or programs.find_program("gcc")) is None:
        raise Failure("no C compiler was found", _REMEDY)
    programs.run([compiler, *_FLAGS, "-o", str(output), *arguments], 120).check(
        f"build {output.name}", _REMEDY
    )
    return output.read_bytes()


def _defines(scenario: Scenario, version: str) -> tuple[str, ...]:
    # The state that is compiled in serves where the control folder is out of reach, as in a task's container.
    # Faults can be healed later, so only the control folder tells of them.
    healthy = tuple(
        replace(gpu, health="healthy", recovery_action="none", row_remap="none") for gpu in scenario.boards
    )
    state = state_text(replace(scenario, gpus=healthy, driver=version))
    return (
        f'-DVERSION="{version}"',
        f"-DSERIES={version.partition('.')[0]}",
        f"-DCUDA_VERSION={cuda_of(version)}",
        f"-DHOST_STATE={json.dumps(state)}",
    )


def build_occupant(scenario: Scenario) -> bytes:
    with tempfile.TemporaryDirectory(dir="/run") as name:
        source = str(_SOURCES / "occupant.c")
        return _compile(Path(name, "occupant"), *_defines(scenario, scenario.driver), source)


def build_programs(scenario: Scenario, version: str, real: RealNvml | None) -> dict[str, bytes]:
    """Builds libnvidia-ml, libcuda and nvidia-smi for one driver version, and returns each by name."""
    defines = _defines(scenario, version)
    with tempfile.TemporaryDirectory(dir="/run") as name:
        folder = Path(name)

        def library(stem: str, source: str, *flags: str) -> bytes:
            shared = "-shared", "-fPIC", f"-Wl,-soname,{stem}.so.1,-Bsymbolic"
            return _compile(folder / stem, *defines, *shared, str(_SOURCES / source), *flags)

        built = {"libcuda": library("libcuda", "cuda.c")}
        if real:
            real.write_includes(folder)
            # The real library outlives a `dlclose` of ours, and goes on calling into it.
            flags = f"-I{folder}", f"-Wa,-I{folder}", "-ldl", "-pthread", "-Wl,-z,nodelete"
            built["libnvidia-ml"] = library("libnvidia-ml", "real_nvml.c", *flags)
            return built | {"nvidia-smi": real.smi}
        built["libnvidia-ml"] = library("libnvidia-ml", "nvml.c")
        smi = *defines, str(_SOURCES / "smi.c")
        _compile(folder / "dynamic", *smi, "-nostartfiles", str(folder / "libnvidia-ml"))
        built["nvidia-smi"] = _compile(folder / "smi", *smi, "-static", f'-DDYNAMIC_BUILD="{folder}/dynamic"')
    return built


class Markers:
    """Makes stand-in libraries that only say their version. Each is a patched copy of one build."""

    def __init__(self, bits: int = 64) -> None:
        with tempfile.TemporaryDirectory() as name:
            source = Path(name, "marker.c")
            source.write_text(f'const char *simulated_version(void) {{ return "{_VERSION_SLOT.decode()}"; }}')
            flags = ["-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{_SONAME_SLOT.decode()}"]
            if bits == 32 and os.uname().machine == "x86_64":
                flags.append("-m32")
            self._template = _compile(Path(name, "marker"), *flags, str(source))

    def library(self, soname: str, version: str) -> bytes:
        named = self._template.replace(_SONAME_SLOT, soname.encode().ljust(len(_SONAME_SLOT), b"\0"))
        return named.replace(_VERSION_SLOT, version.encode().ljust(len(_VERSION_SLOT), b"\0"))
