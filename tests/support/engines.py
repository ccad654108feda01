"""Other people's engines and schedulers, run for real on a simulated host's own loopback."""

import json
import shutil
import socket
from pathlib import Path

from support import eventually, need
from support.images import put
from support.services import wait_for_port

CHECKOUT = Path(__file__).parents[2]
LAB, RECIPES = CHECKOUT / ".lab", CHECKOUT / "configs/recipes"
# Indices and minors differ, as they do on real hosts.
SHUFFLED = [{"minor": 2}, {"minor": 0}, {"minor": 1}]

_NOMAD_ALONE = """
data_dir = "{folder}/nomad"
bind_addr = "127.0.0.1"
disable_update_check = true
advertise {{
  http = "127.0.0.1"
  rpc = "127.0.0.1"
  serf = "127.0.0.1"
}}
server {{
  enabled = true
  bootstrap_expect = 1
}}
client {{
  enabled = true
  servers = ["127.0.0.1"]
  network_interface = "lo"
  cpu_total_compute = 2000
  options = {{
    "driver.allowlist" = "raw_exec"
    "fingerprint.allowlist" = "arch,cgroup,cpu,host,memory,network,nomad,signal,storage"
  }}
}}
consul {{
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
"""
_SLURM = """
ClusterName=test
SlurmctldHost={name}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
StateSaveLocation={folder}/slurm-state
SlurmdSpoolDir={folder}/slurm-spool
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MailProg=/bin/true
MpiDefault=none
MaxJobCount=20000
GresTypes=gpu
NodeName={name} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def holders(host):
    return [gpu["holder"] for gpu in host.json("gpus")["gpus"]]


def _daemon(host, *argv, **options):
    with open(host.folder / f"{Path(argv[0]).name}.log", "w") as log:
        return host.spawn(*argv, stdout=log, stderr=log, **options)


def podman(host):
    """Returns the start of a `podman run` command that needs no systemd, network or image."""
    need(shutil.which("podman"), "Podman")
    # Podman keeps its locks in /dev/shm, which the simulated host shares with the machine.
    put(host.path("/etc"), "containers/containers.conf", '[engine]\nlock_type = "file"', 0o644)
    return [
        *("podman", f"--root={host.folder}/podman", "--storage-driver=vfs", "--cgroup-manager=cgroupfs"),
        *("--events-backend=none", "--runtime=runc", "run", "--rm", "--network=none"),
        *("--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"),
    ]


class Nomad:
    """One agent, as server and client. It looks for no cloud, Consul or Vault."""

    def __init__(self, host):
        need((program := LAB / "nomad/bin/nomad").exists(), "Nomad")
        self._host, self._program = host, program
        alone = put(host.folder, "alone.hcl", _NOMAD_ALONE.format(folder=host.folder))
        agent = _daemon(host, program, "agent", "-config", alone, "-config", RECIPES / "nomad-client.hcl")
        wait_for_port(host, 4646, agent)
        eventually(lambda: "ready" in self.call("node", "status").stdout, "Nomad's client", 90)

    def call(self, *argv):
        return self._host.call(self._program, *argv, env={"NOMAD_ADDR": "http://127.0.0.1:4646"})

    def __call__(self, *argv):
        result = self.call(*argv)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def allocation(self, job):
        return next(iter(json.loads(self("job", "allocs", "-json", job))), None)


def start_slurm(host):
    """One node that confines each job to its GPUs, of which it has the minors 0 and 1."""
    need(shutil.which("slurmd") and shutil.which("slurmctld") and shutil.which("munged"), "Slurm")
    etc, name = host.path("/etc"), socket.gethostname().partition(".")[0]
    with open(etc / "hosts", "a") as hosts:
        hosts.write(f"\n127.0.0.1 {name}\n")
    put(etc, "slurm/slurm.conf", _SLURM.format(name=name, folder=host.folder), 0o644)
    put(etc, "slurm/gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n", 0o644)
    put(etc, "slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n", 0o644)
    # Slurm resolves names with AI_ADDRCONFIG, which finds nothing on a host that has only 127.0.0.1.
    host.sh("busybox ip address add 127.0.0.2/8 dev lo")
    host.sh("mkdir /run/munge slurm-state slurm-spool; mungekey -k munge.key")
    files = (f"--{kind}-file={host.folder}/munge.{kind}" for kind in ("key", "seed", "pid"))
    _daemon(host, "munged", "--foreground", "--force", *files)
    eventually(host.path("/run/munge/munge.socket.2").exists, "munged")
    for program, port in (("slurmctld", 6817), ("slurmd", 6818)):
        try:
            wait_for_port(host, port, _daemon(host, program, "-D"))
        except AssertionError as error:
            raise AssertionError((host.folder / f"{program}.log").read_text()) from error
