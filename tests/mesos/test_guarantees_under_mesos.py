"""Secrets and limits, as a framework meets them."""

import re

import pytest
from support.host import STATE

SECRET = "QWERTYUIOPASDFGHJKLZXCVBNM" * 50
SERVE = 'printf "bad%075d$TOKEN" 0 >index.html; exec httpd -f -p 31990'


@pytest.mark.parametrize(
    "job",
    [
        {"command": 'echo "bad $TOKEN" >&2; echo 000 >&2; exit 3'},
        {"command": 'printf "$TOKEN%0998d" 0 >&2; exit 3'},
        {"command": 'echo "$TOKEN" | fold -w 3 >&2; echo 000 >&2; exit 3'},
        {
            "command": SERVE,
            "health_check": {"port": "31990", "http": "/", "expected_body": "ok", "delay": 1, "interval": 0.1, "grace": 0, "failures": 5},
        },
    ],
    ids=["longer-than-the-tail", "cut-by-the-tail", "wrapped", "health-check"],
)  # fmt: skip
def test_no_part_of_a_secret_reaches_a_status_or_a_log(cluster, framework, job):
    task = framework.launch(job | {"secrets": {"TOKEN": f"text:{SECRET}"}}, taskfs="driverless")
    said = task.until("TASK_FAILED").message
    assert "***" in said and "000" in said
    quoted = re.search("(?:ends:|gave)(.*?)(?:Look|Mend|$)", said, re.DOTALL)[1]
    assert "***" in quoted and not set(quoted) & set(SECRET)
    assert cluster.host.call("grep", "-rlD", "skip", "QWER", STATE).stdout == ""
    assert "QWER" not in task.read("gpuexec.log")


def test_output_counts_as_disk(cluster, framework):
    cluster.host.configure('resources.disk = "2m"\nresources.disk_interval = "100ms"')
    task = framework.launch({"command": "head -c 3000000 /dev/zero; sleep 60"})
    assert task.until("TASK_FAILED").reason == "REASON_CONTAINER_LIMITATION_DISK"


@pytest.mark.parametrize("tmpfs", ["/dev/shm:size=1g", "/dev/shm/:size=1m,size=0", "/dev/shm/more:size=1m"])
def test_a_tmpfs_does_not_get_round_the_shm_size(cluster, framework, tmpfs):
    cluster.host.configure('resources.shm_size = "2m"')
    assert "resources.shm_size" in framework.launch({"command": "true", "tmpfs": [tmpfs]}).until().message
