"""A short soak. scripts/soak runs the long one."""

import shutil

import pytest
from soak.faults import CRASHES, STALLS
from soak.plan import make_plan
from soak.run import soak
from support import need


@pytest.mark.timeout(600)
def test_every_rule_holds_through_one_crash_of_each_kind(folder):
    need(all(map(shutil.which, ("mesos-agent", "crun", "runc", "busybox"))), "Mesos, crun, runc and busybox")
    result = soak(folder, make_plan(1, 30, 8, list(CRASHES), 2), 8)
    assert not {rule: breaches for rule, breaches in result.breaches.items() if breaches}
    # A process to kill may not turn up in time, but these need none.
    assert len(result.reports) == 30 and all(
        result.struck[kind] for kind in ("disk", "gpu", "driver", "master", "scheduler")
    )


@pytest.mark.timeout(900)
def test_every_rule_holds_through_stalls_and_a_reboot(folder):
    need(all(map(shutil.which, ("mesos-agent", "crun", "runc", "busybox"))), "Mesos, crun, runc and busybox")
    result = soak(folder, make_plan(1, 30, 8, [*STALLS, "reboot"], 2, own_rootfs=True), 8)
    assert not {rule: breaches for rule, breaches in result.breaches.items() if breaches}
    assert len(result.reports) == 30 and result.struck["reader"] and result.struck["registry"]


@pytest.mark.timeout(600)
def test_executors_in_their_own_image_follow_each_change_of_driver(folder):
    need(all(map(shutil.which, ("mesos-agent", "crun", "runc", "busybox"))), "Mesos, crun, runc and busybox")
    result = soak(folder, make_plan(1, 20, 8, ["driver"], 10, mesos_share=0.9, own_rootfs=True), 8)
    assert not {rule: breaches for rule, breaches in result.breaches.items() if breaches}
    assert result.struck["driver"] and any(r.work.filesystem == "own-rootfs" for r in result.reports)
