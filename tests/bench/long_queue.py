"""long_queue.py JOB COUNT: fills a stopped scheduler's queue with variants of JOB, and times its decisions.

The jobs belong to 50 users, and have each priority, four sizes and various deadlines. It prints the median
seconds of one whole decision, from gathering the situation to writing the promises."""

import gc
import random
import sys
import time
from statistics import median

from msgspec.structs import replace

from executor.config import STATE_FOLDER, load_config
from executor.scheduler import whereabouts
from executor.scheduler.server.core import Core
from executor.scheduler.store.database import Database
from executor.scheduler.store.records import NO_LOGIN, Standing


def fill(database, model_id, count):
    model, keys, dice = database.job(model_id).stored, database.keys_of(model_id), random.Random(count)
    with database.transaction():
        for number in range(sum(1 for _ in database.active()), count + 2):
            needs = {**model.demand.needs, "gpus": dice.choice([1, 1, 2, 4, 8])}
            stored = replace(
                model,
                id=f"job-{dice.getrandbits(48):012x}",
                name=f"train-{number}",
                stamp=model.stamp + number * 1e-6,
                submitter=f"user{dice.randrange(50)}",
                priority=dice.choice(["high", "low", *["normal"] * 8]),
                demand=model.demand._replace(
                    needs=needs, deadline=dice.choice([None, dice.randrange(60, 90_000)])
                ),
            )
            database.add(stored, keys, Standing(), None)


def seconds_of_a_decision(database):
    (core := Core(STATE_FOLDER, database, load_config(()))).load(NO_LOGIN)
    gc.freeze()
    while (line := core.line_of(None)).decided is None:
        core.turn()
    times = []
    for _ in range(21):
        began = time.perf_counter()
        line.decide(core.shares)
        times.append(time.perf_counter() - began)
    assert len(line.decided.situation.waiting) >= int(sys.argv[2]) and line.decided.decision.kept
    return median(times)


fill(database := Database(whereabouts.database_of(STATE_FOLDER)), sys.argv[1], int(sys.argv[2]))
print(seconds_of_a_decision(database))
