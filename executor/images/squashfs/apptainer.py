"""An image's config as Apptainer keeps it: scripts in /.singularity.d, for its variables and its command."""

import shlex

import msgspec

from executor.images.model import ImageConfig, ImageError
from executor.images.squashfs.assignments import evaluate
from executor.images.squashfs.enroot import commands_in, text_of
from isolators.base.programs import SYSTEM_PATH
from isolators.base.rootfs import Root

FOLDER = "/.singularity.d"
_RUNSCRIPT = f"{FOLDER}/runscript"
# These scripts serve Apptainer's own flags, such as --app and --nv.
_APPTAINERS_OWN = ("94-appsbase.sh", "95-apps.sh", "99-base.sh", "99-runtimevars.sh")
_FROM_DOCKER = ("10-docker2singularity.sh", "10-docker.sh")
_MAX_SCRIPTS = 100


def _docker_config(data: bytes | None) -> ImageConfig | None:
    try:
        return msgspec.json.decode(data, type=ImageConfig) if data else None
    except (ValueError, RecursionError) as error:
        raise ImageError(f"its oci-config.json is bad: {error}", "Build it again.") from error


def _with_system_folders(path: str) -> str:
    """Adds the usual folders that a Docker image's PATH lacks to its end, as Apptainer does."""
    folders = path.split(":") if path else []
    return ":".join(folders + [folder for folder in SYSTEM_PATH.split(":") if folder not in folders])


def _environment(rootfs: Root, docker: ImageConfig | None) -> tuple[dict[str, str], list[str]]:
    """Returns the image's variables, and the scripts that are left for a shell in the task to run.

    Those are all from the first script that does more than set variables. The earlier scripts are worked out
    here, since their variables say what the task needs of a GPU before it starts."""
    names = sorted(n for n in rootfs.names(f"{FOLDER}/env") if n.endswith(".sh") and n not in _APPTAINERS_OWN)
    if len(names) > _MAX_SCRIPTS:
        raise ImageError(f"{FOLDER}/env has more than the limit of {_MAX_SCRIPTS} scripts", "Join them.")
    variables, paths = {"PATH": SYSTEM_PATH}, [f"{FOLDER}/env/{name}" for name in names]
    for index, name in enumerate(names):
        if docker and name in _FROM_DOCKER:
            variables |= docker.variables
        elif (after := evaluate(text_of(rootfs, paths[index]), variables)) is not None:
            variables = after
        else:
            return variables, paths[index:]
        if name in _FROM_DOCKER:
            variables["PATH"] = _with_system_folders(variables.get("PATH", ""))
    return variables, []


def read_config(rootfs: Root, oci_config: bytes | None) -> tuple[ImageConfig, list[str]]:
    """Returns the image's config, and words to put before any command if its environment needs a shell."""
    docker, runscript = _docker_config(oci_config), text_of(rootfs, _RUNSCRIPT)
    variables, scripts = _environment(rootfs, docker)
    entrypoint: list[str] | None = [_RUNSCRIPT]
    cmd = None
    if "\nOCI_ENTRYPOINT=" in runscript:
        # The script that stands for Docker's command would expand its arguments a second time.
        if docker:
            entrypoint, cmd = docker.entrypoint, docker.cmd
        else:
            variables["SINGULARITY_NO_EVAL"] = "1"
    elif not commands_in(runscript) or "There is no runscript defined" in runscript:
        entrypoint, cmd = None, ["/bin/sh"]
    config = ImageConfig(
        env=[f"{name}={value}" for name, value in variables.items()],
        entrypoint=entrypoint,
        cmd=cmd,
        working_dir=docker.working_dir if docker else None,
        stop_signal=docker.stop_signal if docker else None,
    )
    if not scripts:
        return config, []
    # Apptainer's own interpreter knows bash's `source`, so scripts use that.
    shell = "/bin/bash" if rootfs.is_file("/bin/bash") else "/bin/sh"
    sourcing = "".join(f". {shlex.quote(path)}; " for path in scripts)
    return config, [shell, "-c", f'environment() {{ {sourcing}}}; environment; exec "$@"', "sh"]
