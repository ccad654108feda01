"""The ledger's storage, the sums over it, and the idle clock."""

import csv
import io
import json
from itertools import pairwise
from pathlib import Path

import pytest

from executor.job.model import Job
from executor.job.owner import Owner
from executor.mesos import wire
from executor.mesos.owner import owner_of
from executor.observer import usage
from executor.state import accounts, ledger, traces
from executor.state.history import History, Summary
from executor.state.ledger import Entry, Ledger
from executor.state.usage import GpuUse, Use
from isolators.errors import Invalid
from isolators.gpu.health.activity import Activity
from isolators.gpu.health.judgement import Sample

HOUR = 3600


def entry(task_id="a", *, ended=10 * HOUR, hours=2, busy=(0.5,), name=None, **owner):
    gpus = [GpuUse("GPU", None if share is None else share * hours * HOUR) for share in busy]
    began = ended - hours * HOUR
    times = {"created": began - 0.3, "started": began, "ended": ended}
    use = Use(hours * HOUR, gpus=gpus)
    return Entry(
        id=task_id, name=name, owner=Owner(**owner), state="finished", cause="task", usage=use, **times
    )


def report(entries, by="user", *period):
    found = usage.Report(by, *period)
    for each in entries:
        found.add(each)
    return found.rows()


def test_rotation_removes_old_files_and_the_counters_never_fall(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FILE_BYTES", 2000), monkeypatch.setattr(ledger, "KEPT_FILES", 3)
    book = Ledger(tmp_path)
    for number in range(1, 61):
        book.add(entry(f"t{number}"))
        assert book.totals().ends == {"finished task": number}
    ids = [each.id for each in book.entries()]
    assert len(book.numbers()) == 3 and 5 < len(ids) < 30
    assert ids == [f"t{number}" for number in range(61 - len(ids), 61)]
    assert book.totals().launches == {2: 60}


def test_a_crashed_task_is_added_once_even_across_a_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "FILE_BYTES", 10)
    book = Ledger(tmp_path)
    book.add(entry("other", labels={"id": "crashed"}))
    for _ in range(3):
        book.add_once(entry("crashed"))
    assert [each.id for each in book.entries()] == ["other", "crashed"]


def test_a_torn_line_or_one_of_a_later_format_costs_only_itself(tmp_path):
    (book := Ledger(tmp_path)).add(entry("first"))
    line = json.loads((path := Path(book.path(1))).read_text())
    assert line["format"] == 1
    with path.open("ab") as file:
        file.write(json.dumps(line | {"format": 2}).encode() + b'\n\0\xff\n{"format":1,"id":"to')
    book.add(entry("last"))
    assert ([each.id for each in book.entries()], book.unreadable) == (["first", "last"], 3)


def test_hours_count_each_gpu_and_only_the_part_in_the_period():
    entries = [entry(busy=(1, 0.5), user="ana"), entry(busy=(None,), user="bo"), entry(ended=HOUR, user="cy")]
    assert [list(row.values())[:5] for row in report(entries, "user", 9 * HOUR, 20 * HOUR)] == [
        ["ana", 1, 2.0, 1.5, 2.0],
        ["bo", 1, 1.0, 0.0, 0.0],
    ]
    timeline = usage.Timeline(0.5 * HOUR, 48 * HOUR)
    for each in entries:
        timeline.add(each)
    assert sum(step.gpu_hours_held for step in timeline.steps) == pytest.approx(6.5)
    assert [row["label:team"] for row in report([entry(labels={"team": "nlp"})], "label:team")] == ["nlp"]


def test_names_stay_text_in_the_csv():
    names = ["=1+1", " @cmd", "+1", "-1", "\t=x", 'a,"b"\nc', "a;=1", "plain é"]
    text = usage.as_csv("name", report([entry(name=n, hours=9 - i) for i, n in enumerate(names)], "name"))
    heading, *rows = csv.reader(io.StringIO(text))
    assert heading[:4] == ["name", "tasks", "gpu_hours_held", "gpu_hours_used"]
    assert [row[0] for row in rows] == [
        "'=1+1",
        "' @cmd",
        "'+1",
        "'-1",
        r"\t=x",
        r'a,"b"\nc',
        "a;=1",
        "plain é",
    ]
    assert '\n"a;=1",' in text and rows[0][1:4] == ["1", "9.000000", "4.500000"]


