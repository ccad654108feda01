"""Seeded properties of the queue's policy, over worlds that support/queue_model.py generates and runs.

Each test counts the cases that it has met, and asserts that those are many. A test therefore cannot pass
merely because the worlds never reach what it is about."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property

import pytest
from support.queue_model import (
    HIGH,
    LOW,
    NORMAL,
    OFFER_SECONDS,
    Agent,
    Job,
    Pool,
    World,
    some_agents,
    some_job,
    some_world,
    times,
)

from executor.scheduler.policy.decision import decide
from executor.scheduler.policy.order import in_order
from executor.scheduler.policy.outlook import Reasons, forecast

HOUR = 3600
LONGEST_GRACE = 30
# Each test has one batch of seeds in the short run, and further batches in the full one.
BATCHES = [0, *(pytest.param(batch, marks=pytest.mark.slow) for batch in range(1, 6))]
in_batches = pytest.mark.parametrize("batch", BATCHES, scope="module")


def seeds(batch, count):
    return range(batch * count, (batch + 1) * count)


class Moment:
    """One decision, with what the checks need to know of it worked out from the model's own jobs."""

    def __init__(self, pool, step):
        self.world, self.jobs, self.agents = pool.world, pool.jobs, pool.world.agents
        self.situation, self.decision = situation, decision = step
        self.now, self.running, self.kept = situation.now, situation.running, decision.kept
        self.kept_job = self.jobs[self.kept.job.job_id] if self.kept else None
        self.waiting = [self.jobs[each.job_id] for each in situation.waiting]
        self.starts = [(self.jobs[job.job_id], a) for job, agents in decision.starts for a in agents]
        self.claims = [(self.jobs[job.job_id], a) for job, agents in decision.claims for a in agents]
        self.victims = [task for task, _ in decision.preempted]
        self.given = Counter(job for job, _ in self.starts + self.claims)
        self.unserved = [
            job
            for job, each in zip(self.waiting, situation.waiting, strict=True)
            if self.given[job] < each.instances
        ]

    def __repr__(self):
        return f"seed {self.world.seed} at {self.now}"

    def left(self, tasks, placed=()):
        """Returns what those tasks and placed instances leave of each agent. It may be less than nothing."""
        left = {agent.id: agent.total for agent in self.agents}
        for task in tasks:
            left[task.agent_id].subtract(task.needs)
        for job, agent_id in placed:
            left[agent_id].subtract(job.needs)
        return left

    def gpus_of(self, user, tasks, placed=()):
        held = sum(task.needs.get("gpus", 0) for task in tasks if task.user == user)
        return held + sum(job.gpus for job, _ in placed if job.user == user)

    def limit_of(self, user):
        return self.world.limits.get(user, math.inf)

    @cached_property
    def staying(self):
        return [task for task in self.running if not task.is_leaving and task not in self.victims]

    @cached_property
    def shares(self):
        """For each priority, each user's share before and after the decision. A task counts for five minutes
        more than it has run, among the jobs of its own priority and of lower ones."""
        shares, after = [], defaultdict(float, self.situation.shares)
        for rank in HIGH, NORMAL, LOW:
            before = after.copy()
            for task in self.running:
                before[task.user] += (task.needs.get("gpus", 0) + 0.01) * 300 * (task.rank == rank)
            after = before.copy()
            for job, count in self.given.items():
                after[job.user] += (job.gpus + 0.01) * 300 * count * (job.rank == rank)
            shares.append((before, after))
        return shares

    def is_overdue(self, job):
        return self.now - self.situation.passed.get(job.id, math.inf) >= HOUR

    def is_before(self, job, other):
        """Whether `job` comes before `other` throughout the decision: by priority, then share, then age."""
        if job.rank == other.rank and (self.is_overdue(job) or self.is_overdue(other)):
            if self.is_overdue(job) and self.is_overdue(other):
                since = self.situation.passed
                return since[job.id] < since[other.id] and job.user != other.user and not self.given[job]
            # A sweep is overdue for one turn only, after which it has its usual place.
            return self.is_overdue(job) and not self.given[job]
        if job.rank != other.rank or job.user == other.user:
            return (job.rank, job.submitted) < (other.rank, other.submitted)
        before, after = self.shares[job.rank]
        if after[job.user] == before[other.user] == 0:
            return job.submitted < other.submitted
        return after[job.user] < before[other.user] - 1e-6

    def is_held_by_limit(self, job):
        """Whether the user's limit may hold the job back. What the limit leaves is for the user's first
        job, so the job also waits if the limit holds back an earlier one."""
        if not job.gpus or job.user not in self.world.limits:
            return False
        tasks = [t for t in self.running if job.rank == LOW or (t.rank != LOW and not t.is_leaving)]
        held = self.gpus_of(job.user, tasks, self.starts + self.claims)
        mine = [each for each in self.unserved if each.user == job.user and self.world.could_run(each)]
        earlier = [each for each in mine if self.is_before(each, job)]
        if self.kept_job in earlier:
            earlier.remove(self.kept_job)
            held += self.kept_job.gpus * self.kept_job.at_once
        return any(held + each.gpus * each.at_once > self.limit_of(job.user) for each in (job, *earlier))

    def may_use_kept_room(self, job):
        if not self.kept or job is self.kept_job or self.is_before(job, self.kept_job):
            return True
        can_be_stopped = job.rank == LOW != self.kept_job.rank
        return can_be_stopped or self.now + job.longest_run <= self.kept.at < math.inf

    def in_the_way_of_kept_job(self, at):
        """Returns the tasks that will keep their room from the kept job at that time, as deadlines tell."""
        tasks = [task for task in self.staying if task.rank != LOW or self.kept_job.rank == LOW]
        return [task for task in tasks if at == math.inf or task.ends > at]

    def outside_kept_room(self, amounts):
        then = self.left(self.in_the_way_of_kept_job(self.kept.at), self.starts + self.claims)
        room = times(self.kept_job.needs, self.kept_job.at_once)
        return {a: each & (then[a] - room) if a in self.kept.spare else each for a, each in amounts.items()}


