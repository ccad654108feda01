"""Reading and searching a log by cursors, through rotation; and the charts' series."""

import os

import pytest

from executor.handles.logs import window as log_window
from executor.handles.logs.names import log_of
from executor.observer import series
from executor.state.history import Summary
from executor.state.traces import GpuPoint, Point


@pytest.fixture
def opened(tmp_path):
    keys = {"name": None, "mesos_task_id": None, "image": None, "processes": [], "ports": {}, "created": 0}
    return lambda **more: log_window.opened(
        Summary(id="a", folder=str(tmp_path), **keys | more), log_of("stdout")
    )


def test_windows_in_either_direction_make_up_the_whole(tmp_path, opened):
    text = "".join(f"{number} é€\n" for number in range(30_000)) + "€" * 50_000 + "\nlast"
    data = text.encode()
    for name, part in {
        "stdout.2": data[:100_001],
        "stdout.1": data[100_001:200_000],
        "stdout": data[200_000:],
    }.items():
        (tmp_path / name).write_bytes(part)
    with opened() as log:
        forward, backward = [log.after(0)], [log.before(300_000)]
        while forward[-1]["after"]:
            forward.append(log.after(log.position(forward[-1]["end"])))
        while backward[0]["before"]:
            backward.insert(0, log.before(log.position(backward[0]["start"])))
    assert "".join(window["text"] for window in forward) == text
    assert "".join(window["text"] for window in backward) == data[:300_000].decode(errors="ignore")
    assert all(window["text"].endswith("\n") for window in backward[:-1] + forward[:3])


def test_a_follower_misses_nothing_through_a_rotation_or_half_a_character(tmp_path, opened):
    (path := tmp_path / "stdout").write_bytes(b"agent's\none \xe2\x82")
    with opened(output_offsets={"stdout": 8}) as log:
        first = log.before(log.size)
    assert first["text"] == "one "
    path.write_bytes(b"one \xe2\x82")
    with opened() as log:
        cursor = log.before(log.size)["end"]
    path.write_bytes("one €\n".encode()), path.rename(tmp_path / "stdout.1"), path.write_text("two\n")
    with opened() as log:
        assert log.after(log.position(cursor))["text"] == "€\ntwo\n"


def test_only_the_oldest_file_begins_with_what_the_agent_wrote(tmp_path, opened):
    (path := tmp_path / "stdout").write_text("agent's\none\n")
    with opened(output_offsets={"stdout": 8}) as log:
        cursor = log.before(log.size)["end"]
    path.rename(tmp_path / "stdout.1"), path.write_text("two\nthree\nfour\n")
    with opened(output_offsets={"stdout": 8}) as log:
        assert log.before(log.size)["text"] == "one\ntwo\nthree\nfour\n"
        assert log.after(log.position(cursor))["text"] == "two\nthree\nfour\n"


def test_a_search_finds_each_line_once_wherever_blocks_end(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(log_window, "_BLOCK", 37)
    lines = [f"{n} {'NeedLE and needle' if n % 3 == 0 else 'hay'}" for n in range(500)]
    (tmp_path / "stdout").write_text("\n".join(lines))
    with opened() as log:
        answers = [log.search(b"nEEdle", log.size)]
        while cursor := answers[-1]["resume"]:
            answers.append(log.search(b"nEEdle", log.position(cursor)))
        hits = [hit for answer in answers for hit in answer["hits"]]
        assert [hit["text"] for hit in hits] == lines[::3][::-1] and len(answers) > 1
        assert log.after(log.position(hits[5]["at"]))["text"].startswith(hits[5]["text"])


def test_a_search_finds_a_word_anywhere_in_a_line_that_is_longer_than_a_block(tmp_path, opened, monkeypatch):
    monkeypatch.setattr(log_window, "_BLOCK", 64)
    for before in range(200):
        (tmp_path / "stdout").write_text("." * before + "nee\x1b[31mdle" + "." * (200 - before))
        with opened() as log:
            assert len(log.search(b"needle", log.size)["hits"]) == 1, before


def test_a_cursor_does_not_lead_into_another_file_that_has_its_inode(tmp_path, opened):
    (path := tmp_path / "stdout").write_text("one\ntwo\n")
    with opened() as log:
        cursor = log.cursor(4)
    path.write_text("six\nten\n")
    with opened() as log:
        piece = log.after(log.position(cursor))
    assert (piece["has_gap"], piece["text"]) == (True, "six\nten\n")


def test_a_log_says_when_it_leaves_older_files_out(tmp_path, opened):
    for number in range(1, 65):
        (tmp_path / f"stdout.{number}").write_text("x")
    with opened() as log:
        assert (log.size, log.has_older) == (64, False)
    (tmp_path / "stdout").write_text("x")
    with opened() as log:
        assert (log.size, log.has_older) == (64, True)


def test_a_log_that_is_a_link_or_a_pipe_is_empty(tmp_path, opened):
    (tmp_path / "private").write_text("x"), (tmp_path / "stdout").symlink_to("private")
    os.mkfifo(tmp_path / "stdout.1")
    with opened() as log:
        assert log.size == 0


def test_the_use_of_tasks_that_share_a_gpu_is_added_up():
    spans = [(0, 4, 30, 1), (2, 6, 80, 2), (5, 7, None, 4), (9, 10, 5, 8)]
    assert series.summed(series.Span(*span) for span in spans) == [
        *[(0, 2, 30, 1), (2, 4, 100, 3), (4, 5, 80, 2), (5, 6, None, 6), (6, 7, None, 4), (9, 10, 5, 8)]
    ]


def test_a_chart_keeps_the_mean_of_points_that_were_dropped():
    points = [Point(at, at, 5, 0, 0, 0, 0, [GpuPoint(100, at, busy, 0)]) for at, busy in ((0, 0), (60, 15))]
    steps = series.in_steps(series.spans(points, 0, until=65), since=-10, step=10)
    assert steps["utilization"][:9] == [None, *[25.0] * 6, 100.0, None]
