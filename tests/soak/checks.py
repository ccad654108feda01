"""What must hold whatever went wrong. Each check yields a line for each breach."""

import os
import re
from collections import Counter, defaultdict

from support import DRIVER
from support.host import STATE

from executor.job.request import KEPT_FOLDER, PRIVATE_FOLDER
from executor.mesos.wire import TERMINAL_STATES
from soak.site import DISK

_FINAL = ("finished", "failed", "killed", "lost")
# What the agent makes up itself ends in "from @0.0.0.0:0".
_FROM_EXECUTOR = re.compile(
    r"Handling status update (\w+) \(Status UUID: (\S+)\) for task (\S+) .*of framework \S+$", re.MULTILINE
)


def _work_of(name):
    return name.partition("/")[0]


def gpus_are_exclusive(ledger, works):
    for kind, name, *rest in ledger:
        if kind == "clash":
            yield f"{name} got GPU {rest[0]} while others had it, or too much of it"
        elif kind == "start" and len(rest[2:]) != (asked := works[_work_of(name)].gpus):
            yield f"{name} asked for {asked} GPUs, and could open {rest[2:]}"


def drivers_match(ledger):
    """A reload can always overtake a launch. So a task's driver must have been loaded at some time after it
    was asked for, and after its GPUs' last holders were last seen."""
    loaded, replaced_at, launched_at, held_at, gpus_of = {DRIVER}, {}, {}, {}, {}
    for now, (kind, name, *rest) in enumerate(ledger):
        if kind == "loading":
            loaded.add(name)
        elif kind == "loaded":
            replaced_at |= dict.fromkeys(loaded - {name}, now)
            loaded = {name}
        elif kind == "launch":
            launched_at[name] = now
        elif kind == "start" and (gpus := rest[2:]):
            (cuda, nvml), gpus_of[name] = rest[:2], gpus
            since = max(launched_at[_work_of(name)], *(held_at.get(gpu, 0) for gpu in gpus))
            if cuda != nvml or (cuda not in loaded and replaced_at.get(cuda, -1) < since):
                yield f"{name} started with libcuda {cuda} and NVML {nvml} under {' or '.join(loaded)}"
        held_at |= dict.fromkeys(gpus_of.get(name, ()), now)


def executors_reach_the_hosts_driver(logs, log_after_upgrade):
    """`submit` gives an executor in its own image the host's `/`, so Mesos's stale volume cannot stop it. That
    volume may stand in while an upgrade is under way, but not once it is over."""
    if found := re.search(r".*(Mesos mounted no usable driver|CUDA programs will fail).*", log_after_upgrade):
        yield f"after the last upgrade: {found[0]}"
    for name, text in logs.items():
        if found := re.search(r".*Mesos mounted no usable driver.*", text):
            yield f"{name}: {found[0]}"


def each_task_ends_once(ledger, reports, history):
    starts = Counter(name for kind, name, *_ in ledger if kind == "start")
    ends = {name for kind, name, *_ in ledger if kind == "end"}
    yield from (f"{name} started {count} times" for name, count in starts.items() if count > 1)
    for report in reports:
        if report.state not in _FINAL:
            yield f"{report.name} has no terminal state"
        elif report.state == "finished" and (report.name not in ends or report.work.exit_code):
            yield f"{report.name} is said to have finished, and did not"
    # A summary that a power cut has torn has only its id.
    records = Counter(task.mesos_task_id or task.name or task.id for task in history)
    yield from (f"{name} has {count} records" for name, count in records.items() if count > 1)
    codes = {report.name: report.exit_code for report in reports if report.state != "lost"}
    for task in history:
        if task.state not in _FINAL:
            yield f"`ps` shows {task.mesos_task_id or task.name} as {task.state}"
        elif task.state != "lost" and codes.get(task.name, task.exit_code) != task.exit_code:
            yield f"{task.name} exited {codes[task.name]}, and `ps` shows {task.exit_code}"


def each_attempt_has_one_terminal_update(agent_logs, scheduler_logs):
    """An agent drops an executor's second one, so only its log shows that. An update may be sent again."""
    sent, heard = defaultdict(set), defaultdict(set)
    for state, uuid, task_id in (update for log in agent_logs for update in _FROM_EXECUTOR.findall(log)):
        if state in TERMINAL_STATES:
            sent[task_id].add((state, uuid))
    for task_id, state in (m for log in scheduler_logs for m in re.findall(r"(\S+): (TASK_\w+)", log)):
        if state in TERMINAL_STATES:
            heard[task_id].add(state)
    for who, updates in (("its executor sent", sent), ("its scheduler heard", heard)):
        yield from (f"{name}: {who} {sorted(ends)}" for name, ends in updates.items() if len(ends) > 1)
    if not (sent and heard):
        yield "the logs of the agents or of the schedulers show no update that can be read"


def successes_have_their_files(found):
    for name, texts in found:
        yield from (
            f"{name} succeeded, and {place} has {text!r}" for place, text in texts.items() if text != name
        )
    if not found:
        yield "no task succeeded, so no result was looked at"


def no_bug_is_reported(logs):
    for name, text in logs.items():
        if found := re.search(r".*(Traceback|This is a bug).*", text):
            yield f"{name}: {found[0]}"


def _temporary_files(host):
    """gpuexec starts the name of unfinished work with a dot."""
    for folder, folders, files in os.walk(host.path(STATE)):
        names = set(folders + files) - {".lock", PRIVATE_FOLDER}
        yield from (f"{folder}/{name}" for name in names if name[0] == ".")
        # What is below these is a task's or an image's own.
        folders[:] = [
            name for name in folders if name not in ("sandbox", "root", "fs", "rootfs", PRIVATE_FOLDER)
        ]
    workspaces = "*/slaves/*/frameworks/*/executors/*/runs/*-*", "state/jobs/*/*"
    for pattern in ("tmp/*", *(f"{each}/{PRIVATE_FOLDER}/*" for each in workspaces)):
        yield from (str(path) for path in host.path(DISK).glob(pattern) if not path.match(KEPT_FOLDER))


def nothing_is_left(host, before, rebooted_tasks):
    """After a reboot, what a task had in its workspace is left to the agent, or goes with its job."""
    added, lines = host.added_since(before), host.processes()
    # The master, the agents and the team's scheduler have been replaced.
    processes = (f"{pid} {lines[pid]}" for pid in added.pop("processes", ()) if pid in lines)
    added["processes"] = [
        line
        for line in processes
        if not re.match(r"\d+ (mesos-master|mesos-agent|\S+ \S+/gpuexec scheduler) ", line)
    ]
    added["temporary files"] = [
        path
        for path in _temporary_files(host)
        if path.partition(f"/{PRIVATE_FOLDER}/")[2] not in rebooted_tasks
    ]
    for kind, things in added.items():
        yield from (f"{kind}: {thing.removeprefix(str(host.path('')))}" for thing in sorted(things))
