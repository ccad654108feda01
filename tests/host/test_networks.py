"""A network of the task's own, and the ports that lead into it, with each of the real routers."""

import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from support import assert_refused, eventually, routers
from support.images import docker_archive, entry, tar_of
from support.team import Team

SERVE = "mkdir /tmp/www; echo {} > /tmp/www/index.html; httpd -h /tmp/www -p {}"


ELSEWHERE = "192.0.2.1"


@pytest.fixture(scope="module", params=routers.NAMES)
def router(request):
    return request.param


@pytest.fixture(scope="module")
def _shared_host(boot_for_module, router):
    (host := routers.with_only(router, boot_for_module())).sh(f"busybox ip addr add {ELSEWHERE}/32 dev lo")
    return host


@pytest.fixture
def new_host(boot, router):
    return routers.with_only(router, boot())


@pytest.fixture(params=[0, 4000], ids=["root", "rootless"])
def caller(request, new_host):
    """A host of the test's own, as root and as another user."""
    return new_host.as_user(request.param) if request.param else new_host


@pytest.fixture(scope="module")
def datagrams(workspace):
    source, program = Path(routers.__file__).with_name("datagrams.c"), workspace / "datagrams"
    subprocess.run(["gcc", "-static", source, "-o", program], check=True)
    return program


@pytest.fixture
def image(base_layer, datagrams, folder):
    layer = tar_of(entry("bin/datagrams", datagrams.read_bytes(), mode=0o755))
    return docker_archive(folder / "image.tar", [base_layer, layer])


def echo(host, port, address="127.0.0.1"):
    """Whether a datagram to that port comes back. The host's kernel refuses one that no socket takes."""
    with host.network(), socket.socket(type=socket.SOCK_DGRAM) as asker:
        asker.settimeout(30), asker.connect((address, port)), asker.send(b"there?")
        with suppress(ConnectionRefusedError):
            return asker.recv(16) == b"there?"
    return False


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


def test_each_port_is_open_only_for_its_protocol_and_on_its_address(new_host, caller, image, router):
    new_host.sh(f"busybox ip addr add {ELSEWHERE}/32 dev lo")
    before = f"{SERVE.format('served', 80)}; httpd -h /tmp/www -p 5000; httpd -h /tmp/www -p 127.0.0.1:81"
    before += "; datagrams echo 53; datagrams echo 54; datagrams echo 5000"
    ports = "8080:80", f"{ELSEWHERE}:8081:80", "8082:81", "5353:53/udp", f"{ELSEWHERE}:5354:54/udp"
    task = caller.start(image, *(f"--publish={port}" for port in ports), "-u", "alice", before=before)
    tried = [
        (port, at) for port in (53, 80, 5000, 5353, 5354, 8080, 8081, 8082) for at in ("127.0.0.1", ELSEWHERE)
    ]
    assert {each for each in tried if page(new_host, *each)} == {
        (8080, "127.0.0.1"),
        (8080, ELSEWHERE),
        (8081, ELSEWHERE),
    }
    answering = {(5353, "127.0.0.1"), (5353, ELSEWHERE), (5354, ELSEWHERE)}
    # slirp4netns takes an answer to the host's loopback for a new datagram, and drops it.
    unanswered = {(5353, "127.0.0.1")} if router == "slirp4netns" else set()
    assert {each for each in set(tried) - unanswered if echo(new_host, *each)} == answering - unanswered
    task.communicate("\n")


def test_with_no_port_published_the_router_listens_nowhere(new_host, caller, image):
    with new_host.network():
        server = socket.create_server(("0.0.0.0", 9000))
    before = f"{SERVE.format('served', 5000)}; datagrams echo 5000"
    # pasta can look for listening ports once a second, on both sides, and forward those.
    task = caller.start(
        image, "--network=private", before=f"{before}; sleep 2.5; netstat -ltn | grep -c LISTEN"
    )
    with server:
        assert (task.lines, page(new_host, 5000), echo(new_host, 5000)) == (["1"], None, False)
    task.communicate("\n")


def test_root_may_publish_a_low_port_for_datagrams(host, image):
    task = host.start(image, "-p", "53:53/udp", before="datagrams echo 53")
    assert echo(host, 53, ELSEWHERE)
    task.communicate("\n")


