"""The ledger, `gpuexec usage`, the metrics and the idle policy, on simulated GPUs."""

import csv
import re
import time
from pathlib import Path

import pytest
import yaml
from support import DRIVER, assert_refused, eventually
from support.host import STATE
from support.ledger import checked_metrics, ledger_of, promtool

from executor.simulator.scenario import uuid_of

QUICK = 'gpu.health.sample_interval = "50ms"\n'
ALERTS = Path(__file__).parents[2] / "configs/alerts.yml"


@pytest.fixture(autouse=True)
def _load(host):
    host.configure(QUICK), host.sh("gpuexec-sim load 0 80 2g; gpuexec-sim load 1 20 1g")


def sampled(host, name, count=10):
    [task] = eventually(lambda: [t for t in host.json("ps", name) if t["gpus"]])
    samples = host.path(f"{STATE}/history/{task['id']}/samples.jsonl")
    eventually(lambda: samples.exists() and samples.read_text().count("\n") >= count)
    return task


def metrics(host):
    return checked_metrics(host.output("gpuexec", "ps", "--prometheus"))


@pytest.mark.parametrize("end", ["exit", "kill -9", "kill -9 with its guard"])
def test_the_hours_match_a_known_run(host, rootfs, end):
    earliest = time.time()
    task = host.start(rootfs, "--gpus=2", "--name", end)
    ready = time.time()
    sampled(host, end, 20)
    if end.endswith("guard"):
        host.sh(f"kill -9 {next(pid for pid, line in host.processes().items() if 'gpuexec-guard' in line)}")
    asked = time.time()
    task.communicate("\n") if end == "exit" else (task.kill(), task.wait())
    if end.endswith("guard"):
        # Nothing notices for a while, and that time must not be billed.
        latest = time.time() + 0.05
        time.sleep(1.5)
        assert not ledger_of(host, name=end)
        for sweep in [host.spawn("gpuexec", "ps") for _ in range(3)]:
            sweep.communicate()
    else:
        eventually(lambda: ledger_of(host, name=end))
        latest = time.time()
    [row] = [row for row in host.json("usage", "--by=name", "--since=1h") if row["name"] == end]
    [entry] = ledger_of(host, name=end)
    seconds = row["gpu_hours_held"] * 3600 / 2
    # With no witness, the time since the last sample is lost if a busy machine has delayed the next.
    assert asked - ready - 0.5 * end.endswith("guard") <= seconds <= latest - earliest
    assert seconds == pytest.approx(entry["ended"] - entry["started"], abs=0.3)
    share = row["gpu_hours_used"] / row["gpu_hours_held"]
    assert 0.1 < share <= 0.501 if end == "kill -9" else share == pytest.approx(0.5, abs=0.001)
    assert (entry["cause"], entry["usage"]["estimated"]) == (
        "task" if end == "exit" else "lost",
        "guard" in end,
    )
    assert (entry["owner"]["user"], entry["image"], entry["driver"]) == ("root", str(rootfs), DRIVER)
    assert [(gpu["uuid"], gpu["peak_memory"] >> 30) for gpu in entry["usage"]["gpus"]] == [
        (uuid_of(0), 2),
        (uuid_of(1), 1),
    ]
    assert entry["usage"]["cpu_seconds"] > 0 and entry["usage"]["peak_memory"] > 0
    assert host.json("ps", end)[0]["usage"] == entry["usage"]


@pytest.mark.slow
def test_a_task_with_no_gpu_has_its_cpu_and_memory_and_outlives_history(host, rootfs, runtime):
    host.configure(runtime + "history = 0")
    name, env = f"=cpu({runtime.split()[-1]})", {"SUDO_USER": "ana"}
    host.says(rootfs, "probe allocate 40; echo $S", "--name", name, "--secret=S", env=env | {"S": "hunter22"})
    [entry] = ledger_of(host, name=name)
    assert entry["usage"]["cpu_seconds"] > 0 and entry["usage"]["peak_memory"] > 40 << 20
    assert (entry["owner"]["user"], host.json("ps", "--all")) == ("ana", []) and "hunter22" not in str(entry)
    assert f"'{name}" in [
        row[0] for row in csv.reader(host.output("gpuexec", "usage", "--csv", "--by=name").splitlines())
    ]


def test_usage_counts_a_running_task_and_refuses_nonsense(host, rootfs):
    task = host.start(rootfs, "--gpus=device=0", "--name=live")
    sampled(host, "live")
    assert re.search(r"\nlive +1 +0\.\d+ +0\.\d+ +\d+% ", host.output("gpuexec", "usage", "--by=name"))
    assert host.json("usage", "--until=2020-01-01") == []
    task.communicate("\n")
    assert_refused(host.gpuexec("usage", "--since=soon"), "not a time", "7d", code=2)
    assert_refused(host.gpuexec("usage", "--by=colour"), "label:KEY", code=2)
    assert_refused(host.gpuexec("usage", "--since=1d", "--until=2d"), "before it begins", code=2)


