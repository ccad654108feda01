"""One probe runs under the real dockerd and under gpuexec, with and without root, for each row of a table.

All that it sees must be the same, except what docs/docker.md lists; and all that the page lists must be seen.
"""

import json
import re
import resource
import shlex
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
from support import differences
from support.images import docker_archive, entry, put, tar_of
from support.services import BridgedDockerd

from isolators.security import CAPABILITIES

PROBE = Path(differences.__file__).with_name("observe.sh")
USER = 4000
CONFIGS = {
    "plain": {},
    "settings": {"Env": ["PATH=/bin", "A=b c", "EMPTY="], "WorkingDir": "/new/deep"},
    "user": {"User": "alice"},
    "number": {"User": "1234"},
    "home": {"Env": ["HOME=/seed"]},
    "entrypoint": {"Entrypoint": ["/bin/sh", "/observe", "first"], "Cmd": ["second"]},
    "volumes": {"Volumes": {"/seed": {}, "/declared": {}}},
}
SERVES = "httpd -p 8001 -h /seed; httpd -p 8002 -h /seed; echo ready; read _"
WAITS = "trap 'echo trap=ran; exit 7' TERM USR1; echo ready; while :; do usleep 20000; done"


class Row(NamedTuple):
    flags: str = ""
    image: str = "plain"
    command: str = "sh /observe"
    signal: str = ""
    """What the client is sent once the command says `ready`."""


ROWS = {
    "no flags": Row(),
    "the image's variables and folder": Row(image="settings"),
    "the image's user": Row(image="user"),
    "the image's user by number": Row(image="number"),
    "the image's entry point": Row(image="entrypoint", command=""),
    "words after the entry point": Row(image="entrypoint", command="third 'and fourth'"),
    "another entry point": Row("--entrypoint sh", "entrypoint", "/observe own"),
    "the image's volumes": Row(image="volumes"),
    "the image's volumes on a read-only root": Row("--read-only", "volumes"),
    "variables": Row("-e A=own -e PASSED -e UNSET -e 'B=c=d e' -e HOME=/elsewhere", "settings"),
    "a file of variables": Row("--env-file {files}/env"),
    "the client's proxies": Row("-e no_proxy=own", "settings"),
    "a working folder": Row("-w /new"),
    "a user by name": Row("-u alice"),
    "a user and a group": Row("-u alice:video"),
    "a user whom the image lacks": Row("-u 4321:4321"),
    "a user with the image's HOME": Row("-u 4321:4321", "home"),
    "a user in a mounted passwd": Row("-u 4321:4321 -v {files}/passwd:/etc/passwd:ro -v {files}/data:/data"),
    "more groups": Row("-u alice --group-add 7 --group-add root"),
    "a folder": Row("-v {files}/data:/data"),
    "a read-only folder": Row("-v {files}/data:/data:ro"),
    "a file": Row("--mount type=bind,src={files}/data/f,dst=/data/f,readonly"),
    "a named volume": Row("-v named:/seed -u alice"),
    "a volume with no name": Row("-v /data"),
    "a tmpfs": Row("--tmpfs /scratch"),
    "a tmpfs with options": Row("--tmpfs /scratch:exec,size=1m,mode=700"),
    "a read-only root": Row("--read-only"),
    "the size of shared memory": Row("--shm-size 128m"),
    "the host's IPC": Row("--ipc host"),
    "a device": Row("--device /dev/zero:/dev/other"),
    "a device that only its owner may open": Row("--device /dev/closed"),
    "the host's network": Row("--network host"),
    "no network": Row("--network none"),
    "a bridge": Row("--network bridge"),
    "a host name": Row("-h box"),
    "names": Row("--add-host db:10.1.2.3 --dns 10.0.0.53 --dns-search a.test --dns-option ndots:2"),
    "a port under its own number": Row("-i -p 8001:8001", command=f"sh -c '{SERVES}'"),
    "a port under another number": Row("-i -p 127.0.0.1:8003:8001 -u alice", command=f"sh -c '{SERVES}'"),
    "no published port": Row("-i", command=f"sh -c '{SERVES}'"),
    "a port that is taken": Row("-p 8004:8004"),
    "rlimits": Row("--ulimit nofile=100:200 --ulimit core=0 --ulimit stack=1048576"),
    "memory, CPUs and processes": Row("-m 100m --cpus 0.5 --pids-limit 50 --cpuset-cpus 0"),
    "an added capability": Row("--cap-add SYS_ADMIN"),
    "dropped capabilities": Row("--cap-drop ALL --cap-add CHOWN"),
    "no seccomp profile": Row("--security-opt seccomp=unconfined"),
    "no new privileges": Row("--security-opt no-new-privileges"),
    "input": Row("-i"),
    "a terminal": Row("-t"),
    "an init": Row("--init -u alice"),
    "no init": Row("--init=false -i"),
    "no init, as a user with a terminal": Row("--init=false -t -u alice"),
    "an exit code": Row(command="sh -c 'exit 42'"),
    "a missing command": Row(command="absent"),
    "a missing command with no init": Row("--init=false", command="absent"),
    "a command that cannot be run": Row(command="/etc/passwd"),
    "a user who is missing": Row("-u nobody-at-all"),
    "a crash": Row("--init", command="sh -c 'kill -SEGV $$'"),
    "SIGTERM, handled": Row(command=f'sh -c "{WAITS}"', signal="TERM"),
    "SIGTERM, not handled": Row("--init", command="sh -c 'echo ready; exec sleep 100'", signal="TERM"),
    "SIGUSR1 to PID 1": Row("--init=false", command=f'sh -c "{WAITS}"', signal="USR1"),
}