def test_the_most_ports_that_a_task_may_have(host, image):
    task = host.start(image, "-p", "10000-11023:20000-21023", before=SERVE.format("last", 21023))
    assert page(host, 11023) == "last"
    task.communicate("\n")


def test_a_long_stream_arrives_whole_in_each_direction(new_host, caller, image):
    new_host.sh(f"busybox ip addr add {ELSEWHERE}/32 dev lo")
    size, before = 200 << 20, "mkdir /tmp/www; truncate -s 200M /tmp/www/big; httpd -h /tmp/www -p 80"
    task = caller.start(image, "-p", "8080:80", "-p", "8081:81", before=before, after="nc -l -p 81 | wc -c")
    for address in ("127.0.0.1", ELSEWHERE):
        assert new_host.sh(f"busybox wget -qO- http://{address}:8080/big | wc -c") == f"{size}\n"
    new_host.sh(f"head -c {size} /dev/zero | busybox nc {ELSEWHERE} 8081")
    assert task.communicate()[0] == f"{size}\n"


def test_a_client_that_has_closed_its_half_still_gets_the_answer(host, own_rootfs):
    source, program = Path(__file__).parents[1] / "bench/traffic.c", own_rootfs / "bin/traffic"
    subprocess.run(["gcc", "-static", "-w", source, "-o", program], check=True)
    # The server says that it is ready once it listens.
    task = host.start(own_rootfs, "-p", "8080:80", before="exec traffic serve 80")
    try:
        # pasta's splicing loses about one answer in fifty.
        host.sh(f"for turn in $(seq 400); do {program} send 127.0.0.1 8080 $((turn % 20 + 1)); done")
    finally:
        task.terminate(), task.wait()


def test_a_teams_job_cannot_send_from_a_port_that_only_root_may_use(new_host, own_rootfs, datagrams):
    new_host.sh(f"busybox ip addr add {ELSEWHERE}/32 dev lo; cp {datagrams} {own_rootfs}/bin")
    with new_host.network():
        server, listener = socket.socket(type=socket.SOCK_DGRAM), socket.create_server((ELSEWHERE, 2049))
        server.bind((ELSEWHERE, 2049)), server.settimeout(60), listener.settimeout(60)
    team, heard = Team(new_host, own_rootfs), {}
    script = f"datagrams from 700 7000 {ELSEWHERE} 2049; datagrams connect 701 {ELSEWHERE} 2049; sleep 600"
    team.detach(team.ann, "sender", script, "-p", "8000:80")
    with server, listener:
        # The datagram from the low port is sent first, and may be dropped.
        while b"7000" not in heard:
            text, (_, heard[text]) = server.recvfrom(16)
        connection, (_, heard["tcp"]) = listener.accept()
        connection.close()
    assert min(heard.values()) >= 1024, heard
    team.close()


def test_a_burst_of_connections_waits_for_the_router_and_is_not_dropped(new_host, caller, image):
    host, task = new_host, caller.start(image, "-p", "8000:8000")
    [router] = routers.running(host)
    host.sh(f"kill -STOP {router}")
    with host.network(), ExitStack() as connections:
        peers = [
            connections.enter_context(socket.create_connection(("127.0.0.1", 8000), 20)) for _ in range(300)
        ]
        assert {each.getpeername() for each in peers} == {("127.0.0.1", 8000)}
    task.communicate("\n")


def test_the_tasks_own_range_hides_no_machine(new_host, caller, image):
    host, machines = new_host, ["10.0.2.50", "10.0.2.3", "198.51.100.50"]
    host.sh("; ".join(f"busybox ip addr add {address}/24 dev lo" for address in machines))
    with host.network():
        server = socket.create_server(("0.0.0.0", 9000))
    script = f"hostname -i; for to in {' '.join(machines)}; do nc -w 5 $to 9000 -e true; echo $?; done"
    with server:
        assert caller.says(image, script, "--network=private") == ["203.0.113.100", "0", "0", "0"]