def test_metrics_show_a_fault_and_the_alerts_name_only_real_ones(host, rootfs):
    def state(now, index):
        return [
            key.split('"')[-2]
            for key, on in now.items()
            if on and key.startswith(f'gpuexec_gpu_state{{gpu="{uuid_of(index)}"')
        ]

    task = host.start(rootfs, "--gpus=device=1", "--name", 'a "b"\n\\')
    sampled(host, 'a "b"\n\\', 1)
    before = metrics(host)
    assert (state(before, 0), state(before, 1), before["gpuexec_driver_up"]) == (["free"], ["held"], 1)
    assert any(key.startswith(f'gpuexec_driver_info{{version="{DRIVER}"') for key in before)
    assert set(re.findall(r"gpuexec_\w+", ALERTS.read_text())) <= {key.partition("{")[0] for key in before}
    host.sh("gpuexec-sim xid 1 79"), task.wait()
    after = metrics(host)
    host.sh("gpuexec-sim reset 1; gpuexec gpus clear")
    assert (
        state(after, 1) == ["quarantined"]
        and after[f'gpuexec_gpu_quarantined{{gpu="{uuid_of(1)}",index="1"}}']
    )
    for series in (
        'gpuexec_task_ends_total{state="failed",cause="gpu_fault"}',
        "gpuexec_task_launch_seconds_count",
    ):
        assert after[series] == before[series] + 1


def test_each_alert_fires_on_its_trouble_alone(tmp_path):
    troubles = {
        "GpuOutOfUse": ('gpuexec_gpu_state{state="quarantined"}', "0x99 1x200"),
        "GpuDriverDown": ("gpuexec_driver_up", "1x99 0x200"),
        "GpuConfigBroken": ("gpuexec_config_valid", "1x99 0x200"),
        "GpuSchedulerDown": ("gpuexec_queue_up", "1x99 0x200"),
        "GpusIdleWhileJobsWait": ('gpuexec_queue_gpus{pool="host",state="waiting"}', "0x99 2x200"),
        "GpuTaskUnkillable": ("gpuexec_task_unkillable", "0x99 1x200"),
        "GpuHeldButIdle": ("gpuexec_task_gpu_quiet_seconds", "0x99 0+60x200"),
        "GpuHostFailsTasks": ('gpuexec_task_ends_total{state="failed",cause="host"}', "0x99 0+1x200"),
        "GpuLaunchesSlow": ('gpuexec_task_launch_seconds_bucket{le="+Inf"}', "0x99 0+1x200"),
    }
    assert set(troubles) == {
        rule["alert"] for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
    }
    series = [*troubles.values(), ('gpuexec_task_launch_seconds_bucket{le="300"}', "0x300")]
    firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in troubles]
    count = 'count by (alertname) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series],
        "promql_expr_test": [
            {"expr": count, "eval_time": "90m", "exp_samples": []},
            {"expr": count, "eval_time": "280m", "exp_samples": firing},
        ],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


@pytest.mark.parametrize(
    ("queue", "idle_on", "fires"),
    [
        ('instance="a",pool="host",state="waiting"', "a", True),
        ('instance="a",pool="host",state="waiting"', "b", False),
        ('instance="a",pool="host",state="held_back"', "a", False),
        ('instance="a",pool="master:5050",state="waiting"', "b", True),
    ],
)
def test_free_gpus_are_an_alert_only_beside_a_queue_that_could_use_them(tmp_path, queue, idle_on, fires):
    series = f"gpuexec_queue_gpus{{{queue}}}", f'gpuexec_gpu_state{{instance="{idle_on}",state="free"}}'
    firing = [{"labels": f'{{instance="{idle_on}"}}', "value": 1}] if fires else []
    count = 'count by (instance) (ALERTS{alertname="GpusIdleWhileJobsWait",alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": "1x60"} for name in series],
        "promql_expr_test": [{"expr": count, "eval_time": "40m", "exp_samples": firing}],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_an_idle_task_is_flagged_until_one_of_its_gpus_is_busy(host, rootfs):
    host.configure(QUICK + 'gpu.idle = {after = "200ms", below = 50}'), host.sh("gpuexec-sim load 0 49 1g")
    task = host.start(rootfs, "--gpus=2", "--name=napping")
    assert "flagged as idle: its GPUs have stayed under 50% utilisation for 0.2 s" in task.stderr.readline()
    assert "running (idle)" in host.output("gpuexec", "ps")
    assert [on for key, on in metrics(host).items() if key.startswith("gpuexec_task_idle")] == [1]
    host.sh("gpuexec-sim load 1 50 1g")
    eventually(lambda: host.json("ps")[0]["idle_since"] is None)
    assert task.communicate("\n") and task.returncode == 0


def test_the_policy_stops_an_idle_task_with_its_grace_and_spares_a_busy_one(host, rootfs):
    host.configure(QUICK + 'gpu.idle = {after = "300ms", below = 50, action = "stop"}')
    host.sh("gpuexec-sim load 1 80 1g")
    busy = host.start(rootfs, "--gpus=device=0")
    idle = host.start(
        rootfs, "--gpus=device=1", before="trap 'sleep 0.2; echo saved; exit 0' TERM", after="sleep 99 & wait"
    )
    host.sh("gpuexec-sim load 1 20 1g")
    output, errors = idle.communicate()
    assert (idle.returncode, output) == (143, "saved\n")
    assert "idle policy stopped the task: its GPUs have stayed under 50% utilisation for 0.3 s" in errors
    assert busy.communicate("\n") and busy.returncode == 0
