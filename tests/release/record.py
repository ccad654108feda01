"""Runs the newest release's own code in a simulated host, and writes that release's folder from what it does.

    sudo PYTHONPATH=tests .venv/bin/python -m release.record

It needs the git history and what scripts/test installs. To pin another release, add it to releases.py, and add
what is new in it here. An earlier release's folder is never recorded again.
"""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from support import DRIVER, eventually
from support.cluster import MASTER, Cluster
from support.host import STATE, Host
from support.images import entry, hard_link, put, symlink, tar_of
from support.packaging import CHECKOUT
from support.services import Registry

from release import surface
from release.releases import (
    EXAMPLES,
    IMAGE,
    PREFIX,
    RELEASES,
    SCENARIO,
    SOURCE,
    SPEC,
    TAR,
    WORK,
    stay_in_one_boot,
)

# The Python names that the manual shows, by what comes before each. test_interface.py has the plugins' names.
PYTHON_NAMES = {
    "executor.api:": "load_job why_not task_info result Failure",
    "executor.testing:": "GpuHost MesosCluster Unavailable eventually",
    "executor.testing:GpuHost.": "run spawn image configure path network xid ecc_error lose_gpu hang_gpu "
    "heal_gpu upgrade_driver reload_driver",
    "executor.testing:MesosCluster.": "address framework submit executor_image restart_agent restart_master "
    "kill_agent start_agent ask listed log",
    "executor.testing:RecordingFramework.": "offer launch record accept call close",
    "executor.testing:RecordedTask.": "until states read wait_for_output sandbox kill",
}
# The release's Python runs this.
DESCRIBE = """
import json, sys
from release import surface
from executor.cli.main import every_parser
from executor.simulator import control, scenario

print(json.dumps({
    "commands": surface.commands(every_parser()[0], "gpuexec") | surface.commands(control._parser(1), "gpuexec-sim"),
    "scenario": {"host": scenario.Scenario.__struct_fields__, "gpu": scenario.SimulatedGpu.__struct_fields__},
    "python": {name: sorted(surface.calls(name)) for name in sys.argv[1:]},
}))
"""
LAYERS = [
    tar_of(
        entry("data"),
        entry("data/kept", "from the lower layer\n", uid=1000, gid=100, mode=0o640),
        entry("data/removed", "x"),
        entry("data/emptied"),
        entry("data/emptied/old", "x"),
    ),
    tar_of(
        entry("data/.wh.removed", ""),
        entry("data/emptied/.wh..wh..opq", ""),
        entry("data/emptied/new", "from the upper layer\n"),
        hard_link("data/same", "data/emptied/new"),
        symlink("data/link", "kept"),
    ),
]


def described(host, scripts):
    """The release's commands, flags, keys and Python names, and the tests that its manual shows."""
    names = [prefix + name for prefix, names in PYTHON_NAMES.items() for name in names.split()]
    found = json.loads(host.output("python", "-c", DESCRIBE, *names, env={"PYTHONPATH": f"{CHECKOUT}/tests"}))
    for script in scripts.keys() - {"gpuexec"}:
        found["commands"][script] = surface.flags(host.output(script, "--help"))
    manual = host.path(f"{SOURCE}/docs/test-kit.md").read_text()
    return found | {
        "scripts": scripts,
        "commands": {name: sorted(flags) for name, flags in sorted(found["commands"].items())},
        "keys": {
            command: sorted(surface.keys(json.loads(host.output("gpuexec", *command.split()))))
            for command in ("config schema", "config schema --job")
        },
        "kit_examples": re.findall(r"```python\n(.*?)```", manual, re.DOTALL),
    }


def write_history_and_quarantine(host):
    """Returns the fields of a running task, and the metrics while it runs."""
    assert host.run(None, "echo out; echo err >&2; exit 3", "--name=single").returncode == 3
    processes = [{"name": name, "command": f"echo {name} ran"} for name in ("first", "second")]
    put(host.folder, "job.json", json.dumps({"name": "pair", "processes": processes, "ports": ["http"]}))
    host.output("gpuexec", "run", "job.json")
    host.sh("gpuexec-sim load 1 50 1g")
    task = host.spawn("gpuexec", "run", "--name=faulted", "--gpus=device=1", "--", "sleep", "1000")
    [running] = eventually(lambda: [t for t in host.json("ps") if t["gpu_usage"]])
    eventually(lambda: "gpuexec_task_gpu_quiet_seconds{" in host.output("gpuexec", "ps", "--prometheus"))
    metrics = surface.metrics(host.output("gpuexec", "ps", "--prometheus"))
    host.sh("gpuexec-sim xid 1 79")
    assert task.wait() == 125
    return surface.fields([running]), metrics


def write_results_and_named_volume(host):
    """`trained` has the only copy of its results, `delivered` was given --output, and `filled` wrote a volume."""
    script = "cd $GPUEXEC_OUTPUT; mkdir epoch; echo weights > epoch/model; ln -s epoch/model best"
    host.says(None, script, "--name=trained")
    host.says(None, script, "--name=delivered", f"--output={WORK}/delivered")
    script = "cd /models; echo shared > base; chown 1000:100 base; chmod 640 base"
    host.says(None, script, "--name=filled", "--volume=models:/models")


