"""How long a pull waits, on a clock that only its own pauses move."""

import os
import time

import pytest
import urllib3

from executor.config.images import ImageSettings
from executor.images.registry.answers import retry_after
from executor.images.registry.retries import Transient, retrying
from executor.images.store.turn import Turn
from isolators.errors import Failure


@pytest.fixture
def pauses(monkeypatch):
    taken = []
    monkeypatch.setattr(time, "sleep", taken.append)
    monkeypatch.setattr(time, "monotonic", lambda: 1 + sum(taken))
    return taken


def outage(pauses, seconds, **kind):
    def step():
        if sum(pauses) < seconds:
            raise Transient("it is down", **kind)
        return "done"

    return retrying(step, ImageSettings().retry_for)


def test_an_outage_of_a_minute_is_survived_with_few_requests(pauses):
    assert outage(pauses, 60) == "done"
    assert sum(pauses) <= 65 and len(pauses) < 20


@pytest.mark.parametrize(
    ("kind", "seconds"), [({}, 75), ({"is_doubtful": True}, 15), ({"retry_after": 200}, 200)]
)
def test_a_longer_one_is_given_up_for_good(pauses, kind, seconds):
    with pytest.raises(Failure, match="it is down") as caught:
        outage(pauses, 1000, **kind)
    assert sum(pauses) == pytest.approx(seconds) and not isinstance(caught.value, Transient)


def test_a_date_to_come_back_at_is_measured_on_the_servers_clock():
    headers = {"Date": "Mon, 01 Jan 2001 00:00:00 GMT", "Retry-After": "Mon, 01 Jan 2001 00:00:07 GMT"}
    assert retry_after(urllib3.HTTPResponse(headers=headers)) == 7


def test_a_turn_is_waited_for_as_long_as_its_holder_shows_life(pauses, monkeypatch, tmp_path):
    def pause(_):
        pauses.append(1)
        if sum(pauses) <= 1000:
            # The clock even runs backwards.
            os.utime(tmp_path, (0, 5000 - sum(pauses)))

    monkeypatch.setattr(time, "sleep", pause)
    with Turn(str(tmp_path)) as holder, Turn(str(tmp_path)) as waiter:
        assert holder.take("it", 60) and not waiter.take("it", 60)
    assert sum(pauses) == 1061