@pytest.fixture(scope="module")
def histories(batch):
    pools = [Pool(some_world(seed)).run() for seed in seeds(batch, 48)]
    return [(pool, [Moment(pool, step) for step in pool.steps]) for pool in pools]


@pytest.fixture(scope="module")
def moments(histories):
    return [moment for _, moments in histories for moment in moments]


def assert_reached(met, **least):
    assert {name: met[name] for name, count in least.items() if met[name] < count} == {}


def is_sound(left):
    return all(value >= 0 for amounts in left.values() for value in amounts.values())


# No limit is passed.


@in_batches
def test_no_machine_is_overcommitted_and_nothing_starts_outside_an_offer(moments):
    met = Counter()
    for moment in moments:
        assert is_sound(moment.left(moment.staying, moment.starts + moment.claims)), moment
        free = {each.room.agent_id: Counter(each.room.free) for each in moment.situation.machines}
        for job, agent_id in moment.starts:
            free[agent_id].subtract(job.needs)
            met["last_gpu"] += job.gpus > 0 == free[agent_id]["gpus"]
            met["last_cpu"] += free[agent_id]["cpus"] == 0
        assert is_sound(free), moment
        met["offer_awaited"] += bool(moment.claims) and len(moment.staying) == len(moment.running)
    assert_reached(met, last_gpu=300, last_cpu=30, offer_awaited=200)


@in_batches
def test_no_user_holds_more_than_their_gpus(moments):
    met = Counter()
    for moment in moments:
        for user in {job.user for job in moment.given}:
            held = moment.gpus_of(user, moment.running, moment.starts)
            promised = moment.gpus_of(user, moment.staying, moment.starts + moment.claims)
            assert max(held, promised) <= moment.limit_of(user), moment
            met["at_the_limit"] += held == moment.limit_of(user)
    assert_reached(met, at_the_limit=100)


