"""Reaches this machine's schedulers for a caller that only looks, such as the observer.

A command starts its user's scheduler, and keeps it running with its connection. An onlooker does neither. If
the scheduler of its state folder is not running, it reads that scheduler's database instead.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import TypeVar, cast

from executor.scheduler import protocol, whereabouts
from executor.scheduler.client.connection import Scheduler, dial
from executor.scheduler.protocol import Away, Listed
from executor.scheduler.store.database import Database, Row
from isolators.errors import Failure

T = TypeVar("T")

_LEDGER_PAGE = 5000
_TEAMS_REMEDY = "Have root start it with `systemctl start gpuexec-scheduler`."
_OWN_REMEDY = "Any command about jobs, such as `gpuexec queue`, starts it again."


def _listed(row: Row) -> Listed:
    stored = row.stored
    facts = stored.id, stored.name, stored.submitter, stored.created, stored.stamp, stored.priority
    master = stored.destination.master if stored.destination else None
    return Listed(*facts, master, stored.origin.output, row.standing)


class _AtRest(Scheduler):
    """A scheduler that is not running. It answers what its database can tell, which is all of ended jobs."""

    def __init__(self, state_dir: str) -> None:
        super().__init__(partial(dial, whereabouts.socket_of(state_dir)), "your scheduler", patience=0)
        self._database = Database(whereabouts.database_of(state_dir), is_read_only=True)

    def _check_has_no_work(self) -> None:
        if any(row.standing.ended is None for row in self._database.active()):
            raise Away("your scheduler is not running, and has unfinished jobs", _OWN_REMEDY)

    def _ended_job(self, job_id: str) -> Row:
        if (row := self._database.job(job_id)) is None:
            raise Failure(f"{job_id} has been removed", "")
        if row.standing.ended is None:
            self._check_has_no_work()
        return row

    def _answer(self, request: protocol.Request) -> object:
        database = self._database
        match request:
            case protocol.ListQueue():
                self._check_has_no_work()
                return []
            case protocol.ListShares():
                return {}
            case protocol.ListJobs():
                ended = database.inactive(None, only_owing=not request.ended_too)
                return [_listed(row) for row in (*database.active(), *ended)]
            case protocol.ListUsage(since, after):
                return database.ledger(None, since, after, _LEDGER_PAGE) if after >= 0 else []
            case protocol.Find(text):
                found = database.matching("id", text, None) or database.matching("name", text, None)
                if not found:
                    return None
                job_id, _, stamp, is_over = found[0]
                return protocol.Found(job_id, None, None, stamp, bool(is_over))
            case protocol.Describe(job_id):
                return protocol.Description(self._ended_job(job_id).stored, database.keys_of(job_id))
            case protocol.Look(job_id, after):
                return protocol.View(
                    database.raw_steps(job_id, after), False, self._ended_job(job_id).standing
                )
        raise Away("your scheduler is not running", _OWN_REMEDY)

    def ask(self, request: protocol.Request, kind: type[T], *, may_take_long: bool = False) -> T:
        return cast(T, self._answer(request))

    def close(self) -> None:
        self._database.close()


def _own(state_dir: str) -> Scheduler:
    path = whereabouts.socket_of(state_dir)
    running = Scheduler(partial(dial, path), "your scheduler", patience=0, remedy=_OWN_REMEDY)
    with suppress(Away):
        if running.welcome:
            return running
    return _AtRest(state_dir)


@contextmanager
def schedulers(state_dir: str) -> Iterator[list[Scheduler]]:
    """Yields the team's scheduler and the caller's own, as far as they exist, and hangs up afterwards."""
    with ExitStack() as stack:
        found = []
        if whereabouts.has_teams_scheduler():
            to_teams = partial(dial, whereabouts.TEAMS_SOCKET)
            teams = Scheduler(to_teams, "the team's scheduler", patience=0, remedy=_TEAMS_REMEDY)
            found.append(stack.enter_context(closing(teams)))
        if os.path.exists(whereabouts.database_of(state_dir)) and not whereabouts.teams_is_own():
            found.append(stack.enter_context(closing(_own(state_dir))))
        yield found
