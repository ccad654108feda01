"""What docs/fleet.md tells an operator, with its own ACLs."""

import json
import re

import pytest
from support import eventually
from support.cluster import MASTER
from support.images import put
from support.packaging import CHECKOUT

from executor.framework.access import Access, Destination
from isolators.errors import Failure


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_draining_under_the_manuals_acls(new_fleet, folder):
    fleet, names = new_fleet(), ("gpuexec", "ops", "stranger")
    acls = re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/fleet.md").read_text(), re.DOTALL)[1]
    everyone = put(folder, "all", json.dumps({"credentials": [{"principal": n, "secret": n} for n in names]}))
    logins = {name: put(folder, name, f"{name} {name}") for name in names}
    guarded = {"acls": put(folder, "acls", acls)}
    guarded |= {f"authenticate_http_{what}": "true" for what in ("readonly", "readwrite")}
    basic = {"authenticate_http_frameworks": "true", "http_framework_authenticators": "basic"}
    fleet.spawn_master("master", credentials=everyone, **guarded, **basic)
    fleet.access = Access(Destination(master=MASTER, credential=str(logins["ops"])))
    fleet.start_agent("a", http_credentials=everyone, **guarded)
    [agent_id] = [agent["agent_info"]["id"] for agent in fleet.listed("agents")]
    refused = fleet.submit("--role=ml", "--credential", logins["stranger"], "--", "true")
    assert refused.returncode == 125 and "authorized" in refused.stderr, refused.stderr

    script = (
        f"trap 'touch {folder}/stopped; exit' TERM; echo up; until [ -e {folder}/go ]; do sleep 0.05; done"
    )
    flags = "--role=ml", "--credential", logins["gpuexec"], "--gpus=1"
    job = fleet.submit(*flags, "--detach", "--", "sh", "-c", script).stdout.strip()
    fleet.kill_client(job)
    eventually(lambda: fleet.host.gpuexec("logs", job).stdout == "up\n", "the task's output")

    def drain_state():
        return fleet.listed("agents")[0].get("drain_info", {}).get("state")

    fleet.ask("DRAIN_AGENT", agent_id=agent_id)
    eventually((folder / "stopped").exists, "the stop signal")
    eventually(lambda: fleet.states(job) != ["running"], "the master to show the task's end", 90)
    assert not fleet.host.json("ps") and drain_state() == "DRAINING"
    client = fleet.host.spawn("gpuexec", "attach", job)
    eventually(lambda: drain_state() == "DRAINED", "the drain to end", 90)
    (folder / "go").touch()
    fleet.ask("REACTIVATE_AGENT", agent_id=agent_id)
    assert client.wait() == 0, client.stderr.read()
    [instance] = fleet.host.json("ps", job)
    assert (instance["state"], instance["attempts"], instance["retries"]) == ("finished", 2, 0)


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
