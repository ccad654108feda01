"""Any tree that a task can make comes back as it was, however often its client is killed on the way."""

import json
import os
import random
import time

import pytest
from support import eventually, odd_tree
from support.cluster import MASTER

SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 15))]


def kill_during_the_copy(process, out, dice, kill_fetcher):
    """Returns whether it was still at work. The first kill comes just after the first entry, because a
    quick machine can finish the copy within any fixed time."""
    if any(out.iterdir()):
        time.sleep(dice.uniform(0, 0.8))
    else:
        while process.poll() is None and not os.listdir(out):
            time.sleep(0.001)
        time.sleep(dice.uniform(0, 0.02))
    was_at_work = process.poll() is None
    process.kill(), process.communicate(), kill_fetcher()
    return was_at_work


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("verb", [["run"], ["submit", "--master", MASTER]], ids=["run", "submit"])
def test_an_odd_tree_arrives_equal_while_the_client_is_killed(cluster, folder, verb, seed):
    host, dice, name, out = cluster.host, random.Random(seed), f"{verb[0]}-{seed}", folder / "out"
    client = host.spawn("gpuexec", *verb, "--name", name, "--output", out, "--", *odd_tree.command(seed))

    def kill_fetcher():
        """A submitted job's results are fetched by a child of the scheduler, which dies with it."""
        if verb != ["run"]:
            host.kill_scheduler()

    try:
        expected = json.loads(client.stdout.readline())
        kills = 0
        for _ in range(3):
            kills += kill_during_the_copy(client, out, dice, kill_fetcher)
            eventually(lambda: not any("--output" in line for line in host.processes().values()))
            odd_tree.assert_only_whole_files(out, expected)
            if host.gpuexec("wait", name).stdout == "0\n":
                assert odd_tree.description_of(out) == expected
            client = host.spawn("gpuexec", "attach", name)
        assert (client.communicate()[1], client.returncode) == ("", 0) and kills
        assert odd_tree.description_of(out) == expected
        assert host.output("gpuexec", "wait", name) == "0\n"
        host.output("gpuexec", "cp", f"{name}:output", folder / "copy")
        assert odd_tree.description_of(folder / "copy") == expected
    finally:
        host.gpuexec("rm", "-f", name)
        cluster.wait_until_idle()
        for path in (folder, *host.folder.glob("agent/slaves/*/frameworks/*/executors/*/runs/*/sandbox")):
            odd_tree.remove(path)