def test_times_as_people_write_them():
    assert [usage.moment(text, 10**6) for text in ("1d", " 2 hours ago", "1970-01-02T00:00Z")] == [
        913600,
        992800,
        86400,
    ]
    for text in "", "last week", "2025-13-01", "-1d":
        with pytest.raises(Invalid, match="is not a time"):
            usage.moment(text, 0)


def point(seconds):
    return traces.Point(seconds, 1000 + seconds, 5, 1, 2, 3, 0, [traces.GpuPoint(50, 1, seconds / 2, 1)])


def test_a_crash_that_nobody_saw_is_billed_to_its_last_sample_and_not_to_its_discovery(tmp_path):
    keys = {"name": None, "mesos_task_id": None, "image": None, "folder": "", "processes": [], "ports": {}}
    task = Summary(id="a", created=999, started=1000, state="running", gpus=["GPU"], **keys)
    traces.TraceFile(f"{tmp_path}/{traces.SAMPLES}", traces.spread).add(point(100))
    ended, use = accounts.use_so_far(tmp_path, task, 10**6, lived_until_now=False)
    assert (ended, use.seconds, use.gpus[0].busy_seconds, use.estimated) == (1105, 105, 52.5, True)
    assert accounts.use_so_far(tmp_path, task, 2000, lived_until_now=True)[1].seconds == 1000
    # The clock has been set back.
    assert accounts.use_so_far(tmp_path, task, 5, lived_until_now=True)[1].seconds == 100


def test_an_ended_task_that_was_stored_with_no_usage_is_counted_once(tmp_path):
    keys = {"name": None, "mesos_task_id": None, "image": None, "folder": "", "processes": [], "ports": {}}
    history, book = History(state := str(tmp_path)), Ledger(state)
    for task_id in ("in the history alone", "in the ledger too"):
        history.save(Summary(id=task_id, created=HOUR, ended=4 * HOUR, gpus=["GPU"], **keys))
    book.add(entry("in the ledger too", hours=2))
    [row] = report(usage.entries(book, state, 0, 20 * HOUR))
    assert (row["tasks"], row["gpu_hours_held"]) == (2, 5)


def test_a_process_that_runs_often_keeps_its_latest_runs_whole_and_crowds_out_no_other(tmp_path):
    file = traces.TraceFile(f"{tmp_path}/{traces.RUNS}", traces.newest)
    file.add(steady := traces.RunEvent(0, "steady", 0))
    for run in range(3000):
        (
            file.add(traces.RunEvent(run, "often", run)),
            file.add(traces.RunEvent(run, "often", run, 1, "failed")),
        )
    first, *others = traces.run_events(tmp_path)
    assert first == steady and 200 <= len(others) <= traces.MOST_LINES
    assert [event.run for event in others] == [run for run in range(others[0].run, 3000) for _ in "se"]


def test_a_long_trace_stays_small_and_covers_the_whole_life(tmp_path):
    file = traces.TraceFile(f"{tmp_path}/{traces.SAMPLES}", traces.spread)
    for seconds in range(6000):
        file.add(point(seconds))
    kept = [each.seconds for each in traces.points(tmp_path)]
    assert len(kept) < traces.MOST_LINES and kept[0] == 0 and kept[-360:] == list(range(5640, 6000))
    assert all(0 < later - earlier < 60 for earlier, later in pairwise(kept))


def test_a_task_is_quiet_only_while_every_gpu_is_known_to_be():
    activity, quiet = Activity(5), []
    for seconds, pair in enumerate([(0, 4), (0, 0), (0, 0), (0, 5), (0, 0), (0, 0), (0, None), (100, None)]):
        activity.record(seconds, [Sample(uuid, percent, 0) for uuid, percent in zip("ab", pair, strict=True)])
        quiet.append(activity.quiet_seconds)
    assert quiet == [0, 1, 2, 0, 0, 1, 0, 0]
    assert [activity.busy_seconds(uuid, 9) for uuid in "abc"] == [3, 0.05, None]


def test_labels_hold_no_secret():
    pairs = {"team": "nlp", "API_TOKEN": "abc", "note": "is hunter22", "author": "ana"}
    labels = wire.Labels(labels=tuple(wire.Label(key=key, value=value) for key, value in pairs.items()))
    task, job = wire.TaskInfo(task_id=wire.Id(value="t"), labels=labels), Job(secrets={"S": "text:hunter22"})
    owner = owner_of(task, wire.ExecutorInfo(), wire.FrameworkInfo(name="marathon", user="svc"), job)
    assert owner == Owner("svc", None, "marathon", pairs | {"API_TOKEN": "***", "note": "is ***"})
