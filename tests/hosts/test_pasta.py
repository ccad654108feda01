"""Debian 13's pasta on Debian's kernel, confined by the AppArmor profile that its package installs."""

import pytest

INSTALL = """cp /srv/lab/pasta/trixie/usr/bin/pas* /usr/bin; cp -r /srv/lab/pasta/trixie/etc/apparmor.d /etc
apparmor_parser -r /etc/apparmor.d/usr.bin.pasta; chmod 666 /dev/net/tun
mkdir -p /var/tmp/www; echo served > /var/tmp/www/index.html; install -d -o 4000 /var/tmp/home-4000"""
SCRIPT = """cd /; HOME=/var/tmp/home-{uid} setpriv --reuid={uid} --regid={uid} --clear-groups \\
    gpuexec run -p 8080:80 -v /var/tmp/www:/mnt -- busybox httpd -f -h /mnt >&2 & supervisor=$!
until busybox wget -T 5 -qO- http://127.0.0.1:8080 2> /dev/null; do kill -0 $supervisor; sleep 1; done
router=$(pgrep -f '^/usr/bin/pasta'); cat /proc/$router/attr/current
kill -9 $supervisor; timeout 300 tail -f --pid=$router /dev/null"""


@pytest.mark.parametrize("uid", [0, 4000])
def test_it_serves_a_port_and_dies_with_the_supervisor(debian13_vm, uid):
    debian13_vm.sh(INSTALL)
    assert debian13_vm.sh(SCRIPT.format(uid=uid)).splitlines() == ["served", "pasta (enforce)"]
