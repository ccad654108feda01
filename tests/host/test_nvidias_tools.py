"""Leases on a host that has NVIDIA's own CDI spec or hooks beside gpuexec's."""

import json

import pytest
from support import assert_refused, eventually
from support.engines import SHUFFLED, holders, podman
from support.host import BIN
from support.images import put

THEIRS = "/var/run/cdi/nvidia.yaml"
SPEC = """cdiVersion: 0.5.0
kind: nvidia.com/gpu
containerEdits: {env: [NVIDIA_VISIBLE_DEVICES=void], deviceNodes: [{path: /dev/nvidiactl}]}
devices:
  - {name: "0", containerEdits: {deviceNodes: [{path: /dev/nvidia2}]}}
"""


@pytest.fixture
def site(boot):
    host = boot(gpus=SHUFFLED)
    put(host.path("/run"), "cdi/nvidia.yaml", SPEC, 0o644)
    return host


def findings(host):
    found = host.json("doctor")["findings"]
    return [(f["status"], f["detail"]) for f in found if f["check"] == "cdi" and f["status"] != "ok"]


def test_under_the_wrapper_a_gpu_from_nvidias_spec_is_leased(site, own_rootfs, rootfs):
    wrapped = [word.replace("=runc", f"={BIN}/gpuexec-runtime") for word in podman(site)]
    script = "echo /dev/nvidia? /usr/local/*; read _"
    command = *wrapped, "-i", "--device=nvidia.com/gpu=0", "--rootfs", own_rootfs, "/bin/sh", "-c", script
    task = site.start(rootfs, "--gpus=device=0")
    assert "held by `gpuexec run`" in site.call(*command).stderr
    task.communicate("\n")
    container = site.spawn(*command, stdin=-1)
    assert (container.stdout.readline() or container.stderr.read()) == "/dev/nvidia2 /usr/local/*\n"
    assert_refused(site.run(rootfs, ":", "--gpus=device=0"), "held by the container")
    assert holders(site)[1:] == [None, None]
    container.communicate("\n")
    eventually(lambda: holders(site) == [None] * 3)


def test_doctor_fails_while_nvidias_spec_outranks_ours(site):
    [(status, detail)] = findings(site)
    assert status == "warning" and THEIRS in detail
    assert THEIRS in site.gpuexec("cdi", "-o", "/etc/cdi/gpuexec.json").stderr
    result = site.gpuexec("doctor")
    assert result.returncode and f"rm {THEIRS}" in " ".join(result.stdout.split())
    site.sh(f"rm {THEIRS}")
    assert findings(site) == []


def test_doctor_fails_where_docker_would_go_past_the_hook(site):
    site.sh(f"gpuexec gpus --install-docker-hook; rm {THEIRS}")
    put(site.path("/usr/local/bin"), "nvidia-cdi-hook", "#!/bin/sh\n")
    path = {"PATH": f"{site.folder}/bin:{site.env['PATH']}"}
    site.env = site.env | path
    for version, expected in (("29.1.5", []), ("29.2.0", ["fault"])):
        put(site.folder, "bin/dockerd", f"#!/bin/sh\necho Docker version {version}, build 1")
        assert [status for status, _ in findings(site)] == expected
    config = json.loads(site.output("gpuexec", "gpus", "--docker-config"))
    put(site.path("/etc"), "docker/daemon.json", json.dumps(config))
    assert findings(site) == []
    put(site.path("/usr/bin"), "nvidia-container-runtime-hook", "#!/bin/sh\n")
    [(status, detail)] = findings(site)
    assert status == "fault" and "takes no lease" in detail
