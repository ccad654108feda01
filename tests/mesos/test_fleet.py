"""What docs/fleet.md tells an operator, with its own ACLs."""

import json
import re
from functools import partial

import pytest
from support import eventually
from support.cluster import MASTER
from support.images import put
from support.packaging import CHECKOUT

from executor.scheduler.pools.mesos.api.access import Access
from executor.scheduler.store.records import Destination
from isolators.errors import Failure


@pytest.fixture
def logins(folder):
    return {name: put(folder, f"{name}.login", f"{name} {name}") for name in ("gpuexec", "ops", "stranger")}


@pytest.fixture
def guarded(new_fleet, folder, logins):
    """A master and the agent `a` under the manual's ACL file. One of the agent's two GPUs is reserved."""
    acls = re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/fleet.md").read_text(), re.DOTALL)[1]
    everyone = put(
        folder, "all", json.dumps({"credentials": [{"principal": n, "secret": n} for n in logins]})
    )
    flags = {"acls": put(folder, "acls", acls)}
    flags |= {f"authenticate_http_{what}": "true" for what in ("readonly", "readwrite")}
    basic = {"authenticate_http_frameworks": "true", "http_framework_authenticators": "basic"}
    (fleet := new_fleet()).spawn_master("master", credentials=everyone, **flags, **basic)
    fleet.access = Access(Destination(master=MASTER, credential=str(logins["ops"])))
    resources = "gpus:1;gpus(ml):1;cpus:8;mem:8192;disk:10000"
    fleet.start_a = partial(fleet.start_agent, "a", http_credentials=everyone, resources=resources, **flags)
    fleet.start_a()
    return fleet


def test_an_ended_jobs_files_are_served_to_its_principal_alone(guarded, folder):
    host, out = guarded.host, folder / "out"
    host.env |= {"GPUEXEC_PRINCIPAL": "gpuexec", "GPUEXEC_SECRET": "gpuexec"}
    script = "echo said; seq 9999 > beside; cd $GPUEXEC_OUTPUT; for n in $(seq 30); do seq 9999 > f$n; done"
    result = guarded.submit("--role=ml", "--name=old", "--output", out, "--", "sh", "-c", script)
    assert result.returncode == 0, result.stderr
    assert [len(path.read_text().split()) for path in out.iterdir()] == [9999] * 30

    def check_access():
        assert host.output("gpuexec", "logs", "old") == "said\n"
        assert len(host.output("gpuexec", "cp", "old:beside", "-").split()) == 9999
        stranger = {"GPUEXEC_PRINCIPAL": "stranger", "GPUEXEC_SECRET": "stranger"}
        for words in ("logs", "old"), ("cp", "old:beside", "-"):
            refused = host.gpuexec(*words, env=stranger)
            assert refused.stdout == "" and refused.returncode == 125, refused
            assert "403" in refused.stderr or "ACL" in refused.stderr, refused.stderr

    eventually(
        lambda: "Cleaning up framework" in guarded.log("a").read_text(), "the agent to forget the user"
    )
    check_access()
    guarded.agents["a"].kill(), guarded.agents["a"].wait()
    (guarded.folder / "a/meta/slaves/latest").unlink()
    guarded.start_a()
    check_access()


@pytest.mark.default_allocation
def test_held_and_reserved_gpus_are_counted(guarded, logins):
    host, flags = guarded.host, ("--role=ml", "--credential", logins["gpuexec"], "--gpus=2", "--detach")
    holder = guarded.submit(*flags, "--", "sleep", "1000").stdout.strip()
    for name in ("gpuexec", "ops"):
        [agent] = host.json("gpus", "--master", MASTER, "--credential", logins[name])["agents"]
        assert (agent["gpus"], agent["free_gpus"]) == (2, 0)
    queued = guarded.submit(*flags, "--", "true").stdout.strip()
    assert guarded.states(queued) == ["waiting"]
    host.output("gpuexec", "kill", holder), host.output("gpuexec", "wait", queued)


@pytest.mark.timeout(300)
def test_draining_under_the_manuals_acls(guarded, folder, logins):
    fleet = guarded
    [agent_id] = [agent["agent_info"]["id"] for agent in fleet.listed("agents")]
    refused = fleet.submit("--role=ml", "--credential", logins["stranger"], "--", "true")
    assert refused.returncode == 125 and "authorized" in refused.stderr, refused.stderr

    script = (
        f"trap 'touch {folder}/stopped; exit' TERM; echo up; until [ -e {folder}/go ]; do sleep 0.05; done"
    )
    flags = "--role=ml", "--credential", logins["gpuexec"], "--gpus=1"
    job = fleet.submit(*flags, "--detach", "--", "sh", "-c", script).stdout.strip()
    eventually(lambda: fleet.host.gpuexec("logs", job).stdout == "up\n", "the task's output")
    fleet.host.kill_scheduler()

    def drain_state():
        return fleet.listed("agents")[0].get("drain_info", {}).get("state")

    fleet.ask("DRAIN_AGENT", agent_id=agent_id)
    eventually((folder / "stopped").exists, "the stop signal")
    eventually(lambda: not fleet.host.json("ps"), "the task's end")
    assert drain_state() == "DRAINING"
    client = fleet.host.spawn("gpuexec", "attach", job)
    eventually(lambda: drain_state() == "DRAINED", "the drain to end", 90)
    (folder / "go").touch()
    fleet.ask("REACTIVATE_AGENT", agent_id=agent_id)
    assert client.wait() == 0, client.stderr.read()
    [instance] = fleet.host.json("ps", job)
    assert (instance["state"], instance["attempts"], instance["retries"]) == ("finished", 2, 0)
    assert "its agent was drained" in fleet.host.output("gpuexec", "ps", f"{job}.0")


def test_an_agent_whose_attribute_has_changed_must_start_as_a_new_one(new_fleet):
    (fleet := new_fleet()).spawn_master("master")
    fleet.start_agent("a", attributes="gpu_driver:v1")

    def restart(attributes, policy):
        fleet.agents["a"].kill(), fleet.agents["a"].wait()
        fleet.start_agent("a", attributes=attributes, reconfiguration_policy=policy)

    # It has saved its attributes by the time that it runs a task.
    assert fleet.submit("--", "true").returncode == 0
    for attributes, policy in (("gpu_driver:v1;rack:r1", "equal"), ("gpu_driver:v2", "additive")):
        with pytest.raises(Failure, match="exited"):
            restart(attributes, policy)
        assert "Failed to perform recovery" in fleet.log("a").read_text()
    restart("gpu_driver:v1;rack:r1", "additive")
    (fleet.folder / "a/meta/slaves/latest").unlink()
    restart("gpu_driver:v2", "equal")