class Way(NamedTuple):
    """One way to run gpuexec: its config, the rows that it runs, and the page's heading for what differs."""

    heading: str
    config: str = ""
    rows: tuple[str, ...] = tuple(ROWS)


SOME_ROWS = (
    *("no flags", "a user by name", "a read-only root", "names", "a terminal", "a tmpfs", "input"),
    *("a device that only its owner may open", "a port under its own number"),
)
WAYS = {
    "root": Way("What a program sees"),
    "user": Way("Without root"),
    "runc": Way("With runc", 'runtime.program = "runc"', SOME_ROWS),
    "backend": Way("On the docker backend", 'runtime.backend = "docker"', SOME_ROWS),
}


class Site:
    """A simulated host with Docker, each image, and the files that the rows name."""

    def __init__(self, host, base_layer):
        self.host, self.user, self.files = host, host.as_user(USER), host.folder / "files"
        host.sh("printf 'nameserver 10.9.9.9\\nsearch host.test\\n' > /etc/resolv.conf")
        host.sh(
            "printf '127.0.0.1 localhost\\n127.0.1.1 %s\\n' $(hostname) > /etc/hosts; hostname > /etc/hostname"
        )
        host.sh(f"mknod -m 640 /dev/closed c 1 5; chown {USER}:6 /dev/closed")
        put(self.files, "env", "# A remark\nA=b c\nPASSED\n", 0o644)
        put(self.files, "passwd", "root:x:0:0::/root:/bin/sh\nsam:x:4321:4321::/data:/bin/sh\n", 0o644)
        put(self.files, "data/f", "", 0o644).parent.chmod(0o777)
        proxies = {"default": {"httpProxy": "http://sam:secret@proxy.test:3128", "noProxy": ".test"}}
        put(self.files, "client/config.json", json.dumps({"proxies": proxies}), 0o644)
        owned = {"uid": 1000, "gid": 100}
        layer = tar_of(
            *(entry(name) for name in ("root", "mnt", "home")),
            entry("home/alice", **owned),
            entry("seed", **owned),
            entry("seed/f", "seeded", **owned),
            entry("observe", PROBE.read_text()),
        )
        docker = BridgedDockerd(host)
        for name, config in CONFIGS.items():
            archive = docker_archive(host.folder / f"{name}.tar", [base_layer, layer], config)
            docker("tag", docker("load", "-qi", archive).split()[-1], name)
        with host.network():
            self.taken = socket.create_server(("0.0.0.0", 8004))
        self._of_the_host = host.sh("hostname; readlink /proc/self/ns/net /proc/self/ns/ipc").split()
        self.facts = cache(self._facts)

    def _command(self, who, row):
        flags = ["--rm", *shlex.split(row.flags.format(files=self.files))]
        if who == "docker":
            client = "/usr/bin/docker", "run", "--cgroup-parent=/"
            return *client, *flags, row.image, *shlex.split(row.command)
        return "gpuexec", "run", *flags, self.host.folder / f"{row.image}.tar", *shlex.split(row.command)

    def _open_ports(self):
        for port in (8001, 8002, 8003):
            with (
                suppress(OSError),
                self.host.network(),
                socket.create_connection(("127.0.0.1", port), 30) as to,
            ):
                to.sendall(b"GET /f HTTP/1.0\r\n\r\n")
                yield f"port.{port}={to.makefile().read().split()[-1].replace('seeded', 'open')}"

    def _facts(self, who, name):
        row, host = ROWS[name], self.user if who == "user" else self.host
        self.host.configure(WAYS[who].config if who in WAYS else "")
        env = {"PASSED": "on"} | ({"DOCKER_CONFIG": f"{self.files}/client"} if "proxies" in name else {})
        process, lines = host.spawn(*self._command(who, row), env=env, stdin=subprocess.PIPE), []
        if "ready" in row.command and process.stdout.readline() == "ready\n":
            lines += ["ready=yes", *self._open_ports()]
            if row.signal:
                [pid] = re.findall(r"NSpid:.*\s(\d+)", Path(f"/proc/{process.pid}/status").read_text())
                self.host.sh(f"kill -{row.signal} {pid}")
        output, errors = process.communicate("typed\n", timeout=120)
        lines += (*output.splitlines(), *re.findall(r"(?m)^output\.errors=", errors))
        facts = dict(line.partition("=")[::2] for line in lines if "=" in line)
        if "output.errors" in facts:
            facts["output.errors"] = "on stdout" if facts["output.errors"] else "on stderr"
        return self._in_common_terms(facts) | {"exit": str(process.returncode)}

    def _in_common_terms(self, facts):
        """Replaces what is new in every run by what it stands for, and spells the capabilities out."""
        for fact, value in list(facts.items()):
            if fact.startswith("capabilities."):
                del facts[fact]
                held = (name for bit, name in enumerate(CAPABILITIES) if int(value, 16) >> bit & 1)
                facts |= {f"cap.{name}.{fact[-3:].lower()}": "yes" for name in held}
            elif value in self._of_the_host:
                facts[fact] = "the host's"
            elif fact.startswith("namespace."):
                facts[fact] = "its own"
            elif re.fullmatch("[0-9a-f]{12}", value):
                facts[fact] = "its id"
            elif fact.startswith("env.") and not value:
                facts[fact] = "empty"
        return facts

    def differences(self, who, name):
        return differences.between(self.facts("docker", name), self.facts(who, name))


