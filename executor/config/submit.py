"""The config's table for `gpuexec submit`."""

from isolators.contract import Settings


class SubmitSettings(Settings, frozen=True):
    """The [submit] table: defaults for `submit`'s flags, and the other settings of submitted jobs."""

    scheduler: str | None = None
    master: str | None = None
    executor_image: str | None = None
    executor_command: str | None = None
    role: str = "*"
    credential: str | None = None
    tls: bool = False
    ca_file: str | None = None
    code_store: str | None = None
    """Where to put code that is too large to go inside the job: a shared folder, or a registry's
    repository."""
    own_ids: bool = False
    """A job that names no user runs with its submitter's user and group ids."""
    ssh: tuple[str, ...] = ("ssh",)
    agent_gpuexec: str | None = None
    """How a login shell on an agent starts gpuexec as root."""

    def __post_init__(self) -> None:
        if not (self.ssh and self.ssh[0]):
            raise ValueError("ssh needs a program")
        if self.code_store and self.code_store.startswith((".", "~")):
            raise ValueError("code_store must be an absolute path, or a repository such as HOST/team/code")
