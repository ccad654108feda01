"""What a seed decides: the tasks, the faults and their order. Timing is left to the machine."""

import random
from typing import NamedTuple

_LARGEST_JOB = 5
USERS = 0, 2001, 2002, 2003


class Work(NamedTuple):
    """One `gpuexec run`, or one submitted job."""

    name: str
    on_mesos: bool
    instances: int
    gpus: int
    filesystem: str
    runtime: str
    milliseconds: int
    exit_code: int
    leaves_a_daemon: bool
    submitter: int | None = None
    """The user who submits the job. It is None for `run`."""
    quarters: int = 0
    """The task's share of its one GPU, or zero for whole GPUs."""

    @property
    def way(self):
        return "run" if self.submitter is None else "submit to Mesos" if self.on_mesos else "submit here"


class Fault(NamedTuple):
    kind: str
    seed: int


# After the last fault, these must run, and each needs all of the GPUs that it may have.
LAST_ROUND = [
    Work("last-run", False, 1, 6, "archive", "crun", 0, 0, False),
    Work("last-job-here", False, 2, 6, "archive", "crun", 0, 0, False, USERS[1]),
    Work("last-job", True, 2, 4, "archive", "crun", 0, 0, False, 0),
]
# This is the first launch after a last change of driver, so no other task has built a volume for it.
AFTER_UPGRADE = Work("after-upgrade", True, 1, 1, "own-rootfs", "crun", 0, 0, False, 0)


def _work(dice, name, on_mesos, submitter, instances, extras):
    # Large requests keep a queue for the GPUs of `run`, so that faults meet tasks that wait.
    gpus = dice.choice([0, 1, 1, 2, 1 if on_mesos else 6])
    return Work(
        name,
        on_mesos,
        instances,
        gpus=gpus,
        quarters=dice.choice([0, 0, 1, 2, 3]) if gpus == 1 else 0,
        filesystem=dice.choice(["folder", "archive", "host", *["taskfs"] * on_mesos, *extras]),
        runtime=dice.choice(["crun", "runc"]),
        milliseconds=dice.choice([0, 100, 500, 1500, 3000]),
        exit_code=dice.choice([0, 0, 0, 7]),
        leaves_a_daemon=dice.random() < 0.3,
        submitter=submitter,
    )


def make_plan(seed, tasks, at_once, fault_kinds, fault_every, mesos_share=0.5, own_rootfs=False):
    """Faults are dealt from a deck, so each kind comes before any repeats."""
    dice, plan, deck, faults = random.Random(seed), [], [], 0
    counts = {True: 0, False: 0}
    while left := tasks - sum(counts.values()):
        on_mesos = counts[True] < mesos_share * sum(counts.values())
        submitter = dice.choice([0, *USERS] if on_mesos else [*USERS, *[None] * 2 * len(USERS)])
        instances = 1 if submitter is None else dice.randint(1, min(_LARGEST_JOB, at_once, left))
        extras = ["own-rootfs"] * (own_rootfs and on_mesos) + ["registry"] * ("registry" in fault_kinds)
        plan.append(_work(dice, f"w{len(plan)}", on_mesos, submitter, instances, extras))
        counts[on_mesos] += instances
        while fault_kinds and faults < sum(counts.values()) // fault_every:
            deck = deck or dice.sample(fault_kinds, len(fault_kinds))
            plan.append(Fault(deck.pop(), dice.getrandbits(32)))
            faults += 1
    return plan
