"""Runs the plan's tasks as a user would, and gathers what gpuexec says became of them."""

import asyncio
import re
from functools import partial
from typing import NamedTuple

from support.cluster import MASTER
from support.host import STATE

from executor.scheduler.policy.instance import task_id_of
from executor.scheduler.store.records import Jobs
from executor.state.history import History
from soak import stalled_reader
from soak.plan import Work
from soak.site import config_for

_TRIES = 30


class Report(NamedTuple):
    """What gpuexec says of one task."""

    work: Work
    name: str
    """As its last attempt gave it to the witness."""
    state: str | None
    exit_code: int | None
    message: str

    @property
    def is_as_planned(self):
        return self.exit_code == self.work.exit_code


async def perform(site, work):
    """Returns the exit code of `run` or `submit`, or None if it hung."""
    flags = [f"--name={work.name}", f"--gpus={work.gpus}", f"--volume={site.witness}:/witness"]
    flags.append(f"--output={site.folder}/results/{work.name}")
    flags += {
        "folder": [f"--image={site.folder}/rootfs"],
        "archive": [f"--image={site.folder}/image.tar"],
        "taskfs": ["--taskfs=driverless"],
        "own-rootfs": ["--taskfs=driverless", "--executor-image=gpuexec"],
        "registry": [f"--image={site.registry_image}", "--pull=always"],
        "host": [],
    }[work.filesystem]
    if work.on_mesos:
        verb, name = "submit", f"{work.name}/{{{{task_id}}}}"
        flags += [f"--master={MASTER}", f"--instances={work.instances}", "--wait=4m", "--verbose"]
        # The client stands for another machine, whose disk does not fill.
        env = {"GPUEXEC_STATE_DIR": f"{site.folder}/client", "GPUEXEC_CONFIG": config_for("crun")}
    else:
        verb, name, env = "run", work.name, {"GPUEXEC_CONFIG": config_for(work.runtime)}
        flags += ["--wait=4m"]
    command = "/witness/witness", name, work.milliseconds, work.exit_code, int(work.leaves_a_daemon)
    call = site.call
    if site.readers_to_stall:
        site.readers_to_stall -= 1
        call, flags = partial(stalled_reader.call, site), [*flags, "--verbose"]
    for _ in range(_TRIES):
        site.note("launch", work.name)
        code = await call(work.name, "gpuexec", verb, *flags, "--", *command, env=env)
        # `submit` gives up on a master that it has never reached, and its user would try again.
        if not _last_error(site, work).startswith("cannot reach Mesos"):
            break
        await asyncio.sleep(1)
    return code


def log_of(site, work):
    return (site.folder / f"logs/{work.name}.log").read_text(errors="replace")


def _last_error(site, work):
    return "".join(re.findall(r"(?m)^gpuexec: (?!warning)(.*)", log_of(site, work))[-1:])


def reports(site, exit_codes):
    """`run` answers by its exit code, and `submit` by its record of the job."""
    jobs = {record.job.name: record for record in Jobs(f"{site.folder}/client").all()}
    for work, code in exit_codes.items():
        said = _last_error(site, work)
        if not work.on_mesos:
            state = {None: None, 0: "finished", -9: "lost"}.get(code, "failed")
            yield Report(work, work.name, state, code, said)
        elif work.name not in jobs:
            yield from [Report(work, work.name, code and "failed", code, said)] * work.instances
        else:
            for instance in jobs[work.name].progress().instances:
                name, ending = f"{work.name}/{task_id_of(jobs[work.name].id, instance)}", instance.ending
                state = instance.state if code is not None else None
                yield Report(work, name, state, ending and ending.exit_code, ending.message if ending else "")


async def files_of_successes(site, exit_codes, reports):
    """For each task whose command exited 0: its name, what `--output` has, and what `cp` finds in its root."""
    found = []
    for report in reports:
        if exit_codes[work := report.work] != 0:
            continue
        number = report.name.split(".")[-2] if work.on_mesos else ""
        result = site.folder / "results" / work.name / (number if work.instances > 1 else "") / "result"
        texts = {"--output": result.read_text() if result.exists() else None}
        if work.filesystem != "host":
            env = {"GPUEXEC_STATE_DIR": f"{site.folder}/client"} if work.on_mesos else {}
            source, copy = f"{work.name}{number and '.'}{number}:/etc/result", site.folder / "copied"
            is_copied = await site.call("operator", "gpuexec", "cp", source, copy, env=env) == 0
            texts["its root"] = copy.read_text() if is_copied else None
        found.append((report.name, texts))
    return found


def history(site):
    return History(str(site.host.path(STATE))).all()
