"""The operator's limits on what a framework's job may ask for."""

import os

from executor.config import CONFIG_FOLDER, PolicySettings
from executor.request import AgentContainer
from isolators.errors import Invalid
from isolators.filesystem import is_within

PRIVATE_FOLDER = ".gpuexec"


def allowed_host_path(path: str, agent: AgentContainer, policy: PolicySettings, state_dir: str) -> str:
    """Returns the path with its links resolved. A relative one starts in the Mesos sandbox."""
    real = os.path.realpath(os.path.join(agent.sandbox, path))
    private = (state_dir, CONFIG_FOLDER, f"{agent.sandbox}/{PRIVATE_FOLDER}")
    for folder in map(os.path.realpath, private):
        if is_within(real, folder) or is_within(folder, real):
            raise Invalid(
                f"the path {path} would expose the executor's own folder {folder}", "Use a narrower path."
            )
    allowed = map(os.path.realpath, (agent.sandbox, *agent.mounted, *policy.host_paths))
    if not any(is_within(real, folder) for folder in allowed):
        leads = f", which leads to {real}," if real != path else ""
        raise Invalid(
            f"the host path {path}{leads} is not open to jobs on this agent",
            "Have Mesos mount it in the sandbox, or ask the operator to add it to policy.host_paths.",
        )
    return real
