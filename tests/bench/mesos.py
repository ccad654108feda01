"""The executor on a real agent, beside a bare one that gets the same TaskInfo."""

import re
import sys
import time
from pathlib import Path
from statistics import median

from support import images
from support.cluster import Cluster, Framework

from bench.common import Figure, booted, counter, family, mebibytes

BARE = f"exec {sys.executable} -P {Path(__file__).with_name('bare_executor.py')}"
RUNS = 30
IDLE_SECONDS = 20


def launch(framework, job, command=None, gpus=1):
    return framework.launch(job, gpus=gpus, taskfs="driverless", executor_command=command)


def in_turns(framework, job, seconds_of):
    times = {None: [], BARE: []}
    for _ in range(RUNS + 1):
        for command, found in times.items():
            (task := launch(framework, job, command)).until("TASK_FINISHED")
            found.append(seconds_of(task) * 1000)
            framework.cluster.wait_until_idle()
    return [median(found[1:]) for found in times.values()]


def at_rest(framework, job, command=None, gpus=1, idle_seconds=0):
    """The memory and the wake-ups of the executor and its helpers, less the task's own processes."""
    host = framework.cluster.host
    (task := launch(framework, job, command, gpus)).until("TASK_RUNNING")
    time.sleep(2)
    lines = host.processes()
    executor = min(pid for pid, line in lines.items() if re.match(r"\S*python.*[-_]executor", line))
    pids = [pid for pid in family(host, executor) if not lines[pid].startswith("sleep")]

    def wake_ups():
        threads = (f"{pid}/task/{t.name}" for pid in pids for t in host.path(f"/proc/{pid}/task").iterdir())
        return sum(counter(host, thread, "status", "voluntary_ctxt_switches") for thread in threads)

    memory, before = mebibytes(host, pids), wake_ups()
    time.sleep(idle_seconds)
    woken = wake_ups() - before
    host.output("kill", *(pid for pid in family(host, executor) if lines[pid].startswith("sleep")))
    task.until(), framework.cluster.wait_until_idle()
    return memory, woken


def measure(workspace, base_layer):
    (registry := workspace / "agent-images").mkdir()
    images.legacy_archive(registry / "driverless.tar", [base_layer])
    with booted(workspace, "--cgroup-v1") as host:
        framework = Framework(Cluster(host, registry))
        ours, bare = in_turns(framework, {"command": ["nvidia-smi"]}, lambda task: task.heard - task.accepted)
        yield Figure("ACCEPT to TASK_FINISHED", "ms", ours, "bare executor", bare)

        def since_exit(task):
            return task.updates[-1].timestamp - float(task.read("stdout").split()[-1])

        ours, bare = in_turns(
            framework, {"command": ["bash", "-c", "sleep 0.3; echo $EPOCHREALTIME"]}, since_exit
        )
        yield Figure("exit to terminal update", "ms", ours, "bare executor", bare, most=20)

        one = {"command": ["sleep", "1000"]}
        five = {"processes": [{"name": f"p{n}", "max_failures": 1, **one} for n in range(5)]}
        bare = at_rest(framework, one, BARE)[0]
        memory, woken = at_rest(framework, one, idle_seconds=IDLE_SECONDS)
        yield Figure("memory, 1 process", "MiB", memory, "bare executor", bare, most=25)
        yield Figure("memory, 5 processes", "MiB", at_rest(framework, five)[0], most=25)
        yield Figure(f"wake-ups in {IDLE_SECONDS} s, with a GPU to sample", "", woken)
        yield Figure(
            f"wake-ups in {IDLE_SECONDS} s, with none", "", at_rest(framework, one, None, 0, IDLE_SECONDS)[1]
        )
        framework.close()
