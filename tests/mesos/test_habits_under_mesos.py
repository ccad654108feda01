"""Docker's flags in a job that comes through Mesos: what is offered, and what the operator allows."""

from support import eventually
from support.cluster import MASTER


def test_cp_through_an_agent_stops_following_links_that_fan_out(cluster, folder):
    script = """mkdir -p d/0; echo one > d/0/f
        for i in $(seq 12); do mkdir d/$i; ln -s ../$((i-1)) d/$i/a; ln -s ../$((i-1)) d/$i/b; done
        for i in $(seq 20); do mkdir -p alike/$i; echo $((i % 10)) > alike/$i/f; done; ln -s 1 alike/latest"""
    host = cluster.host
    job = host.output("gpuexec", "submit", "--master", MASTER, "-d", "--", "sh", "-c", script).strip()
    eventually(
        lambda: "finished" in host.output("gpuexec", "attach", job) + host.output("gpuexec", "ps", job)
    )
    result = host.gpuexec("cp", f"{job}:d", folder / "d")
    assert result.returncode == 0 and "looks like a link" in result.stderr, result.stderr
    assert (folder / "d/0/f").read_text() == "one\n" and len(list((folder / "d").rglob("f"))) < 40
    result = host.gpuexec("cp", f"{job}:alike", folder / "alike")
    assert (result.stderr, len(list((folder / "alike").rglob("f")))) == ("", 21)
