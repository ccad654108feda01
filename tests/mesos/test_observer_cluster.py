"""The observer with real Mesos masters, ZooKeeper and Prometheus, in Chromium. The GPUs are simulated."""

import base64
import http.client
import json
import re
import subprocess
import uuid
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

import pytest
import yaml
from playwright.sync_api import expect
from support import eventually, need
from support.cluster import MASTER, ZOOKEEPER
from support.host import BIN
from support.images import put
from support.observer import DESKTOP, Observer, chromium, fits, link, stat, visit
from support.services import ZooKeeper, wait_for_port

from executor.observer.gate import key_for_peers

pytestmark = pytest.mark.timeout(400)

REPOSITORY = Path(__file__).parents[2]
PROMETHEUS = REPOSITORY / ".lab/prometheus"
TOKEN = "0123456789abcdef0123"
QUICK_TO_LOSE = {"agent_ping_timeout": "1secs", "max_agent_ping_timeouts": 3}


@contextmanager
def opened(host, *flags, path="/cluster", **options):
    observer = Observer(host, *flags, **options)
    address = f"{observer.origin}{path}?token={observer.token or TOKEN}"
    with chromium(host) as browser, visit(browser, address, viewport=DESKTOP) as page:
        page.observer = observer
        yield page
    observer.close()


def agent(page, name):
    return page.get_by_role("article", name=f"agent-{name}")


@pytest.fixture
def troubled(new_fleet, rootfs):
    """Of agent a's GPUs one is a job's. Of agent b's, a local task holds one, and the other is quarantined."""
    (fleet := new_fleet()).spawn_master("master")
    fleet.start_agent("a"), fleet.start_agent("b")
    doomed = fleet.host.start(rootfs, "--gpus=device=3")
    fleet.host.sh("gpuexec-sim xid 3 79"), doomed.wait()
    fleet.local = fleet.host.start(rootfs, "--gpus=device=2", "--name=notebook")
    job = fleet.submit(
        "-d", "--name=train", "--constraint=hostname=agent-a", "--gpus=1", "--", "sleep", "999"
    )
    eventually(lambda: fleet.states(job.stdout.strip()) == ["running"])
    return fleet


def test_a_gpu_that_is_quarantined_or_held_outside_mesos_is_not_free(troubled):
    with opened(troubled.host, "--master", MASTER) as page:
        expect(agent(page, "b")).to_contain_text("0 of 2 free")
        expect(agent(page, "b").locator("li .pill")).to_have_text(["held", "quarantined"])
        expect(agent(page, "b")).to_contain_text("notebook")
        expect(agent(page, "a")).to_contain_text("1 of 2 free")
        expect(stat(page, "GPUs free")).to_have_text("GPUs free1up to 1 on one agent")
        fits(page, "withheld")
        troubled.local.communicate("\n")
        expect(agent(page, "b")).to_contain_text("1 of 2 free")


def test_another_machine_learns_that_from_each_agents_observer_or_says_that_it_cannot(troubled, folder):
    shared = "--token-file", put(folder, "token", TOKEN)
    peer = Observer(troubled.host, *shared, "--listen=127.0.0.3:1338")
    # A user who is not root sees none of the agents' state, and so stands in for a machine that is no agent.
    with opened(troubled.host.as_user(2001), *shared, "--listen=127.0.0.1:1338", "--master", MASTER) as page:
        expect(agent(page, "b").locator("li .pill")).to_have_text(["held", "quarantined"])
        expect(agent(page, "a")).to_contain_text("1 of 2 not allocated")
        expect(stat(page, "GPUs free")).to_have_text(
            "GPUs free01 not allocated, on agents whose observers do not answer"
        )
        fits(page, "unchecked")
        key = {"Authorization": f"Bearer {key_for_peers(TOKEN)}"}
        statuses = [page.observer.get(path, key).status for path in ("/peer/gpus", "/api/tasks", "/metrics")]
        assert statuses == [200, 401, 401] and page.observer.get("/peer/gpus", {}).status == 401
    peer.close()


