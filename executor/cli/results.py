"""Copies a task's $GPUEXEC_OUTPUT to the folder that `--output` names."""

import os
import stat

from executor.cli import sandbox_copy
from executor.cli.sandbox_copy import LocalSandbox, RemoteSandbox, Sandbox
from executor.framework.agent_files import AgentFiles
from executor.job.parts import OUTPUT_FOLDER
from executor.state.history import History
from isolators.base import log
from isolators.base.rootfs import Root
from isolators.errors import Failure, step


def _copy(sandbox: Sandbox, target: str) -> None:
    with step(f"copy the results to {target}"):
        if stat.S_ISDIR(mode := sandbox.modes("").get(OUTPUT_FOLDER, 0)):
            for left_out in sandbox_copy.copy(sandbox, OUTPUT_FOLDER, mode, os.path.realpath(target)):
                log.warning("left out: %s", left_out)


def copy_from_task(state_dir: str, task_id: str, target: str) -> None:
    if not os.path.isdir(sandbox := f"{History(state_dir).folder_of(task_id)}/sandbox"):
        return
    try:
        with Root(sandbox) as root:
            _copy(LocalSandbox(root), target)
    except Failure as failure:
        raise Failure(failure.problem, f"`gpuexec cp {task_id}:output DIR` tries again.") from failure


def copy_from_agent(files: AgentFiles, target: str) -> None:
    _copy(RemoteSandbox(files), target)
