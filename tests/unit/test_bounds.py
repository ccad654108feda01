"""Locks give up, buffers stay small, and order survives a clock that is set back."""

import os
import time
from typing import NamedTuple

import pytest

from executor import cleanup
from executor.handles.logs.follower import LogFollower
from executor.handles.logs.names import Log
from executor.job.keys.supervision import LogSettings
from executor.mesos import statuses
from executor.mesos.outbox import Outbox
from executor.mesos.wire import Id
from executor.results.retention import forget_old_tasks
from executor.state import records
from executor.state.history import History, Summary
from executor.supervisor.logs import LogFile
from isolators.base import storage
from isolators.base.units import Size
from isolators.leasing.leases import Busy, Leases


class Unit(NamedTuple):
    uuid: str
    label: str


@pytest.fixture
def falling_clock(monkeypatch):
    """Each reading is an hour before the last."""
    readings = iter(range(2_000_000_000, 0, -3600))
    monkeypatch.setattr(time, "time", lambda: float(next(readings)))


def test_a_lock_gives_up_and_names_its_folder(tmp_path):
    with (
        storage.locked(str(tmp_path)),
        pytest.raises(storage.LockTimeout, match=f"kept {tmp_path} locked"),
        storage.locked(str(tmp_path), shared=True, patience=0.02),
    ):
        pass


def test_a_sweep_needs_no_lock_for_a_live_task_and_outlasts_a_held_one(tmp_path):
    with cleanup.stand_in(state := str(tmp_path), "a test") as record:
        os.mkdir(records.folder_of(state, "half-made"))
        with storage.locked(records.tasks_folder(state)):
            assert records.crashed_ids(state, 0.01) == []
        cleanup.recover(state)
        assert records.live_ids(state) == [record.id]


def test_the_queue_keeps_its_order_when_the_clock_goes_back(tmp_path, falling_clock):
    leases, pool = Leases(str(tmp_path)), [Unit("u", "0")]
    leases.take("holder", "holder", pool, 1)
    for name in ("first", "second"):
        with pytest.raises(Busy):
            leases.take(name, name, pool, 1, queue=True)
    leases.release("holder")
    with pytest.raises(Busy, match="promised to first"):
        leases.take("second", "second", pool, 1, queue=True)
    assert leases.take("first", "first", pool, 1) == pool


def test_history_keeps_its_order_when_the_clock_goes_back(tmp_path, falling_clock):
    history = History(state := str(tmp_path))
    for name in "bca":
        blank = {"mesos_task_id": None, "image": None, "folder": "", "processes": [], "ports": {}}
        times = {"created": time.time(), "ended": time.time(), "stamp": storage.next_stamp(state)}
        history.save(Summary(id=name, name="train", **blank, **times))
    assert history.find("train").id == "a"
    for name in "cab":
        history.close(name, note_loss=lambda _: None)
    forget_old_tasks(state, 2)
    assert [task.id for task in history.all()] == ["a", "b"]


def test_a_flapping_check_does_not_fill_the_outbox():
    outbox, task = Outbox(), Id(value="t")
    flaps = [
        statuses.status(task, "TASK_RUNNING", str(n), "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED")
        for n in range(200)
    ]
    first, last = statuses.status(task, "TASK_RUNNING"), statuses.status(task, "TASK_FAILED")
    for status in (first, *flaps, last):
        outbox.add_update(status)
    kept = [update["status"] for update in outbox.resubscription()["unacknowledged_updates"]]
    assert kept == [first, *flaps[-64:], last]


@pytest.mark.parametrize(("backups", "burst"), [(0, 1), (2, 2), (5, 4), (300, 290)])
def test_a_log_is_read_whole_and_once_across_rotations(tmp_path, capsysbinary, backups, burst):
    top = os.open(tmp_path, os.O_RDONLY)
    file = LogFile(top, (), "stdout", LogSettings(max_size=Size(10), backups=backups))
    reader, lines = LogFollower(top, {}), [b"%09d\n" % n for n in range(burst + 40)]
    for count, line in enumerate(lines):
        if count % burst == 0:
            reader.show(Log((), "stdout"))
        file.write(line)
    reader.show(Log((), "stdout"))
    assert capsysbinary.readouterr().out == b"".join(lines)


@pytest.mark.parametrize("lines", [0, 1, 3, 280, 999])
def test_a_tail_goes_back_through_any_number_of_rotated_files(tmp_path, capsysbinary, lines):
    written = [b"%09d\n" % n for n in range(290)]
    for number, line in enumerate(reversed(written)):
        (tmp_path / (f"stdout.{number}" if number else "stdout")).write_bytes(line)
    follower = LogFollower(os.open(tmp_path, os.O_RDONLY), {})
    follower.skip_to_last(Log((), "stdout"), lines)
    follower.show(Log((), "stdout"))
    assert capsysbinary.readouterr().out == b"".join(written[max(len(written) - lines, 0) :])
