"""Runs the release in a simulated host, and writes interface.json and state.tar.xz from what it does.

    sudo PYTHONPATH=tests .venv/bin/python -m release.record

It needs the git history and what scripts/test installs. The tests need only its two files.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

from support import DRIVER, eventually
from support.cluster import MASTER, Cluster
from support.host import STATE, Host
from support.images import entry, hard_link, put, symlink, tar_of
from support.services import Registry

from release import surface
from release.stored import ARCHIVE, EXAMPLES, IMAGE, PREFIX, SCENARIO, SPEC, TAR, stay_in_one_boot

ROOT = surface.HERE.parents[1]
SOURCE = f"{PREFIX}/source"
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


def install_release(host):
    host.output(sys.executable, "-m", "venv", "--without-pip", PREFIX)
    host.path(SOURCE).mkdir()
    source = subprocess.check_output(["git", "-C", ROOT, "archive", surface.RELEASE])
    subprocess.run(["tar", "-x", "-C", host.path(SOURCE)], input=source, check=True)
    [packages] = host.path(PREFIX).glob("lib/python*/site-packages")
    (packages / "release.pth").write_text(f"{SOURCE}\n{sysconfig.get_path('purelib')}\n")
    scripts = tomllib.loads(host.path(f"{SOURCE}/pyproject.toml").read_text())["project"]["scripts"]
    for name, target in scripts.items():
        module, function = target.split(":")
        text = f"#!{PREFIX}/bin/python\nfrom {module} import {function}\n{function}()\n"
        put(host.path(PREFIX), f"bin/{name}", text)
    host.env["PATH"] = f"{PREFIX}/bin:{host.env['PATH']}"
    assert host.output("python", "-c", "import executor; print(executor.__file__)").startswith(SOURCE)
    shutil.copytree(host.path(f"{SOURCE}/configs"), host.path(EXAMPLES), ignore=lambda *_: ["recipes"])
    return scripts


def commands(host, *words):
    text = host.output(*words, "--help")
    yield " ".join(words), sorted(surface.flags(text))
    for verb in re.findall(r"^    (\w+)  ", text, re.MULTILINE):
        yield from commands(host, *words, verb)


def write_history_and_quarantine(host):
    """Returns the fields of a running task."""
    assert host.run(None, "echo out; echo err >&2; exit 3", "--name=single").returncode == 3
    processes = [{"name": name, "command": f"echo {name} ran"} for name in ("first", "second")]
    put(host.folder, "job.json", json.dumps({"name": "pair", "processes": processes, "ports": ["http"]}))
    host.output("gpuexec", "run", "job.json")
    task = host.spawn("gpuexec", "run", "--name=faulted", "--gpus=device=1", "--", "sleep", "1000")
    [running] = eventually(lambda: [t for t in host.json("ps") if t["gpu_usage"]])
    host.sh("gpuexec-sim xid 1 79")
    assert task.wait() == 125
    return surface.fields([running])


def write_volume_and_spec(host):
    # The stand-ins are cut off from the simulator, whose own files are no promise and may change.
    # Its nvidia-smi is left out because it is ten times the size of all the rest.
    for name in "libnvidia-ml", "libcuda":
        library = host.path(f"/usr/lib/x86_64-linux-gnu/{name}.so.{DRIVER}")
        library.write_bytes(library.read_bytes().replace(b"gpuexec-simulator", b"no-such-simulator"))
    host.sh("rm /usr/bin/nvidia-smi; gpuexec driver build --force; gpuexec driver gc")
    host.output("gpuexec", "cdi", "-o", SPEC)


def write_detached_job(host):
    """Its first instance has finished, and its second is running when the cluster is lost."""
    cluster = Cluster(host, host.folder)
    host.path("/run/hold").touch()
    script = "[ {{instance}} = 1 -a -e /run/hold ] && exec sleep 1000; echo {{instance}} has $WORD"
    flags = "--name=detached", "--instances=2", "--cpus=5", "-e", "WORD=finished"
    # The agent's own tasks are kept out of the history, which would name its sandboxes.
    executor = f"--executor-command=env GPUEXEC_STATE_DIR=/run/agent-state {PREFIX}/bin/gpuexec-executor"
    client = host.spawn("gpuexec", "submit", "--master", MASTER, executor, *flags, "--", "sh", "-c", script)
    [job] = eventually(lambda: host.json("ps", "--jobs"))
    eventually(lambda: [i["state"] for i in host.json("ps", job["id"])] == ["finished", "running"])
    client.send_signal(1)
    client.wait()
    for daemon in cluster.master, cluster.agent:
        daemon.kill(), daemon.wait()
    return job["id"]


def record(host):
    stay_in_one_boot(host)
    scripts = install_release(host)
    Registry(host, 5000).push_layers("released:1", LAYERS, {"Env": ["FROM=the image"], "WorkingDir": "/data"})
    host.output("gpuexec", "image", "pull", IMAGE)
    host.output("gpuexec", "driver", "build")
    described = "gpus", "driver show", "doctor", "config show"
    fields = {command: sorted(surface.fields(host.json(*command.split()))) for command in described}
    fields["ps"] = sorted(write_history_and_quarantine(host))
    write_volume_and_spec(host)
    job = write_detached_job(host)
    stored = "ps --all", "ps --jobs", f"ps {job}", "image ls", "driver verify"
    interface = {
        "scripts": scripts,
        "commands": {name: flags for script in scripts for name, flags in commands(host, script)},
        "keys": {
            command: sorted(surface.keys(json.loads(host.output("gpuexec", *command.split()))))
            for command in ("config schema", "config schema --job")
        },
        "fields": fields,
        "answers": {command: host.json(*command.split()) for command in stored},
    }
    (surface.HERE / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")
    host.output(*TAR, "-cJf", ARCHIVE, *(path[1:] for path in (STATE, SPEC, EXAMPLES)))


def main():
    os.environ["PATH"] += f":{ROOT}/.lab/mesos/bin"
    with tempfile.TemporaryDirectory(prefix="gpuexec-release-", dir="/var/tmp") as folder:
        os.chmod(folder, 0o755)
        host = Host(Path(folder), "--cgroup-v1", **SCENARIO)
        try:
            record(host)
        finally:
            host.close()


if __name__ == "__main__":
    main()