@pytest.mark.default_allocation
def test_a_bad_gpu_that_a_placeholder_holds_is_counted_once(new_cluster):
    host = (cluster := new_cluster(gpus=3)).host
    host.output("gpuexec", "gpus", "drain", "1", "--reason=new fan")
    cluster.submit("-d", "--gpus=3", "--", "true")
    eventually(lambda: "bad: " in host.output("gpuexec", "gpus", "--master", MASTER), "the placeholder")
    with opened(host, "--master", MASTER) as page:
        expect(page.locator(".agent")).to_contain_text("2 of 3 free")
        expect(page.locator(".agent li")).to_have_text([re.compile("new fan.*out of use")])


def test_an_agent_that_dies_is_lost_and_a_new_masters_agents_are_returning(new_fleet):
    master = (fleet := new_fleet()).spawn_master("master", **QUICK_TO_LOSE)
    fleet.start_agent("a"), fleet.start_agent("b")
    with opened(fleet.host, "--master", MASTER) as page:
        expect(page.locator(".agent header .pill")).to_have_text(["active", "active"])
        fleet.agents["b"].kill()
        eventually(lambda: len(fleet.listed("agents")) == 1, "the master to forget the agent")
        expect(agent(page, "b").locator(".pill")).to_have_text("lost")
        expect(stat(page, "Agents active")).to_have_text("Agents active11 lost")
        expect(stat(page, "GPUs free")).to_contain_text("GPUs free2")
        fits(page, "lost")
        later = Observer(fleet.host, "--master", MASTER)
        assert eventually(lambda: later.api("/cluster")["value"])["unreachable"] == 1
        later.close()
        # The agent is held still, so that it cannot return before the page has been read.
        [pid] = [pid for pid, line in fleet.host.processes().items() if "hostname=agent-a" in line]
        fleet.host.sh(f"kill -STOP {pid}")
        master.kill(), master.wait(), fleet.spawn_master("master", **QUICK_TO_LOSE)
        expect(page.locator(".notices")).to_contain_text("agents are returning")
        expect(page.locator(".agent header .pill")).to_have_text(["returning", "lost"])
        fits(page, "returning")
        fleet.host.sh(f"kill -CONT {pid}")
        expect(agent(page, "a").locator(".pill")).to_have_text("active")


def test_a_master_that_wants_credentials(new_fleet, folder):
    everyone = put(
        folder, "all.json", json.dumps({"credentials": [{"principal": "ada", "secret": "hunter22"}]})
    )
    guarded = {"authenticate_http_readwrite": "true", "authenticate_http_readonly": "true"}
    (fleet := new_fleet()).spawn_master("master", credentials=everyone, **guarded)
    fleet.start_agent("a", http_credentials=everyone, **guarded)
    with opened(fleet.host, "--master", MASTER) as page:
        expect(page.get_by_role("alert")).to_contain_text("--credential")
        expect(page.locator("main")).to_contain_text("The cluster is out of sight")
    with opened(fleet.host, "--master", MASTER, "--credential", put(folder, "mine", "ada hunter22")) as page:
        expect(agent(page, "a")).to_contain_text("2 of 2 free")
        assert b"hunter22" not in page.observer.get("/api/cluster").body


def test_masters_are_found_through_zookeeper_and_followed_through_a_failover(new_fleet):
    ZooKeeper((fleet := new_fleet(address=ZOOKEEPER)).host)
    elected = {"zk": ZOOKEEPER, "quorum": 2, "zk_session_timeout": "4secs"}
    masters = {port: fleet.spawn_master(f"master{port}", port=port, **elected) for port in (5050, 5060, 5070)}
    fleet.start_agent("a"), fleet.start_agent("b")
    with opened(fleet.host, "--master", ZOOKEEPER) as page:
        expect(page.locator(".agent header .pill")).to_have_text(["active", "active"])
        leader = masters[fleet.ask("GET_MASTER")["master_info"]["port"]]
        fleet.agents["b"].kill(), leader.kill()
        expect(page.locator(".agent header .pill")).to_have_text(["returning", "active"])
        expect(page.get_by_role("alert")).to_have_count(0)
    # An observer that starts now has never seen the agent, and learns of it from the masters' registry.
    with opened(fleet.host, "--master", ZOOKEEPER) as page:
        expect(agent(page, "b")).to_contain_text("returning")


