"""Fetches the results of ended instances into their jobs' `--output` folders.

Each fetch runs in a forked child that has only the submitter's rights, and that reads the task's files
through the scheduler as any command would. So nobody gains a right by naming a folder.
"""

import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from copy import copy
from functools import partial

from executor.scheduler.client.connection import Scheduler, link_over
from executor.scheduler.client.fetching import fetch_all
from executor.scheduler.policy.instance import Instance
from executor.scheduler.pools.base import Board
from executor.scheduler.store.active import ActiveJob
from executor.scheduler.store.records import Fetch, StoredJob, folder_of
from isolators.base import linux, storage
from isolators.base.child import Child, Message, Send
from isolators.errors import Failure, as_failure

_CHILDREN_FOR_EACH_USER, _INSTANCES_FOR_EACH_CHILD, _TRIES = 4, 64, 3


class _Fetched(Message):
    fetch: Fetch


def _work(stored: StoredJob, instances: list[Instance], notes: int, link: int, send: Send) -> None:
    account, parent, turn = stored.account, os.getppid(), threading.Lock()
    if stored.is_confined:
        os.fchown(notes, account.uid, account.gid)
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
        # The kernel has forgotten this with the change of user.
        linux.die_with_parent(parent)
    os.umask(stored.surroundings.umask)

    def report(fetch: Fetch) -> None:
        with turn:
            send(_Fetched(fetch))

    assert stored.origin.output
    scheduler = Scheduler(partial(link_over, socket.socket(fileno=link)), "the scheduler", patience=0)
    fetch_all(scheduler, stored, instances, stored.origin.output, f"/proc/self/fd/{notes}", report)


class Fetchers:
    """Starts a child for each job that has results to fetch, a few for each user at a time."""

    def __init__(self, board: Board, serve: Callable[[socket.socket, StoredJob], None]) -> None:
        """`serve` answers requests on a connection, as it would those of the job's submitter."""
        self._board, self._serve = board, serve
        self._due: dict[str, ActiveJob] = {}
        self._busy: dict[str, int] = {}
        self._breaks = Counter[str]()

    def consider(self, job: ActiveJob) -> None:
        if job.untried and not job.stored.remote_host:
            self._due[job.id] = job

    def start_some(self) -> None:
        children = Counter(self._busy.values())
        for job in list(self._due.values()):
            if job.id not in self._busy and children[uid := job.stored.account.uid] < _CHILDREN_FOR_EACH_USER:
                del self._due[job.id]
                numbers = sorted(job.untried)[:_INSTANCES_FOR_EACH_CHILD]
                if instances := [copy(job.progress.instances[number]) for number in numbers]:
                    self._busy[job.id], children[uid] = uid, children[uid] + 1
                    threading.Thread(target=self._attend, args=[job, instances], daemon=True).start()

    def _note(self, job: ActiveJob, fetch: Fetch) -> None:
        job.note_fetch(fetch)
        self._board.touch(job)

    def _end(self, job: ActiveJob, left: list[Instance], problem: str) -> None:
        """Has a child that was killed, or could not start, tried again a few times."""
        del self._busy[job.id]
        self._breaks[job.id] += 1
        if not left or self._breaks[job.id] >= _TRIES:
            del self._breaks[job.id]
            for instance in left:
                self._note(job, Fetch(instance.number, instance.attempt, problem=problem))
        if job.is_active:
            self._board.touch(job)

    def _run_child(self, job: ActiveJob, left: dict[int, Instance]) -> None:
        folder = storage.make_folder(folder_of(self._board.state_dir, job.id))
        notes = os.open(storage.make_folder(f"{folder}/fetched"), os.O_RDONLY | os.O_DIRECTORY)
        try:
            ours, theirs = socket.socketpair()
            self._serve(ours, job.stored)
            with theirs:
                work = partial(_work, job.stored, list(left.values()), notes, theirs.fileno())
                child = Child(work, "fetch the results", _Fetched, [notes, theirs.fileno()])
        finally:
            os.close(notes)
        with child:
            for message in child.messages(None):
                left.pop(message.fetch.number, None)
                self._board.post(partial(self._note, job, message.fetch))

    def _attend(self, job: ActiveJob, instances: list[Instance]) -> None:
        left, problem = {instance.number: instance for instance in instances}, "their fetch was killed"
        try:
            self._run_child(job, left)
        except (OSError, Failure) as error:
            problem = as_failure(error, "fetch them").problem
        finally:
            self._board.post(partial(self._end, job, list(left.values()), problem))