@in_batches
def test_gangs_start_whole_and_constraints_hold(moments):
    met = Counter()
    for moment in moments:
        for each in moment.situation.waiting:
            assert moment.given[moment.jobs[each.job_id]] <= each.instances, moment
        for placed in moment.starts, moment.claims:
            for job, count in Counter(job for job, _ in placed).items():
                assert not job.gang or count == job.instances, moment
                agents = {agent_id for each, agent_id in placed if each is job}
                assert all(job.may_run_on(agent) for agent in moment.agents if agent.id in agents), moment
                met.update(gang_on_several=job.gang and len(agents) > 1, zone=bool(job.zone))
                met.update(avoids=bool(job.avoids))
    assert_reached(met, gang_on_several=50, zone=100, avoids=30)


@in_batches
def test_only_low_tasks_are_preempted_and_none_that_could_have_stayed(moments):
    met = Counter()
    for moment in moments:
        firm = [(job, agent_id) for job, agent_id in moment.starts + moment.claims if job.rank != LOW]
        for victim, needy in moment.decision.preempted:
            assert victim.rank == LOW and not victim.is_leaving and needy.rank != LOW, moment
            assert needy.job_id in {job.id for job, _ in moment.claims}, moment
            whole = [victim]
            if victim.is_in_a_gang:
                whole = [task for task in moment.running if task.job_id == victim.job_id]
            assert all(task in moment.victims for task in whole), moment
            has_room = is_sound(moment.left(moment.staying + whole, firm))
            gpus = moment.gpus_of(victim.user, moment.staying + whole, firm)
            assert not has_room or gpus > moment.limit_of(victim.user), moment
            met.update(for_room=not has_room, for_the_limit=has_room, gang=victim.is_in_a_gang)
    assert_reached(met, for_room=80, for_the_limit=5, gang=15)


def wait_for_start(moments, index, job):
    """Returns when the job next starts, or None if a job that may be before it in the order intervenes."""
    for moment in moments[index + 1 :]:
        if any(each is job for each, _ in moment.starts):
            return moment.now
        rivals = {*moment.given, moment.kept_job} - {job, None}
        if job.user in moment.decision.limited:
            rivals.add(moment.jobs[moment.decision.limited[job.user].job_id])
        if not all(moment.is_before(job, rival) for rival in rivals - {job}):
            return None
    return math.inf


@in_batches
def test_a_job_that_preempts_starts_when_the_grace_is_over(histories):
    met = Counter()
    for _, moments in histories:
        for index, moment in enumerate(moments):
            for job in {moment.jobs[needy.job_id] for _, needy in moment.decision.preempted}:
                if (started := wait_for_start(moments, index, job)) is not None:
                    assert started <= moment.now + LONGEST_GRACE + 2 * OFFER_SECONDS, (moment, job)
                    met["started"] += 1
    assert_reached(met, started=40)


# No GPU idles while a job that may use it waits.


@in_batches
def test_nothing_idles_while_a_job_that_may_use_it_waits(moments):
    met = Counter()
    for moment in moments:
        if moment.starts or moment.decision.is_cut_short:
            continue
        idle = moment.left(moment.running)
        free = {each.room.agent_id: Counter(each.room.free) for each in moment.situation.machines}
        for job in moment.waiting:
            # A job that has been promised room must still start at once if it can.
            amounts = idle if job in moment.unserved and not moment.given[job] else free
            if not job.fits(moment.agents, amounts):
                continue
            unclaimed = moment.left(moment.staying, [each for each in moment.claims if each[0] is not job])
            amounts = {agent_id: each & unclaimed[agent_id] for agent_id, each in amounts.items()}
            held = moment.gpus_of(job.user, moment.running, moment.claims) + job.gpus * job.at_once
            if not job.fits(moment.agents, amounts):
                met["claimed"] += 1
            elif (job.gpus and held > moment.limit_of(job.user)) or moment.is_held_by_limit(job):
                met["limit"] += 1
            else:
                assert not moment.may_use_kept_room(job), (moment, job)
                assert not job.fits(moment.agents, moment.outside_kept_room(amounts)), (moment, job)
                met["kept"] += 1
    assert_reached(met, claimed=200, limit=1000, kept=100)


