"""Which of the real routers a task gets, and what `doctor` says of that."""

import shutil

import pytest
from support import assert_refused, need, routers

from executor.launch.routers.contract import Wiring
from executor.launch.routers.pasta import Pasta
from executor.launch.routers.subnet import Subnet
from isolators.edits import Forward


@pytest.fixture
def host(boot):
    need(shutil.which("slirp4netns"), "slirp4netns")
    return boot()


def chosen(host, rootfs, *flags):
    """The router that a task gets, and the task's warnings."""
    task = host.start(rootfs, *flags)
    [name] = routers.running(host).values()
    warnings = task.communicate("\n")[1]
    assert task.returncode == 0, warnings
    return name, warnings


def finding(host):
    [found] = [each for each in host.json("doctor")["findings"] if each["check"] == "network"]
    return found["status"], found["detail"]


def test_pasta_comes_first_unless_it_cannot_publish_the_ports(host, rootfs):
    routers.install_pasta(host)
    twice = "-p", "127.0.0.1:8000:80", "-p", "127.0.0.2:8000:81"
    assert chosen(host, rootfs, "-p", "8000:80") == ("pasta", "")
    assert chosen(host, rootfs, *twice) == ("slirp4netns", "")
    assert finding(host) == ("ok", "a private network uses pasta, or else slirp4netns")
    routers.remove(host, "slirp4netns")
    assert_refused(host.run(rootfs, ":", *twice), "one port on two addresses", "apt-get install slirp4netns")


def test_debian_12s_pasta_is_passed_over(host, rootfs):
    pasta = routers.install_pasta(host, "bookworm")
    host.output(pasta, "--version")
    assert chosen(host, rootfs, "-p", "8000:80") == ("slirp4netns", "")
    assert f"uses slirp4netns; {pasta} is too old" in finding(host)[1]


def test_a_pasta_that_cannot_start_gives_way_with_a_warning(host, rootfs):
    pasta = routers.install_pasta(host)
    # pasta finds that it cannot enter the task's network only after it has opened the ports.
    pasta.write_text(pasta.read_text().replace("exec ", "exec setpriv --bounding-set=-sys_admin "))
    name, warnings = chosen(host, rootfs, "-p", "8000:80")
    assert name == "slirp4netns" and "pasta did not start: " in warnings and "not permitted" in warnings
    routers.remove(host, "slirp4netns")
    assert_refused(host.run(rootfs, ":", "-p", "8000:80"), "pasta did not start: ", "--network host")
    assert not routers.running(host)


def test_a_host_with_no_router_refuses_before_the_wait_for_a_gpu(host, rootfs):
    routers.remove(host, "pasta"), routers.remove(host, "slirp4netns")
    holder = host.start(rootfs, "--gpus=all")
    refused = host.run(rootfs, ":", "--gpus=1", "--wait=1h", "-p", "80")
    assert_refused(refused, "needs a router", "apt-get install passt slirp4netns")
    holder.communicate("\n")
    assert finding(host)[0] == "warning"
    host.configure('filesystem.network = "private"')
    assert finding(host)[0] == "fault"


def test_pasta_publishes_a_low_port_only_for_a_trusted_task(host):
    pasta, low = Pasta(str(routers.install_pasta(host))), (Forward("0.0.0.0", 80, 80),)
    assert pasta.objection(Wiring(Subnet("192.0.2"), low, is_trusted=True)) is None
    assert "root's ports" in pasta.objection(Wiring(Subnet("192.0.2"), low, is_trusted=False))


def test_only_pasta_limits_the_tasks_send_buffer_and_the_hosts_is_left_alone(host, rootfs):
    script = "cut -f3 /proc/sys/net/ipv4/tcp_wmem"
    routers.install_pasta(host)
    usual = host.sh(script).split()
    assert host.says(rootfs, script, "--network=private") == [str(512 << 10)] != usual
    routers.remove(host, "pasta")
    assert host.says(rootfs, script, "--network=private") == usual == host.sh(script).split()