@pytest.fixture(scope="module")
def site(boot_for_module, base_layer):
    # The machine's own soft limits must not decide what differs.
    with ExitStack() as stack:
        for limit, soft in ((resource.RLIMIT_MEMLOCK, 65536), (resource.RLIMIT_NOFILE, None)):
            stack.callback(resource.setrlimit, limit, before := resource.getrlimit(limit))
            resource.setrlimit(limit, (soft or before[1], before[1]))
        site = Site(boot_for_module(), base_layer)
        stack.enter_context(site.taken)
        yield site


@pytest.mark.parametrize(("who", "name"), [(who, name) for who in WAYS for name in WAYS[who].rows])
def test_each_difference_is_on_the_page(site, who, name):
    listed = differences.listed_under(WAYS["root"].heading) + differences.listed_under(WAYS[who].heading)
    found = site.differences(who, name)
    assert [each for each in found if not any(row.covers(each) for row in listed)] == []


def test_the_probe_sees_something(site):
    assert len(site.facts("docker", "no flags")) > 100
    assert site.facts("docker", "a port under its own number") == {
        "ready": "yes",
        "port.8001": "open",
        "exit": "0",
    }


@pytest.mark.parametrize("who", WAYS)
def test_the_page_lists_no_difference_that_is_gone(site, who):
    found = {each for name in WAYS[who].rows for each in site.differences(who, name)}
    listed = differences.listed_under(WAYS[who].heading)
    assert listed and [row for row in listed if not any(map(row.covers, found))] == []
