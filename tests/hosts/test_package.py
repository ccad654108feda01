"""The .deb, on a Debian 13 that has no network."""

import re
import shutil
import subprocess

import pytest
from support.debian13 import CHECKOUT

from executor.cli.main import every_parser

# The simulated host sees the machine's /usr only as it was, so this changes its own.
UPGRADE_UNDER_A_TASK = """mkfifo go; touch out
gpuexec run --name old --gpus 1 -- sh -c 'nvidia-smi -L; read _ < go; exit 7' > out & task=$!
until grep -q Simulated out; do kill -0 $task; sleep 0.1; done
apt-get install -qqy ./new.deb >&2
gpuexec --version
gpuexec exec old -- echo reached
gpuexec run --gpus 1 -- sh -c 'echo /dev/nvidia[0-9]'
apt-get remove -qqy gpuexec >&2
echo > go; wait $task || echo "exit $?"
ls -A /var/lib/gpuexec/leases /var/lib/gpuexec/tasks"""
TEAM_THROUGH_RESTARTS = """echo ann:x:2001:2001::/shared/ann:/bin/sh >>/etc/passwd; install -d -o ann ~ann
systemctl enable -q --now gpuexec-scheduler
until [ -e /run/gpuexec/scheduler.sock ]; do sleep 0.1; done
ann() { (cd ~ann; HOME=$PWD setpriv --reuid=2001 --regid=2001 --clear-groups gpuexec "$@"); }
note_pid() { ann queue >&2; systemctl show -P MainPID gpuexec-scheduler >>pids; }
ann submit -d --name one -- sh -c 'echo $(id -un) once; until [ -e go ]; do sleep 0.1; done' >&2
ann submit -d --name two --after one -- sh -c 'echo $(id -un) next' >&2
note_pid; dpkg -i gpuexec.deb >&2; note_pid
systemctl kill -s KILL --kill-whom=main gpuexec-scheduler; note_pid
ann exec one touch go; ann wait one two >&2
echo $(sort -u pids | wc -l) schedulers; ann logs one; ann logs two"""
# A stand-in for a service that must find the GPUs ready.
LATER_UNIT = "[Service]\nType=oneshot\nExecStart=systemctl is-active gpuexec-boot"


@pytest.fixture(scope="module")
def package(workspace):
    return subprocess.check_output([CHECKOUT / "scripts/package", workspace / "dist"], text=True).strip()


@pytest.fixture
def installed(new_debian13, package):
    shutil.copy(package, new_debian13.shared / "gpuexec.deb")
    new_debian13.sh("find /etc /usr -xdev | sort > before; apt-get install -qqy ./gpuexec.deb")
    return new_debian13


def test_the_launcher_folder_follows_a_package_of_mesos(installed):
    said = installed.sh("""mkdir -p m/DEBIAN m/usr/libexec/mesos; cd m/usr/libexec/mesos
        printf '#!/bin/sh\\necho own' > mesos-executor; chmod +x mesos-executor; touch mesos-containerizer; cd "$OLDPWD"
        for version in 1 2; do
          printf 'Package: mesos\\nVersion: %s\\nArchitecture: all\\nMaintainer: -\\nDescription: -\\n' $version > m/DEBIAN/control
          touch m/usr/libexec/mesos/helper-$version; dpkg-deb -b m m.deb >&2; dpkg -i m.deb >&2
        done
        ls /usr/libexec/gpuexec; apt-get remove -qqy gpuexec >&2; /usr/libexec/gpuexec/mesos-executor""")
    assert said.split() == ["helper-1", "helper-2", "mesos-containerizer", "mesos-executor", "own"]


