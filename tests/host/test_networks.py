"""A network of the task's own, and the ports that lead into it, with the real slirp4netns."""

import shutil
import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from support import assert_refused, eventually, need
from support.images import docker_archive

SERVE = "mkdir /tmp/www; echo {} > /tmp/www/index.html; httpd -h /tmp/www -p {}"


@pytest.fixture(autouse=True)
def _router():
    need(shutil.which("slirp4netns"), "slirp4netns")


def page(host, port, address="127.0.0.1"):
    """None if nothing listens there."""
    with host.network():
        try:
            connection = socket.create_connection((address, port), 30)
        except ConnectionRefusedError:
            return None
    # The router takes a connection before it knows whether the task will.
    with connection, suppress(ConnectionError, IndexError):
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        return connection.makefile().read().split()[-1]
    return None


def test_two_tasks_listen_on_one_port(host, rootfs, runtime):
    one = host.start(rootfs, "-p", "8081:80", "-u", "alice", before=SERVE.format("one", 80))
    two = host.start(rootfs, "-p", "127.0.0.2:8082:80", "--name=two", before=SERVE.format("two", 80))
    assert [page(host, 8081), page(host, 8082, "127.0.0.2"), page(host, 8082), page(host, 80)] == [
        "one",
        "two",
        None,
        None,
    ]
    eventually(lambda: "127.0.0.2:8082->80/tcp" in host.output("gpuexec", "ps", "two"))
    assert_refused(host.run(rootfs, ":", "-p", "8081:1"), "cannot publish 0.0.0.0:8081/tcp", "in use")
    one.communicate("\n"), two.communicate("\n")
    assert page(host, 8081) is None


def test_only_the_published_port_is_open_and_any_user_may_have_a_low_one(host, rootfs, runtime):
    before = f"{SERVE.format('served', 80)}; httpd -h /tmp/www -p 5678; httpd -h /tmp/www -p 127.0.0.1:81"
    task = host.start(rootfs, "-p", "80:80", "-p", "81:81", "-u", "alice", before=before)
    assert [page(host, 80), page(host, 5678), page(host, 81)] == ["served", None, None]
    task.communicate("\n")


def test_the_hosts_network_is_had_by_asking_unless_the_operator_says_otherwise(host, rootfs, folder):
    script, hosts = "readlink /proc/self/ns/net", host.sh("readlink /proc/self/ns/net").split()
    (job := folder / "job.toml").write_text('publish = ["8000:8000"]')
    assert host.says(rootfs, script, "-p", "8000:8000", "--network", "host") == hosts
    assert host.says(rootfs, script, job, "--network", "host") == hosts != host.says(rootfs, script, job)
    host.configure('filesystem.network = "private"')
    assert host.says(None, script, "-p", "8000:8000", "--network", "host") != hosts
    host.configure('filesystem.network = "none"')
    assert_refused(host.run(rootfs, ":", "-p", "8000:8000"), "filesystem.network")


def test_a_taken_port_is_refused_before_the_wait_for_a_gpu_and_a_waiting_task_keeps_its_own(host, rootfs):
    holder = host.start(rootfs, "--gpus=all", "-p", "8000:8000")
    queued = "--gpus=1", "--wait=1h"
    assert_refused(host.run(rootfs, ":", *queued, "-p", "8000:8000"), "cannot publish 0.0.0.0:8000/tcp")
    waiter = host.spawn("gpuexec", "run", *queued, "-p", "8001:80", rootfs, "echo", "ran")
    assert "waiting" in waiter.stderr.readline()
    assert_refused(host.run(rootfs, ":", "-p", "8001:80"), "cannot publish 0.0.0.0:8001/tcp")
    holder.communicate("\n")
    assert waiter.communicate()[0] == "ran\n"


@pytest.mark.parametrize("uid", [0, 4000])
def test_a_burst_of_connections_waits_for_the_router_and_is_not_dropped(boot, base_layer, folder, uid):
    host, image = boot(), docker_archive(folder / "image.tar", [base_layer])
    task = (host.as_user(uid) if uid else host).start(image, "-p", "8000:8000")
    [router] = [pid for pid, line in host.processes().items() if "slirp4netns" in line]
    host.sh(f"kill -STOP {router}")
    with host.network(), ExitStack() as connections:
        peers = [
            connections.enter_context(socket.create_connection(("127.0.0.1", 8000), 20)) for _ in range(100)
        ]
        assert {each.getpeername() for each in peers} == {("127.0.0.1", 8000)}
    task.communicate("\n")


