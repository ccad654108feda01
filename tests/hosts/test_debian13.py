"""What a new user does first, on Debian 13."""


def test_it_is_debian_13_under_systemd_on_cgroup_v2(new_debian13):
    script = "cut -d. -f1 /etc/debian_version; cat /proc/1/comm; stat -fc %T /sys/fs/cgroup; systemd-run -qP echo ran"
    assert new_debian13.sh(script).split() == ["13", "systemd", "cgroup2fs", "ran"]


def test_the_demo(debian13):
    assert "GPU 0: Simulated A100" in debian13.sh("/srv/gpuexec/scripts/demo")
