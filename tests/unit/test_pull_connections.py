"""How a pull shares its connections out, and which it takes for starved."""

import pytest

from executor.images.registry.connection_speeds import ConnectionSpeeds
from executor.images.store.connection_shares import shares

MB = 10**6


@pytest.mark.parametrize(
    ("sizes", "held", "spare", "wanted"),
    [
        ([400], [1], 7, [8]),
        ([3000, 1000], [1, 1], 6, [6, 2]),
        ([400, 0, 0], [1, 1, 1], 5, [6, 1, 1]),
        ([0, 0], [1, 1], 6, [1, 1]),
        ([100, 900], [5, 1], 2, [5, 3]),
    ],
)
def test_spare_connections_go_to_the_longest_download(sizes, held, spare, wanted):
    assert shares(sizes, held, spare) == wanted


def speeds(rate, latency=0.005):
    (found := ConnectionSpeeds()).note(latency, rate, 1)
    return found


def test_a_connection_is_judged_against_the_others():
    assert speeds(25 * MB).is_starved(0.3 * MB, 0.3, 0)
    assert not speeds(25 * MB).is_starved(4 * MB, 0.3, 0)
    assert not speeds(1 * MB).is_starved(0.3 * MB, 0.3, 0)
    assert not ConnectionSpeeds().is_starved(0, 100, 0)


def test_a_far_host_and_a_range_that_was_replaced_before_get_longer():
    assert not speeds(25 * MB, 0.1).is_starved(0, 0.9, 0) and speeds(25 * MB, 0.1).is_starved(0, 1.1, 0)
    assert not speeds(25 * MB).is_starved(0, 0.9, 2) and speeds(25 * MB).is_starved(0, 1.1, 2)