@in_batches
def test_no_low_task_holds_room_that_another_job_may_use(moments):
    met = Counter()
    for moment in moments:
        if not any(task.rank == LOW for task in moment.staying):
            continue
        firm = [(job, agent_id) for job, agent_id in moment.starts + moment.claims if job.rank != LOW]
        amounts = moment.left([task for task in moment.staying if task.rank != LOW], firm)
        for job in moment.unserved:
            if job.rank != LOW and moment.world.could_run(job) and not moment.is_held_by_limit(job):
                usable = amounts if moment.may_use_kept_room(job) else moment.outside_kept_room(amounts)
                assert not job.fits(moment.agents, usable), (moment, job)
                met["waits_beside_low"] += 1
    assert_reached(met, waits_beside_low=1000)


# The order, and the room that is kept.


@in_batches
def test_no_job_is_served_before_an_earlier_one_that_could_have_had_its_place(moments):
    met = Counter()
    for moment in moments:
        for job, agent_id in set(moment.starts + moment.claims):
            agent = next(agent for agent in moment.agents if agent.id == agent_id)
            for other in moment.unserved:
                could = other.needs <= job.needs and other.at_once == 1 and other.may_run_on(agent)
                if could and other is not job and other.longest_run <= job.longest_run:
                    if job.rank == LOW != other.rank or moment.is_held_by_limit(other):
                        continue
                    if other.gpus > moment.limit_of(other.user):
                        continue
                    assert not moment.is_before(other, job), (moment, job, other)
                    by = (
                        "priority" if job.rank != other.rank else "age" if job.user == other.user else "share"
                    )
                    met[by] += other.submitted < job.submitted or by == "age"
    assert_reached(met, priority=100, share=20, age=100)


@in_batches
def test_room_is_kept_for_the_first_job_that_does_not_fit_from_the_earliest_time(moments):
    met = Counter()
    for moment in moments:
        kept, job = moment.kept, moment.kept_job
        for other in moment.unserved:
            is_earlier = not kept or moment.is_before(other, job)
            assert not is_earlier or not moment.world.could_run(other) or moment.is_held_by_limit(other), (
                moment
            )
        if not kept:
            continue
        assert job in moment.unserved and moment.world.could_run(job), moment
        assert len(kept.spare) <= job.at_once, moment
        if not moment.given:
            ends = sorted({task.ends for task in moment.in_the_way_of_kept_job(math.inf)} - {math.inf})
            fitting = (
                at for at in ends if job.fits(moment.agents, moment.left(moment.in_the_way_of_kept_job(at)))
            )
            assert kept.at == next(fitting, math.inf), moment
            met.update(told=kept.at < math.inf, untold=kept.at == math.inf, gang=len(kept.spare) > 1)
    assert_reached(met, told=1000, untold=300, gang=100)


@in_batches
def test_a_later_job_takes_kept_room_only_if_it_ends_in_time_or_is_low(moments):
    met = Counter()
    for moment in moments:
        if not (kept := moment.kept) or not moment.given:
            continue
        job, placed = moment.kept_job, moment.starts + moment.claims
        later = [(each, a) for each, a in placed if a in kept.spare and moment.is_before(job, each)]
        lasting = [(each, a) for each, a in later if not moment.may_use_kept_room(each)]
        earlier = [(each, a) for each, a in placed if each is job or moment.is_before(each, job)]
        earlier = [
            (each, a) for each, a in earlier if not moment.now + each.longest_run <= kept.at < math.inf
        ]
        then = moment.left(moment.in_the_way_of_kept_job(kept.at), earlier + lasting)
        if kept.at < math.inf:
            assert job.fits([agent for agent in moment.agents if agent.id in kept.spare], then), moment
        for each, agent_id in lasting:
            assert all(then[agent_id][name] >= job.needs[name] for name in each.needs), moment
        for each, _ in later:
            met[
                "beside" if not moment.may_use_kept_room(each) else "low" if each.rank == LOW else "in_time"
            ] += 1
    assert_reached(met, beside=15, low=40, in_time=30)