def test_it_installs_all_its_parts_and_a_purge_leaves_none(installed):
    sh = installed.sh
    assert sh("dpkg --verify gpuexec") == ""
    assert "Simulated A100" in sh("gpuexec simulate -- gpuexec run --gpus 1 -- nvidia-smi -L")
    # A bundle is made of what the package holds, and runs by itself.
    assert "gpuexec-executor" in sh("gpuexec bundle executor -o single; ./single --version")
    assert "gpuexec" in sh("source /usr/share/bash-completion/completions/gpuexec; complete -p gpuexec")
    pages = sh("ls /usr/share/man/man1/gpuexec*")
    assert all(f"/{parser.prog.replace(' ', '-')}.1.gz" in pages for parser in every_parser())
    assert re.search(r"(?s)\\-\\-gpus.*\.SH EXAMPLES", sh("zcat /usr/share/man/man1/gpuexec-run.1.gz"))
    sh("systemctl enable --now gpuexec-observer gpuexec-scheduler; apt-get purge -qqy gpuexec")
    assert sh("find /etc /usr -xdev | sort | comm -13 before -") == ""


def test_the_boot_step_comes_before_the_agent_and_docker(installed):
    sh = installed.sh
    assert (
        installed.call("systemctl is-enabled gpuexec-boot gpuexec-observer").stdout == "enabled\ndisabled\n"
    )
    assert sh("systemd-analyze verify --man=no gpuexec-{boot,observer,scheduler}.service 2>&1") == ""
    for unit in "mesos-agent", "docker":
        sh(f"printf '{LATER_UNIT}' > /etc/systemd/system/{unit}.service")
    # In one transaction, as at a boot: `systemctl start` would queue them one by one.
    units = "mesos-agent.service docker.service gpuexec-boot.service"
    sh(f"systemctl daemon-reload; systemd-run -q --wait -p Wants='{units}' -p After='{units}' true")
    # This host has no GPU, so the step has failed by the time that they start.
    assert (
        sh("journalctl --sync; journalctl -o cat -u mesos-agent -u docker").split("\n").count("failed") == 2
    )
    said = sh("journalctl -o cat -u gpuexec-boot")
    assert re.search("fault +module", said) and "a container starts" in said, said


def test_the_observer_serves_behind_its_token_and_is_restarted_by_an_upgrade(installed):
    ask = """for _ in $(seq 300); do busybox wget -qO- --header "Authorization: Bearer $(cat /etc/gpuexec/observer.token)" \\
        http://127.0.0.1:1338/metrics && exit; sleep 0.1; done; journalctl -u gpuexec-observer; exit 1"""
    sh, pid = installed.sh, "systemctl show -P MainPID gpuexec-observer"
    sh("systemctl disable gpuexec-boot; systemctl enable --now gpuexec-observer")
    assert "gpuexec_" in sh(ask) and sh("stat -c %a /etc/gpuexec/observer.token") == "600\n"
    first = sh(pid)
    sh("dpkg -i gpuexec.deb")
    assert "gpuexec_" in sh(ask) and sh(pid) != first
    assert installed.call("systemctl is-enabled gpuexec-boot").stdout == "disabled\n"


def test_the_teams_scheduler_is_restarted_by_an_upgrade_and_a_crash_while_its_jobs_go_on(installed):
    (installed.shared / "team").write_text(TEAM_THROUGH_RESTARTS)
    assert installed.sh("bash -e team").split() == ["3", "schedulers", "ann", "once", "ann", "next"]


def test_a_task_outlives_an_upgrade_and_the_removal(installed):
    installed.sh("""dpkg-deb -R gpuexec.deb /var/tmp/new; sed -i 's/^Version: .*/Version: 99-1/' /var/tmp/new/DEBIAN/control
        sed -i 's/^__version__ = .*/__version__ = "99"/' /var/tmp/new/usr/lib/gpuexec/lib/*/*/executor/__init__.py
        dpkg-deb -Znone -b /var/tmp/new new.deb""")
    (installed.shared / "upgrade").write_text(UPGRADE_UNDER_A_TASK)
    said = installed.sh("gpuexec simulate -- bash -e upgrade")
    empty = "/var/lib/gpuexec/leases:", "/var/lib/gpuexec/tasks:"
    assert said.split() == ["gpuexec", "99", "reached", "/dev/nvidia1", "exit", "7", *empty]