def test_the_tasks_own_range_hides_no_machine(boot, rootfs):
    host, machines = boot(), ["10.0.2.50", "10.0.2.3", "198.51.100.50"]
    host.sh("; ".join(f"busybox ip addr add {address}/24 dev lo" for address in machines))
    with host.network():
        server = socket.create_server(("0.0.0.0", 9000))
    script = f"hostname -i; for to in {' '.join(machines)}; do nc -w 5 $to 9000 -e true; echo $?; done"
    with server:
        assert host.says(rootfs, script, "--network=private") == ["203.0.113.100", "0", "0", "0"]


def test_the_way_out_reaches_the_hosts_addresses_and_resolver_but_not_its_loopback(boot, rootfs):
    host = boot()
    host.sh("""busybox ip addr add 192.0.2.1/24 dev lo
        printf 'search example.test\\nnameserver 127.0.0.53\\n' > /etc/resolv.conf""")
    with host.network():
        server, resolver = socket.create_server(("0.0.0.0", 9000)), socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.53", 53))
    resolver.settimeout(60)

    def answer():
        question, asker = resolver.recvfrom(512)
        resolver.sendto(question.upper(), asker)

    script = """cat /etc/resolv.conf; hostname -i; for to in 192.0.2.1 198.51.100.2; do nc -w 5 $to 9000 -e true && echo open || echo closed; done
        exec 3<>/dev/udp/198.51.100.3/53; echo asked >&3; head -c 6 <&3"""
    with server, resolver:
        threading.Thread(target=answer, daemon=True).start()
        said = host.output("gpuexec", "run", "--net=bridge", rootfs, "bash", "-c", script).splitlines()
    assert said == [
        "search example.test",
        "nameserver 198.51.100.3",
        "198.51.100.100",
        "open",
        "closed",
        "ASKED",
    ]


def test_exposed_and_named_ports_get_free_numbers_and_checks_go_inside(host, base_layer, folder):
    image = docker_archive(folder / "image.tar", [base_layer], {"ExposedPorts": {"81/tcp": {}, "53/udp": {}}})
    (job := folder / "job.toml").write_text(
        'ports = ["http", "plain"]\npublish = ["http:80"]\nhealth_check = {port = "http", http = "/", interval = 0.1}'
    )
    before = f"{SERVE.format('$PORT_HTTP', 80)}; for p in 81 $PORT_PLAIN; do httpd -h /tmp/www -p $p; done"
    task = host.start(image, job, "-P", before=before)
    [entry] = eventually(lambda: [each for each in host.json("ps") if each["health"] == "healthy"])
    outer = {
        text.partition("->")[2]: int(text.partition("->")[0].partition(":")[2]) for text in entry["published"]
    }
    assert outer["80/tcp"] == entry["ports"]["http"] and "53/udp" in outer
    assert {page(host, port) for port in (outer["80/tcp"], outer["81/tcp"], entry["ports"]["plain"])} == {
        "80"
    }
    task.communicate("\n")


@pytest.mark.parametrize("victim", ["slirp4netns", "gpuexec run"])
def test_neither_a_task_nor_its_router_outlives_the_other(host, rootfs, victim):
    task = host.start(rootfs, "-p", "8083:80")
    host.sh(f"kill -9 {min(pid for pid, line in host.processes().items() if victim in line)}")
    assert task.wait() == (125 if victim == "slirp4netns" else -9)
    assert victim != "slirp4netns" or "lost its network" in task.stderr.read()
    eventually(lambda: not any("slirp4netns" in line for line in host.processes().values()))


@pytest.mark.parametrize(("program", "flags"), [("crun", ["-u", "alice"]), ("runc", [])])
def test_without_root(boot, base_layer, folder, program, flags):
    (host := boot()).configure(f'runtime.program = "{program}"')
    user, image = host.as_user(4000), docker_archive(folder / "image.tar", [base_layer])
    task = user.start(image, "-p", "8080:80", *flags, before=SERVE.format("own", 80))
    assert page(host, 8080) == "own"
    assert_refused(user.run(image, ":", "-p", "81:80"), "from 1024 up")
    task.communicate("\n")
    assert page(host, 8080) is None


def test_ports_that_the_hosts_network_makes_needless_get_one_warning(host, rootfs, folder):
    (job := folder / "job.toml").write_text('publish = ["8000:8000"]')
    for words, warnings in ((), 0), ((job,), 1), (("-p=80",), 1), (("-P",), 1), ((job, "-p=80"), 1):
        assert (
            host.run(rootfs, ":", *words, "--network=host").stderr.count("no port is published") == warnings
        )


def test_a_host_port_that_is_given_twice_is_the_jobs_own_fault(host, rootfs):
    assert_refused(host.run(rootfs, ":", "-p", "8085:80", "-p", "8085:81"), "8085 is published twice", code=2)