def test_the_way_out_reaches_the_hosts_addresses_and_resolver_but_not_its_loopback(new_host, caller, image):
    host = new_host
    host.sh("""busybox ip addr add 192.0.2.1/24 dev lo
        printf 'search example.test\\nnameserver ::1\\nnameserver\\t127.0.0.53 # local\\n' > /etc/resolv.conf""")
    with host.network():
        server, resolver = socket.create_server(("0.0.0.0", 9000)), socket.socket(type=socket.SOCK_DGRAM)
        resolver.bind(("127.0.0.53", 53))
    resolver.settimeout(60)

    def answer():
        question, asker = resolver.recvfrom(512)
        resolver.sendto(question.upper(), asker)

    script = """cat /etc/resolv.conf; hostname -i; for to in 192.0.2.1 198.51.100.2 198.51.100.3 127.0.0.1; do nc -w 5 $to 9000 -e true && echo open || echo closed; done
        exec 3<>/dev/udp/198.51.100.3/53; echo asked >&3; head -c 6 <&3"""
    with server, resolver:
        threading.Thread(target=answer, daemon=True).start()
        said = caller.output("gpuexec", "run", "--net=bridge", image, "bash", "-c", script).splitlines()
    assert said == [
        "search example.test",
        "nameserver 198.51.100.3",
        "198.51.100.100",
        "open",
        *["closed"] * 3,
        "ASKED",
    ]


def test_a_task_that_routes_the_loopbacks_range_outwards_does_not_reach_the_hosts(new_host, caller, image):
    new_host.sh(f"busybox ip addr add {ELSEWHERE}/32 dev lo")
    with new_host.network():
        server = socket.create_server(("0.0.0.0", 9000))
    script = f"""set -e; echo 1 > /proc/sys/net/ipv4/conf/eth0/route_localnet; ip addr del 127.0.0.1/8 dev lo
        for to in {ELSEWHERE} 127.0.0.1; do nc -w 2 $to 9000 -e true && echo open || echo closed; done"""
    with server:
        assert caller.says(image, script, "--network=private", "--privileged", "-u0") == ["open", "closed"]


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


def test_a_task_is_stopped_if_its_router_dies(new_host, caller, image, router):
    task = caller.start(image, "-p", "8083:80")
    [pid] = routers.running(new_host)
    new_host.sh(f"kill -9 {pid}")
    assert task.wait() == 125 and f"lost its network, because {router} ended" in task.stderr.read()


def kill_the_supervisor(host):
    host.sh(f"kill -9 {min(pid for pid, line in host.processes().items() if 'gpuexec run' in line)}")


@pytest.mark.parametrize("init", ["--init", "--init=false"])
def test_a_killed_supervisor_leaves_no_router_and_no_port(new_host, caller, image, init):
    before = new_host.snapshot()
    task = caller.start(image, init, "-p", "8083:80", "-p", "8083:80/udp", before=SERVE.format("up", 80))
    assert page(new_host, 8083) == "up" and routers.running(new_host)
    kill_the_supervisor(new_host)
    assert task.wait() == -9
    new_host.wait_until_like(before)
    assert (page(new_host, 8083), echo(new_host, 8083)) == (None, False)


def test_the_router_needs_no_guard_to_end_it_on_any_backend(host, rootfs, runtime):
    task = host.start(rootfs, "-p", "8083:80")
    [guard] = [pid for pid, line in host.processes().items() if "supervisor.guard" in line]
    assert routers.running(host)
    host.sh(f"kill -STOP {guard}"), kill_the_supervisor(host), task.wait()
    try:
        eventually(lambda: not routers.running(host), "the router to end")
    finally:
        host.sh(f"kill -CONT {guard}")


def test_a_signal_to_every_process_of_a_job_leaves_the_task_its_network(host, rootfs):
    task = host.start(rootfs, "-p", "8083:80", before=SERVE.format("up", 80))
    [pid] = routers.running(host)
    host.sh(f"for name in TERM INT HUP USR1 USR2; do kill -s $name {pid}; done")
    assert page(host, 8083) == "up"
    task.communicate("\n")
    assert task.returncode == 0


@pytest.mark.parametrize(("program", "flags"), [("crun", ["-u", "alice"]), ("runc", [])])
def test_without_root(new_host, image, program, flags):
    (host := new_host).configure(f'runtime.program = "{program}"')
    user = host.as_user(4000)
    task = user.start(image, "-p", "8080:80", *flags, before=SERVE.format("own", 80))
    assert page(host, 8080) == "own"
    assert_refused(user.run(image, ":", "-p", "81:80"), "from 1024 up")
    assert_refused(user.run(image, ":", "--gpus=1", "-p", "8080:80"), "cannot publish 0.0.0.0:8080/tcp")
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