def test_prometheus_scrapes_with_the_token_and_raises_an_alert(boot, rootfs, folder):
    need(PROMETHEUS.exists(), "Prometheus")
    observer = Observer(host := boot(), "--token-file", token := put(folder, "token", f"{TOKEN}\n"))
    targets = [{"targets": [f"127.0.0.1:{observer.port}"]}]
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": [str(REPOSITORY / "configs/alerts.yml")],
        "scrape_configs": [
            {
                "job_name": "gpuexec",
                "authorization": {"credentials_file": str(token)},
                "static_configs": targets,
            },
            {"job_name": "stranger", "static_configs": targets},
        ],
    }
    flags = (
        f"--config.file={put(folder, 'prometheus.yml', yaml.safe_dump(config))}",
        f"--storage.tsdb.path={folder}/data",
    )
    server = host.spawn(PROMETHEUS, *flags, "--web.listen-address=127.0.0.1:9090", stderr=subprocess.DEVNULL)
    wait_for_port(host, 9090, server)

    def values(query, label):
        with host.network(), closing(http.client.HTTPConnection("127.0.0.1", 9090, 30)) as connection:
            connection.request("GET", f"/api/v1/query?query={quote(query)}")
            found = (
                json.load(answer)["data"]["result"]
                if (answer := connection.getresponse()).status == 200
                else []
            )
        return {each["metric"][label]: each["value"][1] for each in found}

    eventually(lambda: values("up", "job") == {"gpuexec": "1", "stranger": "0"}, "both scrapes")
    task = host.start(rootfs, "--gpus=device=1")
    eventually(lambda: values("gpuexec_gpu_state == 1", "state").keys() == {"free", "held"}, "the GPUs")
    assert values("gpuexec_queue_jobs", "state") == {"running": "0", "waiting": "0", "held_back": "0"}
    host.sh("gpuexec-sim xid 1 79"), task.wait()
    eventually(
        lambda: values('ALERTS{alertstate="firing"}', "alertname") == {"GpuOutOfUse": "1"}, "the alert"
    )
    server.terminate(), server.wait(), observer.close()


def test_a_task_is_found_by_the_id_that_its_framework_made(cluster, framework):
    unique, executor = uuid.uuid4(), BIN / "gpuexec-executor"
    marathon = partial(
        framework.launch_as_sent,
        f"exec '{executor}' echo marathon",
        variables={"MARATHON_APP_ID": "/ml/train"},
    )
    aurora = json.loads((Path(__file__).with_name("aurora-cases") / "single-success.json").read_text())

    def named(task_id):
        return {"task_id": {"value": task_id}}

    tasks = [
        marathon(task=named(f"ml_train.{unique}")),
        marathon(task=named(f"ml_train.instance-{unique}._app.1")),
        framework.launch_as_sent(
            str(executor),
            "echo singularity",
            task=named("train-deploy.1-1735689600000-1-gpu1.example.com-DEFAULT"),
        ),
        framework.launch(
            base64.b64decode(aurora["task_info_data"]), **named(f"www-data-prod-hello_world-0-{unique}")
        ),
    ]
    with opened(cluster.host, path="/") as page:
        for task, printed in zip(tasks, ("marathon", "marathon", "singularity", None), strict=True):
            task.until("TASK_FINISHED")
            assert page.goto(f"{page.observer.origin}/task/{task.id}").status == 200
            expect(page.locator("dl")).to_contain_text(f"Mesos task{task.id}")
            expect(page.locator("h1")).to_contain_text("finished")
            link(page, "Logs").click()
            if printed:
                expect(page.locator(".log > div > div")).to_have_text([printed])
            else:
                expect(page.get_by_label("Process")).to_have_value(next(iter(aurora["expect"]["runs"])))


def test_an_absolute_link_is_followed_wherever_the_task_saw_its_sandbox(cluster, framework):
    aurora = json.loads((Path(__file__).with_name("aurora-cases") / "single-success.json").read_text())
    command = f"exec {BIN}/gpuexec-executor --sandbox-mount-point=/elsewhere"
    task = framework.launch(
        base64.b64decode(aurora["task_info_data"]), taskfs="driverless", executor_command=command
    )
    task.until("TASK_FINISHED")
    (task.sandbox / "sandbox/whole").symlink_to("/elsewhere/trace")
    with opened(cluster.host, path=f"/task/{task.id}/files") as page:
        link(page, "whole").click()
        expect(page.locator("pre")).to_have_text(task.read("sandbox/trace"))