@in_batches
def test_a_users_later_jobs_leave_enough_of_the_limit_for_the_job_with_kept_room(moments):
    met = Counter()
    for moment in moments:
        if (job := moment.kept_job) and job.gpus and job.user in moment.world.limits:
            placed = [
                (each, a) for each, a in moment.starts + moment.claims if each.rank != LOW or job.rank == LOW
            ]
            held = moment.gpus_of(job.user, moment.in_the_way_of_kept_job(math.inf), placed)
            assert held + job.gpus * job.at_once <= moment.limit_of(job.user), moment
            met["later_job_is_held"] += job.user in moment.decision.limited
    assert_reached(met, later_job_is_held=40)


# Nothing starves.


@in_batches
def test_a_job_with_kept_room_starts_by_the_time_that_was_promised(histories):
    met = Counter()
    for pool, moments in histories:
        promised = set()
        for index, moment in enumerate(moments):
            kept, job = moment.kept, moment.kept_job
            if not kept or kept.at == math.inf or moment.given or (job, kept.at) in promised:
                continue
            promised.add((job, kept.at))
            if (started := wait_for_start(moments, index, job)) is not None:
                # A low task may use the room until the last moment, and then has its grace.
                beside = [
                    task for task in pool.tasks if task.is_leaving and task.started <= kept.at < task.stops
                ]
                delay = max((task.job.grace for task in beside), default=0)
                delay += 2 * OFFER_SECONDS * pool.world.has_offers
                assert started <= kept.at + delay, (moment, job)
                met.update(kept=1, to_the_second=started == kept.at)
    assert_reached(met, kept=200, to_the_second=30)


@in_batches
def test_every_job_that_can_run_finishes_and_no_other_starts(histories):
    met = Counter()
    for pool, _ in histories:
        for job in pool.world.jobs:
            could_run = pool.world.could_run(job)
            assert pool.finished[job.id] == (job.instances if could_run else 0), (pool.world.seed, job)
            met.update(low=could_run and job.rank == LOW, no_gpu=not job.gpus, never=not could_run)
        met["resumed"] += sum(task.work_left > 0 for task in pool.tasks)
    assert_reached(met, low=200, no_gpu=80, never=50, resumed=60)


SMALL_WORK = 1800
LARGE_COMES = 2 * SMALL_WORK + 0.5


