"""Runs the plan's tasks as a user would, and gathers what gpuexec says became of them."""

import asyncio
import re
from functools import partial
from typing import NamedTuple

from support.cluster import MASTER
from support.host import STATE

from executor.state.history import History
from soak import stalled_reader
from soak.plan import USERS, Work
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


def _results_of(site, work):
    return site.users[work.submitter or 0].folder / "results" / work.name


async def perform(site, work):
    """Returns the exit code of `run` or `submit`, or None if it hung."""
    flags = [f"--name={work.name}", f"--gpus={work.gpus}", f"--volume={site.witness}:/witness"]
    flags.append(f"--output={_results_of(site, work)}")
    flags += [f"--gpu-memory={10 * work.quarters}g"] if work.quarters else []
    flags += {
        "folder": [f"--image={site.folder}/rootfs"],
        "archive": [f"--image={site.folder}/image.tar"],
        "taskfs": ["--taskfs=driverless"],
        "own-rootfs": ["--taskfs=driverless", "--executor-image=gpuexec"],
        "registry": [f"--image={site.registry_image}", "--pull=always"],
        "host": [],
    }[work.filesystem]
    verb, name, env = "run", work.name, {"GPUEXEC_CONFIG": config_for(work.runtime)}
    flags.append("--wait=4m")
    if work.submitter is not None:
        verb, name = "submit", f"{work.name}/{{{{task_id}}}}"
        flags += [f"--instances={work.instances}", "--verbose", *[f"--master={MASTER}"] * work.on_mesos]
    command = (
        "/witness/witness",
        name,
        work.milliseconds,
        work.exit_code,
        int(work.leaves_a_daemon),
        work.quarters,
    )
    call = site.call
    if site.readers_to_stall:
        site.readers_to_stall -= 1
        call, flags = partial(stalled_reader.call, site), [*flags, "--verbose"]
    for _ in range(_TRIES):
        site.note("launch", work.name)
        code = await call(
            work.name, "gpuexec", verb, *flags, "--", *command, uid=work.submitter or 0, env=env
        )
        # `submit` gives up on a master or a scheduler that it has never reached, and its user would try again.
        if not _last_error(site, work).startswith("cannot reach") or "submitted" in log_of(site, work):
            break
        await asyncio.sleep(1)
    return code


def log_of(site, work):
    return (site.folder / f"logs/{work.name}.log").read_text(errors="replace")


def _last_error(site, work):
    return "".join(re.findall(r"(?m)^gpuexec: (?!warning)(.*)", log_of(site, work))[-1:])


async def reports(site, exit_codes):
    """`run` answers by its exit code, and `submit` by what its scheduler says of the job."""
    jobs, found = {name: job for uid in USERS for name, job in (await site.jobs_of(uid)).items()}, []
    for work, code in exit_codes.items():
        said = _last_error(site, work)
        if work.submitter is None:
            state = {None: None, 0: "finished", -9: "lost"}.get(code, "failed")
            found.append(Report(work, work.name, state, code, said))
        elif work.name not in jobs:
            found += [Report(work, work.name, code and "failed", code, said)] * work.instances
        else:
            for each in await site.ask(work.submitter, "ps", jobs[work.name]["id"]):
                name, state = (
                    f"{work.name}/{each['mesos_task_id']}",
                    each["state"] if code is not None else None,
                )
                found.append(Report(work, name, state, each["exit_code"], each["message"] or ""))
    return found


async def files_of_successes(site, exit_codes, reports):
    """For each task whose command exited 0: its name, what `--output` has, and what `cp` finds in its root."""
    found = []
    for report in reports:
        if exit_codes[work := report.work] != 0:
            continue
        task, uid = re.sub(r".*/(.*)\.\d+", r"\1", report.name), work.submitter or 0
        result = _results_of(site, work) / (task.split(".")[1] if work.instances > 1 else "") / "result"
        texts = {"--output": result.read_text() if result.exists() else None}
        if work.filesystem != "host":
            copy = site.users[uid].folder / "copied"
            is_copied = (
                await site.call("operator", "gpuexec", "cp", f"{task}:/tmp/result", copy, uid=uid) == 0
            )
            texts["its root"] = copy.read_text() if is_copied else None
        found.append((report.name, texts))
    return found


def history(site):
    return History(str(site.host.path(STATE))).all()
