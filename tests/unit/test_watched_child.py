"""The helper that runs a child for the loop: its messages, its time limit, and its reaping."""

import os
import signal
import time

import pytest

from isolators.base.child import Message, TimeIsUp, WatchedChild
from isolators.base.loop import Loop
from isolators.errors import Failure


class Number(Message):
    value: int


def watched(work, **options):
    """Runs the loop until the child is gone. Returns its messages and its result."""
    loop, heard, results = Loop(), [], []

    def ended(result):
        results.append(result)
        loop.stop()

    child = WatchedChild(loop, work, "count", Number, on_messages=heard.extend, on_end=ended, **options)
    loop.run()
    assert_reaped(child)
    [result] = results
    return heard, result


def assert_reaped(child):
    with pytest.raises(ChildProcessError):
        os.waitpid(child.pid, os.WNOHANG)


def test_the_result_is_the_last_message():
    assert watched(lambda send: [send(Number(n)) for n in (1, 2)]) == ([Number(1), Number(2)], Number(2))


def test_a_child_that_is_killed_in_silence_has_no_result():
    assert watched(lambda _: os.kill(os.getpid(), signal.SIGKILL)) == ([], None)


def test_a_failure_comes_after_the_messages_that_were_sent_before_it():
    def work(send):
        send(Number(1))
        raise Failure("it broke", "Mend it.")

    heard, result = watched(work)
    assert (heard, type(result), str(result)) == ([Number(1)], Failure, "it broke. Mend it.")


def test_a_child_is_killed_at_its_time_limit():
    assert isinstance(watched(lambda _: time.sleep(60), limit=0.05)[1], TimeIsUp)


def test_a_new_limit_replaces_the_old():
    loop = Loop()
    child = WatchedChild(loop, lambda send: (time.sleep(0.1), send(Number(1))), "count", Number, limit=0)
    child.set_limit(60)
    next(waiting := child.result(loop.stop))
    loop.run()
    with pytest.raises(StopIteration) as stop:
        next(waiting)
    assert stop.value.value == Number(1)


def test_a_cancelled_child_calls_nobody_and_is_reaped_by_the_loop():
    loop, calls = Loop(), []
    child = WatchedChild(
        loop, lambda send: send(Number(1)), "count", Number, on_messages=calls.append, on_end=calls.append
    )
    child.cancel()
    next(child.result(loop.stop))
    loop.run()
    assert calls == []
    assert_reaped(child)


def test_closing_reaps_with_no_loop():
    (child := WatchedChild(Loop(), lambda _: time.sleep(60), "sleep", Number)).close()
    assert_reaped(child)