def stream_world(seed, users, hours):
    """Returns a world in which `users` submit small jobs faster than they can run, and ann one large job.

    The stream lasts for those hours, which is longer than the large job is allowed to wait."""
    rng = random.Random(seed)
    agents = [Agent("m0", rng.choice((4, 8))), *(Agent(f"m{n}", rng.choice((2, 4))) for n in range(1, 3))]
    agents = agents[: rng.randint(1, 3)]
    rank, gpus, has_deadlines = rng.randrange(3), sum(agent.gpus for agent in agents), rng.random() < 0.5
    large = Job("large", "ann", LARGE_COMES, agents[0].gpus, rank=rank)
    if rng.random() < 0.5:
        large = replace(large, gpus=2, instances=rng.randint(2, gpus // 2), gang=True)
    jobs = [large]
    for number in range(int(hours * HOUR / (gap := SMALL_WORK / 2 / gpus))):
        work, user = rng.randint(SMALL_WORK // 3, SMALL_WORK), rng.choice(users)
        deadline = work if has_deadlines else None
        jobs.append(Job(f"j{number}", user, number * gap, rank=rank, work=work, deadline=deadline))
    limits = {"ann": large.gpus * large.at_once + rng.randint(0, 1)} if rng.random() < 0.3 else {}
    return World(agents, jobs, limits, has_offers=seed % 4 == 0, seed=seed)


def wait_of_large_job(world, hours):
    """Returns how long the large job waits once it is the first of its user's jobs."""
    pool = Pool(world).run(hours * HOUR, until_start_of="large")
    older = [job for job in world.jobs if job.user == "ann" and job.submitted < LARGE_COMES]
    is_first_at = max([LARGE_COMES, *(pool.first_start.get(job.id, 0) for job in older)])
    return pool.first_start.get("large", math.inf) - is_first_at


@in_batches
@pytest.mark.parametrize("users", [["ann"], ["bob"], ["bob", "cy", "di"]], ids="+".join)
def test_a_large_job_waits_only_for_the_tasks_that_run_however_many_small_jobs_come(batch, users):
    waits = {seed: wait_of_large_job(stream_world(seed, users, 4), 4) for seed in seeds(batch, 12)}
    assert {seed: wait for seed, wait in waits.items() if wait > SMALL_WORK + 2 * OFFER_SECONDS} == {}
    assert sum(wait > SMALL_WORK / 4 for wait in waits.values()) >= 8


@in_batches
def test_a_large_job_starts_although_its_own_users_small_jobs_use_up_that_users_share(batch):
    worlds = [stream_world(seed, ["ann", "ann", "ann", "bob"], 5) for seed in seeds(batch, 16)]
    # A job that needs the whole pool leaves no room to pass it in, so fair share alone brings its turn.
    worlds = [w for w in worlds if w.jobs[0].gpus * w.jobs[0].at_once < sum(agent.gpus for agent in w.agents)]
    assert len(worlds) >= 6
    waits = {world.seed: wait_of_large_job(world, 5) for world in worlds}
    assert {seed: wait for seed, wait in waits.items() if wait > HOUR + 2 * SMALL_WORK} == {}


# Fair share, and what the queue says of itself.


@in_batches
def test_equal_jobs_start_first_in_first_out(batch):
    waited = 0
    for seed in seeds(batch, 12):
        world, rng = some_world(seed, jobs=12), random.Random(seed)
        model = next(job for job in world.jobs if world.could_run(job))
        stamps = sorted(rng.randint(0, 6) * 20 for _ in range(10))
        equals = [replace(model, id=f"equal{n}", submitted=stamp) for n, stamp in enumerate(stamps)]
        pool = Pool(replace(world, jobs=world.jobs + equals)).run()
        assert [name for name in pool.first_start if name.startswith("equal")] == [job.id for job in equals]
        waited += sum(pool.first_start[job.id] > job.submitted + OFFER_SECONDS for job in equals)
    assert waited >= 40


@in_batches
def test_users_who_always_have_work_get_about_equal_gpu_time(batch):
    """The users differ in how large and long their tasks are, in when they came, and in using sweeps."""
    for seed in seeds(batch, 6):
        rng, jobs, until = random.Random(seed), [], 8 * HOUR
        agents = [Agent(f"m{n}", 4) for n in range(rng.randint(1, 2))]
        for came, (user, work) in enumerate(
            zip(("ann", "bob"), rng.sample((500, 900, 1500), 2), strict=True)
        ):
            gpus, each = rng.choice((1, 2, 4)), rng.choice((4, 1000))
            for n in range(math.ceil(until * 4 * len(agents) / gpus / work / each)):
                jobs.append(Job(f"{user}{n}", user, came, gpus, instances=each, work=work + n % 7))
        used = Counter()
        for task in Pool(World(agents, jobs, has_offers=seed % 3 == 0, seed=seed)).run(until).tasks:
            used[task.job.user] += task.job.gpus * (min(task.stops, until) - task.started)
        assert 0.45 < used["ann"] / used.total() < 0.55, (seed, used)
        assert used.total() > 0.7 * until * 4 * len(agents), (seed, used)


@in_batches
def test_jobs_start_in_the_order_that_is_shown_when_there_is_room_for_all(batch):
    out_of_age = 0
    for seed in seeds(batch, 40):
        world = some_world(seed, jobs=12)
        jobs = [
            replace(job, submitted=job.submitted - 1e6, zone=None, avoids=frozenset()) for job in world.jobs
        ]
        pool = Pool(World([Agent("m0", 1000, 1000)], jobs, shares=world.shares))
        # The model takes arrivals one by one, so they are put into one situation here.
        situation = pool.situation()._replace(waiting=[job.waiting() for job in jobs])
        shown = [job.job_id for job in in_order(situation)]
        assert list(dict.fromkeys(job.job_id for job, _ in decide(situation).starts)) == shown, seed
        out_of_age += shown != [job.id for job in sorted(jobs, key=lambda job: job.rank)]
    assert out_of_age >= 15


@in_batches
def test_jobs_start_when_they_were_forecast_to_if_every_task_runs_to_its_deadline(batch):
    met = Counter()
    for seed in seeds(batch, 30):
        rng = random.Random(seed)
        agents, users = some_agents(rng, most=3), ["ann", "bob", "cy"][: rng.randint(1, 3)]
        jobs = [some_job(rng, f"j{n}", agents, users, n, with_deadlines=1) for n in range(14)]
        jobs = [replace(job, work=math.inf, rank=min(job.rank, NORMAL)) for job in jobs]
        shares = {user: rng.uniform(0, 2000) for user in users}
        world = World(agents, jobs, {"ann": rng.choice((3, 4, 100))}, shares, half_life=1e9, seed=seed)
        pool = Pool(world).run(until=len(jobs))
        situation, count = pool.steps[-1].situation, len(pool.tasks)
        told = dict(forecast(situation, ordered := in_order(situation)))
        happened = {task.job.id: task.started for task in reversed(pool.run().tasks[count:])}
        assert told == happened, seed
        in_turn = [told[job.job_id] for job in ordered if job.job_id in told]
        met.update(told=len(told), backfills=in_turn != sorted(in_turn), never=len(told) < len(ordered))
    assert_reached(met, told=150, backfills=10, never=8)


@in_batches
def test_the_reason_that_is_given_for_waiting_is_true(histories):
    met = Counter()
    for _, moments in histories:
        for moment in [moment for moment in moments if not moment.starts and not moment.victims][::3]:
            reasons, idle = Reasons(moment.situation, moment.decision), moment.left(moment.running)
            totals = moment.left([])
            for each in moment.situation.waiting:
                job, why = moment.jobs[each.job_id], reasons.why(each)
                anywhere = replace(job, avoids=frozenset()) if job.avoids else job
                claimed = {agent_id for claimer, agent_id in moment.claims if claimer is job}
                if "about to be offered" in why:
                    kind, is_true = (
                        "offer",
                        moment.world.has_offers and claimed and job.fits(moment.agents, idle),
                    )
                elif "are stopping" in why:
                    kind, is_true = "stopping", claimed and len(moment.staying) < len(moment.running)
                elif "may hold" in why:
                    is_too_large = job.gpus * job.at_once > moment.limit_of(job.user)
                    kind, is_true = "limit", is_too_large or moment.is_held_by_limit(job)
                elif why.endswith("room is kept for it"):
                    kind, is_true = "kept_for_it", job is moment.kept_job
                elif why.startswith("room is kept for"):
                    kind = "kept_for_another"
                    is_true = why.split()[-1] == moment.kept_job.id and not moment.may_use_kept_room(job)
                elif "just failed" in why:
                    kind, is_true = (
                        "avoids",
                        not job.fits(moment.agents, idle) and anywhere.fits(moment.agents, idle),
                    )
                elif "before it" in why:
                    kind, is_true = "claimed", moment.claims and job.fits(moment.agents, idle)
                elif "agent" in why:
                    kind, is_true = "never", not anywhere.fits(moment.agents, totals)
                else:
                    kind, is_true = (
                        "full",
                        not job.fits(moment.agents, idle) and anywhere.fits(moment.agents, totals),
                    )
                assert is_true, (moment, job, why)
                assert reasons.awaits_an_offer(each) == (kind == "offer"), (moment, job, why)
                met[kind] += 1
    assert_reached(met, offer=50, stopping=10, limit=500, kept_for_it=300, kept_for_another=30)
    assert_reached(met, avoids=20, claimed=50, never=300, full=1000)
