"""One soak, top to bottom: play the plan, let things settle, and check."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack, closing
from typing import NamedTuple

from soak import checks, work
from soak.faults import FAULTS, NEED_A_TASK, TAKES_TURNS_WITH
from soak.plan import AFTER_UPGRADE, LAST_ROUND, Fault
from soak.site import Site

_SETTLE_TRIES = 90


class Result(NamedTuple):
    reports: list[work.Report]
    struck: Counter
    breaches: dict[str, list[str]]


async def _play(site, plan, at_once, on_progress):
    slots, turns = asyncio.Semaphore(at_once), {kind: asyncio.Lock() for kind in FAULTS}
    exit_codes, struck, works = {}, Counter(), sum(not isinstance(step, Fault) for step in plan)

    async def perform(step):
        exit_codes[step] = await work.perform(site, step)
        on_progress(sum(done.instances for done in exit_codes))
        for _ in range(step.instances):
            slots.release()

    async def strike(step):
        async with AsyncExitStack() as stack:
            for kind in (step.kind, *TAKES_TURNS_WITH.get(step.kind, ())):
                await stack.enter_async_context(turns[kind])
            if step.kind in NEED_A_TASK and len(exit_codes) == works:
                return
            site.note("fault", step.kind)
            has_struck = await FAULTS[step.kind](site, random.Random(step.seed))
        struck[step.kind] += has_struck

    async with asyncio.TaskGroup() as group:
        for step in plan:
            if isinstance(step, Fault):
                group.create_task(strike(step))
                continue
            for _ in range(step.instances):
                await slots.acquire()
            group.create_task(perform(step))
    return exit_codes, struck


async def _leftovers(site, before):
    for _ in range(_SETTLE_TRIES):
        # Where a guard was killed along with its supervisor, the next command cleans up.
        await site.operate("gpuexec", "ps")
        if not (left := list(checks.nothing_is_left(site.host, before, site.rebooted_tasks))):
            break
        await asyncio.sleep(1)
    return left


async def _soak(site, plan, at_once, on_progress):
    before = site.host.snapshot()
    keeper = asyncio.create_task(site.keep_daemons_up())
    exit_codes, struck = await _play(site, plan, at_once, on_progress)
    # A task's monitor may have quarantined a GPU just after it was healed and cleared.
    await site.operate("gpuexec", "gpus", "clear")
    last_codes, log_after_upgrade = {}, ""
    if struck["driver"] and any(step.filesystem == AFTER_UPGRADE.filesystem for step in exit_codes):
        await FAULTS["driver"](site, random.Random(0))
        last_codes[AFTER_UPGRADE] = await work.perform(site, AFTER_UPGRADE)
        log_after_upgrade = work.log_of(site, AFTER_UPGRADE)
    last_codes |= {step: await work.perform(site, step) for step in LAST_ROUND}
    left = await _leftovers(site, before)
    reports = await work.reports(site, exit_codes)
    files = await work.files_of_successes(site, exit_codes, reports)
    last_reports = await work.reports(site, last_codes)
    keeper.cancel()
    ledger = [line.split() for line in (site.witness / "ledger").read_text().splitlines()]
    logs = {w.name: work.log_of(site, w) for w in exit_codes}
    agent_logs = [path.read_text(errors="replace") for path in site.agent_logs()]
    scheduler_logs = site.scheduler_logs()
    operator_log = (site.folder / "logs/operator.log").read_text(errors="replace")
    found = {
        "no GPU is in two tasks, beside a stranger, or shared past its memory": checks.gpus_are_exclusive(
            ledger, {w.name: w for w in exit_codes | last_codes}
        ),
        "every task has one terminal state": [
            *checks.each_task_ends_once(ledger, reports, work.history(site)),
            *checks.each_attempt_has_one_terminal_update(agent_logs, scheduler_logs.values()),
        ],
        "every reported success has its files": checks.successes_have_their_files(files),
        "no task starts with the wrong driver": checks.drivers_match(ledger),
        "no task depends on Mesos's copy of the driver": checks.executors_reach_the_hosts_driver(
            logs, log_after_upgrade
        ),
        "no command is held up": site.held_up,
        "nothing is left": left,
        "every error is an expected one": checks.no_bug_is_reported(
            logs | scheduler_logs | {"operator": operator_log}
        ),
        "tasks run again afterwards": (
            f"{r.name}: {r.state}: {r.message}" for r in last_reports if not r.is_as_planned
        ),
    }
    return Result(reports, struck, {rule: list(lines) for rule, lines in found.items()})


def soak(folder, plan, at_once, on_progress=lambda done: None):
    works = [step for step in plan if not isinstance(step, Fault)]
    needs = {step.kind if isinstance(step, Fault) else step.filesystem for step in plan}
    site = Site(folder, sum(step.instances for step in works), needs)
    with closing(site.host):
        site.start()
        return asyncio.run(_soak(site, plan, at_once, on_progress))
