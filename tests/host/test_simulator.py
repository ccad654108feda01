import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

from support import assert_refused, eventually
from support.host import BIN, Host, _children
from support.nvml import real_nvml

from executor.simulator.scenario import uuid_of
from isolators.base.cgroups import host_cgroups

SIMULATE = [BIN / "gpuexec", "simulate"]


def traces(name):
    folders = (folder for folder, _, _ in os.walk("/sys/fs/cgroup"))
    return {path for path in (*folders, *map(str, Path("/var/tmp").iterdir())) if name in path}


def test_its_cgroups_and_state_go_with_it(workspace, folder):
    host = Host(folder)
    names = set(
        re.findall(
            r"gpuexec-simulator-\w+",
            Path(f"/proc/{host.pid}/cgroup").read_text() + host.sh("cat /proc/self/mountinfo"),
        )
    )
    assert len(names) == 2 and all(map(traces, names))
    host.close()
    assert not any(map(traces, names))


def test_it_says_that_it_is_simulated_and_leaves_the_machine_as_it_was(workspace):
    before = Path("/proc/self/mountinfo").read_text(), os.listdir("/dev")
    script = "nvidia-smi; touch /etc/simulated /usr/simulated; setsid sleep 1000 & exit 3"
    result = subprocess.run(
        [*SIMULATE, "--gpus=3", "--driver=535.54.03", "--", "sh", "-c", script],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (3, "gpuexec: simulated host: 3 GPUs, driver 535.54.03\n")
    assert "(simulated)  Driver Version: 535.54.03" in result.stdout and "GPU 2:" in result.stdout
    assert (Path("/proc/self/mountinfo").read_text(), os.listdir("/dev")) == before
    assert not Path("/etc/simulated").exists() and not Path("/usr/simulated").exists()


def test_a_signal_reaches_the_command(workspace):
    script = "trap 'exit 7' TERM; echo ready; sleep 1000 & wait"
    with subprocess.Popen([*SIMULATE, "--", "sh", "-c", script], stdout=subprocess.PIPE) as simulator:
        eventually(simulator.stdout.readline)
        simulator.send_signal(signal.SIGTERM)
        assert simulator.wait() == 7


FREEZE = "cd /sys/fs/cgroup/freezer; mkdir g; sleep 1000 & echo $! > g/cgroup.procs; echo FROZEN > {}/freezer.state"


def start_frozen(frozen, then):
    """Returns the simulator once that cgroup is frozen, and text that names its folders."""
    script = f"echo; {FREEZE.format(frozen)}; {then}"
    simulator = subprocess.Popen(
        [*SIMULATE, "--cgroup-v1", "--", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    simulator.stdout.readline()
    [init] = _children(simulator.pid)
    state = Path(f"/proc/{init}/root/sys/fs/cgroup/freezer/g/freezer.state")
    eventually(lambda: state.exists() and state.read_text() == "FROZEN\n")
    return simulator, Path(f"/proc/{init}/cgroup").read_text() + Path(f"/proc/{init}/mountinfo").read_text()


def test_it_ends_although_its_command_leaves_a_process_frozen(workspace):
    simulator, seen = start_frozen("g", "read _; exit 3")
    simulator.communicate(timeout=30)
    assert simulator.returncode == 3
    assert not any(map(traces, set(re.findall(r"gpuexec-simulator-\w+", seen))))


def test_a_signal_ends_it_although_the_whole_host_is_frozen(workspace):
    simulator, _ = start_frozen(".", "sleep 1000")
    simulator.terminate()
    simulator.communicate(timeout=30)
    assert simulator.returncode == 128 + signal.SIGTERM


def test_killing_it_leaves_nothing_frozen(workspace):
    simulator, seen = start_frozen("g", "sleep 1000")
    simulator.kill()
    # Every process of the simulated host holds this pipe.
    simulator.communicate(timeout=30)
    for path in sorted(p for name in set(re.findall(r"gpuexec-simulator-\w+", seen)) for p in traces(name)):
        if path.startswith("/var/tmp"):
            shutil.rmtree(path)
        else:
            assert host_cgroups.destroy(path, time.monotonic() + 10)


def test_its_nvidia_smi_loads_nvml_as_the_real_one_does(host, rootfs):
    hide = "rm /etc/ld.so.cache $(find /lib* /usr/lib* -name libnvidia-ml.so.1 -type l)"
    result = host.run(rootfs, f"{hide}; env -i /usr/local/nvidia/bin/nvidia-smi", "--gpus", "1")
    assert (result.returncode, "libnvidia-ml.so.1: cannot open" in result.stderr) == (127, True)


def test_bad_flags(workspace):
    for flags, phrase in (
        ("--gpus 99", "0 to 64 GPUs"),
        ("--driver new", "not a driver version"),
        ("--layout x", "`layout`"),
    ):
        result = subprocess.run([*SIMULATE, *flags.split(), "--", "true"], capture_output=True, text=True)
        assert_refused(result, phrase, code=2)


def test_no_product_code_knows_of_it():
    package = Path(__file__).parents[2]
    sources = [*package.glob("isolators/**/*.py"), *package.glob("executor/**/*.py")]
    knowing = {
        path.name
        for path in sources
        if not {"simulator", "testing"} & set(path.parts) and "simulator" in path.read_text()
    }
    assert knowing == {"simulate.py"}


def test_nvidia_smi_answers_queries_as_the_real_one_does(host, boot):
    real = boot(**real_nvml("550"))
    fields = "index,count,gpu_name,uuid,pci.bus_id,compute_cap,memory.total,memory.used,memory.free,persistence_mode"
    for words in (
        f"--query-gpu={fields},power.draw --format=csv",
        f"--query-gpu {fields} --format csv,noheader,nounits -i 1",
        f"--query-gpu=index --format=csv,noheader --id={uuid_of(1)}",
        "--query-gpu=index --format=csv -i 7",
        "--query-gpu=index,bogus --format=csv",
        "--query-gpu=index --format=noheader",
        "--query-gpu=index --format=xml",
        "--query-gpu=index",
    ):
        ours, theirs = (each.call("nvidia-smi", *words.split()) for each in (host, real))
        assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