def write_driver_volume_and_spec(host):
    # The stand-ins are cut off from the simulator, whose own files are no promise and may change.
    # Its nvidia-smi is left out because it is ten times the size of all the rest.
    for name in "libnvidia-ml", "libcuda":
        library = host.path(f"/usr/lib/x86_64-linux-gnu/{name}.so.{DRIVER}")
        library.write_bytes(library.read_bytes().replace(b"gpuexec-simulator", b"no-such-simulator"))
    host.sh("rm /usr/bin/nvidia-smi; gpuexec driver build --force; gpuexec driver gc")
    host.output("gpuexec", "cdi", "-o", SPEC)


def write_jobs(host):
    """Leaves the job `fetched` finished, and `detached` with no client and no cluster.

    The first instance of `detached` has finished. The second has written a checkpoint, and was running."""
    cluster = Cluster(host, host.folder)
    # The agent's own tasks are kept out of the history, which would name its sandboxes.
    executor = f"--executor-command=env GPUEXEC_STATE_DIR=/run/agent-state {PREFIX}/bin/gpuexec-executor"
    submit = "gpuexec", "submit", "--master", MASTER, executor
    flags = "--name=fetched", "--param=rate=low,high", f"--output={WORK}/fetched"
    host.output(*submit, *flags, "--", "sh", "-c", "echo $GPUEXEC_PARAM_RATE > $GPUEXEC_OUTPUT/rate")

    host.path("/run/hold").touch()
    script = """echo try >> $GPUEXEC_RESUME/tries
        [ $1 = 1 -a -e /run/hold ] && exec sleep 1000
        wc -l < $GPUEXEC_RESUME/tries > $GPUEXEC_OUTPUT/tries; echo $1 has $WORD"""
    put(host.path(WORK), "project/train.sh", script)
    flags = "--name=detached", "--instances=2", "--cpus=5", "-e", "WORD=finished"
    flags += f"--code={WORK}/project", f"--output={WORK}/project/results", f"--resume={WORK}/checkpoints"
    host.path(f"{WORK}/checkpoints").mkdir()
    client = host.spawn(*submit, *flags, "--", "sh", "train.sh", "{{instance}}")
    eventually(lambda: len(list(host.path(f"{WORK}/checkpoints").glob("*/*/tries"))) == 2)
    eventually(lambda: [i["state"] for i in host.json("ps", "detached")] == ["finished", "running"])
    eventually(host.path(f"{WORK}/project/results/0/tries").exists)
    for process in client, cluster.master, cluster.agent:
        process.kill(), process.wait()


def record(host, release):
    stay_in_one_boot(host)
    scripts = release.install(host)
    host.env["PATH"] = f"{PREFIX}/bin:{host.env['PATH']}"
    shutil.copytree(host.path(f"{SOURCE}/configs"), host.path(EXAMPLES), ignore=lambda *_: ["recipes"])
    Registry(host, 5000).push_layers("released:1", LAYERS, {"Env": ["FROM=the image"], "WorkingDir": "/data"})
    host.output("gpuexec", "image", "pull", IMAGE)
    host.output("gpuexec", "driver", "build")
    of_the_host = "gpus", "driver show", "doctor", "config show"
    fields = {command: surface.fields(host.json(*command.split())) for command in of_the_host}
    fields["ps"], metrics = write_history_and_quarantine(host)
    [ledger] = host.path(f"{STATE}/ledger").glob("*.jsonl")
    fields["ledger"] = surface.fields(json.loads(ledger.read_text().splitlines()[-1]))
    write_results_and_named_volume(host)
    write_driver_volume_and_spec(host)
    write_jobs(host)
    listings = [
        *("ps --all", "ps --jobs", "ps --jobs --all", "ps detached", "ps detached.0", "ps fetched"),
        *("image ls", "driver verify", "volume ls", "usage", "usage --by name"),
    ]
    now = host.output("gpuexec", "ps", "--prometheus").splitlines()
    interface = described(host, scripts) | {
        "fields": {command: sorted(names) for command, names in fields.items()},
        "metrics": sorted(metrics),
        "answers": {command: host.json(*command.split()) for command in listings},
        "totals": [line for line in now if line.startswith(("gpuexec_task_ends", "gpuexec_task_launch"))],
    }
    release.folder.mkdir(exist_ok=True)
    release.interface_file.write_text(json.dumps(interface, indent=1) + "\n")
    host.output(*TAR, "-cJf", release.archive, *(path[1:] for path in (STATE, SPEC, EXAMPLES, WORK)))


def main():
    os.environ["PATH"] += f":{CHECKOUT}/.lab/mesos/bin"
    with tempfile.TemporaryDirectory(prefix="gpuexec-release-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        host = Host(Path(folder), "--cgroup-v1", **SCENARIO)
        try:
            record(host, RELEASES[-1])
        finally:
            host.close()


if __name__ == "__main__":
    main()
