"""`gpuexec cdi`, against the published schema and a real Podman."""

import json
import subprocess

import pytest
import yaml
from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7
from support import DRIVER, LIB64, assert_refused, eventually, need
from support.engines import LAB, RECIPES, SHUFFLED, holders, podman
from support.images import put

from executor.simulator.scenario import uuid_of

SEES = "echo /dev/nvidia? $(env -i /bin/probe load libcuda.so.1) $(probe cuda)"


def boot_service(host):
    lines = (RECIPES / "gpuexec-boot.service").read_text().splitlines()
    return host.sh("\n".join(line.partition("=")[2] for line in lines if line.startswith("ExecStart=")))


def cdi_findings(host):
    return [finding for finding in host.json("doctor")["findings"] if finding["check"] == "cdi"]


def test_the_spec_is_valid_against_the_published_schema(boot):
    need((LAB / "cdi/schema.json").exists(), "the CDI schema")
    schema, definitions = (json.loads((LAB / f"cdi/{name}.json").read_text()) for name in ("schema", "defs"))
    registry = Registry().with_resource("defs.json", DRAFT7.create_resource(definitions))
    # Older editions check a device's edits, but not those that all devices share.
    schema["properties"].setdefault("containerEdits", {"$ref": "defs.json#/definitions/containerEdits"})
    validator, host = Draft7Validator(schema, registry=registry), boot(gpus=[{}, {"mig_instances": 2}])
    validator.validate(spec := json.loads(host.output("gpuexec", "cdi")))
    names = [device["name"] for device in spec["devices"]]
    assert [name for name in names if "-" not in name] == ["0", "1:0", "1:1", "all"]
    host.output("gpuexec", "cdi", "-o", "spec.yaml")
    assert yaml.safe_load((host.folder / "spec.yaml").read_text()) == spec
    assert [finding["detail"] for finding in cdi_findings(host)] == [f"{host.folder}/spec.yaml is current"]
    assert_refused(host.gpuexec("cdi", "-o", "spec.txt"), "End its name in .json or .yaml", code=2)
    spec["containerEdits"]["deviceNodes"][0]["major"] = "195"
    assert not validator.is_valid(spec)


def test_doctor_reports_a_spec_that_is_cut_short_but_not_one_that_another_vendor_has_replaced(boot):
    (host := boot()).output("gpuexec", "cdi", "-o", "spec.json")
    spec = host.folder / "spec.json"
    for keep in (-10, 100, 0):
        spec.write_bytes(spec.read_bytes()[:keep])
        [finding] = cdi_findings(host)
        assert (finding["status"], finding["detail"]) == ("fault", f"{spec} is damaged")
        host.sh(finding["remedy"].split("`")[1])
        assert [finding["status"] for finding in cdi_findings(host)] == ["ok"]
    spec.write_text('{"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu"}')
    assert cdi_findings(host) == []


@pytest.fixture
def run_in_podman(boot, own_rootfs):
    host = boot(gpus=SHUFFLED)
    boot_service(host)

    def command(script, *names):
        devices = (f"--device=nvidia.com/gpu={name}" for name in names)
        return [*podman(host), "-i", *devices, "--rootfs", own_rootfs, "/bin/sh", "-c", script]

    return host, command


def test_podman_runs_a_gpu_container_under_a_lease(run_in_podman, rootfs):
    host, command = run_in_podman
    script = f"{SEES} $(nvidia-smi -L | grep -o 'GPU-[0-9a-f-]*'); read _"
    container = host.spawn(*command(script, "1", uuid_of(2)), stdin=subprocess.PIPE)
    assert (container.stdout.readline() or container.stderr.read()) == (
        f"/dev/nvidia0 /dev/nvidia1 {LIB64}/libcuda.so.1 {DRIVER} error=0 devices=2 {uuid_of(1)} {uuid_of(2)}\n"
    )
    assert_refused(host.run(rootfs, ":", "--gpus", "device=1"), "held by the container")
    assert "held by the container" in host.call(*command(":", "all")).stderr
    container.communicate("\n")
    eventually(lambda: not list(host.path("/var/lib/gpuexec/leases").iterdir()), "the lease to end")
    assert holders(host) == [None] * 3


@pytest.mark.slow
def test_a_stale_spec_is_noticed_and_keeps_its_volume(run_in_podman):
    host, command = run_in_podman
    put(host.path("/etc/cdi"), "other.json", '{"cdiVersion": "0.5.0", "kind": "a.example/b"}')
    assert [finding["status"] for finding in cdi_findings(host)] == ["ok"]
    assert [finding["status"] for finding in cdi_findings(host.as_user(4321))] == ["warning"]
    host.path("/etc/cdi/other.json").unlink()
    for change, phrase in (
        ("gpuexec-sim reload --uvm-major 507", "device numbers have changed"),
        (
            "gpuexec-sim upgrade 570.86.10; gpuexec-sim reload",
            f"for driver {DRIVER}, and 570.86.10 is loaded",
        ),
    ):
        host.sh(change)
        [finding] = cdi_findings(host)
        assert finding["status"] == "fault" and phrase in finding["detail"]
        assert "the CDI spec is stale" in host.call(*command(SEES, "0")).stderr
    assert host.output("gpuexec", "driver", "gc") == ""
    host.sh(finding["remedy"].split("`")[1])
    assert DRIVER in host.output("gpuexec", "driver", "gc")
    assert (
        host.output(*command(SEES, "0")) == f"/dev/nvidia2 {LIB64}/libcuda.so.1 570.86.10 error=0 devices=1\n"
    )
