import json
import re
import tomllib
from pathlib import Path

from jsonschema import Draft202012Validator
from support import assert_refused
from support.images import put

DOCS = Path(__file__).parents[2] / "docs"


def test_show_says_where_each_value_came_from(host, folder):
    config = put(
        folder, "mine.toml", '[gpu.health]\nquarantine = "no"\n[images.registries."a.b"]\nplain_http = true'
    )
    shown = json.loads(
        host.output("gpuexec", "config", "show", "--json", env={"GPUEXEC_CONFIG": str(config)})
    )
    assert shown["gpu.health.quarantine"] == {"value": False, "source": f"{config} (GPUEXEC_CONFIG)"}
    assert shown['images.registries."a.b".plain_http']["value"] is True
    assert shown["gpu.nvml_timeout"] == {"value": 30, "source": "default"}
    assert re.search(r"gpu.leasable +default +\"all\"", host.output("gpuexec", "config", "show"))


def test_check_and_schema(host, folder):
    assert "valid" in host.output("gpuexec", "config", "check", *(DOCS.parent / "configs").glob("*.toml"))
    bad = put(folder, "bad.yaml", "policy:\n  host_path: [/data]")
    assert_refused(
        host.gpuexec("config", "check", bad),
        f"{bad}: `policy.host_path`",
        "did you mean `policy.host_paths`",
        code=2,
    )
    for flags, pattern in (((), "*.toml"), (("--job",), "jobs/*.toml")):
        validator = Draft202012Validator(json.loads(host.output("gpuexec", "config", "schema", *flags)))
        assert all(
            validator.is_valid(tomllib.loads(path.read_text()))
            for path in (DOCS.parent / "configs").glob(pattern)
        )
        assert not validator.is_valid({"unknown": 1}) and not validator.is_valid({"version": []})


def test_a_dry_run_says_who_asks_for_what_and_runs_nothing(host, rootfs, folder):
    result = host.run(
        rootfs,
        "touch /out/ran",
        "--dry-run",
        "--gpus",
        "1",
        "-m",
        "1g",
        "-v",
        f"{folder}:/out",
        "-e",
        "TOKEN=hunter2",
    )
    for pattern in (
        r"gpu +device +/dev/nvidia0 \(195:0\)",
        "gpu +mount +/usr/local/nvidia <-",
        "filesystem +mount +/out",
        "resources +limit +memory = 1",
        "security +secure +seccomp = default",
    ):
        assert re.search(pattern, result.stdout), result.stdout
    assert result.returncode == 0 and "hunter2" not in result.stdout and not (folder / "ran").exists()


def test_the_documented_isolator_loads_through_its_entry_point(host, rootfs, folder):
    put(
        folder,
        "datasets_isolator.py",
        re.search(r"```python\n(.*?)```", (DOCS / "isolators.md").read_text(), re.DOTALL)[1],
    )
    put(folder, "sets/imagenet/labels", "cat\n")
    host.configure(f'[isolators.datasets]\nroot = "{folder}/sets"')
    env = {"PYTHONPATH": str(folder)}
    assert_refused(host.run(rootfs, ":", env=env), "no installed package provides")
    put(
        folder,
        "datasets-1.dist-info/entry_points.txt",
        "[gpuexec.isolators]\ndatasets = datasets_isolator:Datasets",
    )
    put(folder, "datasets-1.dist-info/METADATA", "Name: datasets\nVersion: 1")
    assert host.says(rootfs, "cat /dataset/labels", "-e", "DATASET=imagenet", env=env) == ["cat"]
    assert_refused(host.run(rootfs, ":", "-e", "DATASET=../etc", env=env), "no dataset")


def test_the_shipped_profiles_pass_doctor_together(boot):
    host = boot(layout="operator")
    for number, name in enumerate(("hardened", "training", "driver-container", "engines", "roles")):
        put(
            host.path("/etc/gpuexec"),
            f"config.d/{number}.toml",
            (DOCS.parent / f"configs/{name}.toml").read_text(),
        )
    assert "a container starts" in host.output("gpuexec", "doctor")
    put(host.path("/etc/gpuexec"), "config.d/9.toml", 'roles.ml.resources.pids = "many"')
    assert re.search(r"fault +config +/etc/gpuexec/config.d/9.toml, role ml", host.gpuexec("doctor").stdout)


def test_a_config_yaml_is_in_force_and_is_a_fault_beside_a_config_toml(boot, rootfs):
    host = boot()
    put(host.path("/etc/gpuexec"), "config.yaml", "resources: {rlimits: {nofile: 321}}")
    assert host.says(rootfs, "ulimit -n") == ["321"]
    assert host.output("gpuexec", "config", "check") == "/etc/gpuexec/config.yaml: valid\n"
    host.configure("")
    assert_refused(host.gpuexec("config", "check"), "more than one main config file", code=2)
    assert re.search("fault +config +there is more than one", host.gpuexec("doctor").stdout)


def test_an_rlimit_of_the_configs_that_cannot_be_set_is_a_warning(host, rootfs):
    host.configure('resources.rlimits.nofile = "unlimited"')
    result = host.run(rootfs, "echo ran")
    assert result.stdout == "ran\n" and "warning: the rlimit nofile cannot be raised" in result.stderr
    assert re.search("warning +launch +tasks get the rlimit nofile", host.output("gpuexec", "doctor"))


def test_a_diffs_mounts_and_capabilities_are_those_of_a_launch(host, rootfs, folder):
    text = f'filesystem = {{volumes = ["{folder}:/data:ro"], tmpfs = ["/tmp:size=1m"]}}\nsecurity.capabilities = ["...", "SYS_NICE"]'
    config, job = put(folder, "new.toml", text), put(folder, "job.toml", f'image = "{rootfs}"\ncommand = ":"')
    added = host.json("config", "diff", "/dev/null", config, job)["added"]
    launch = host.output("gpuexec", "run", "--dry-run", "--config", config, job)
    assert len(added) == 3 and all(fact["detail"] in launch for fact in added)


def test_no_password_is_shown(host, folder):
    job, empty = put(folder, "job.toml", 'command = "true"'), put(folder, "empty.toml", "")
    for proxy, shown in (
        ("http://sam:open-sesame@proxy.test:3128", "http://sam:***@proxy.test:3128"),
        ("sam:open@/sesame@proxy.test", "sam:***@proxy.test"),
        ("https://sesame@proxy.test", "https://***@proxy.test"),
    ):
        config = put(
            folder, "c.toml", f'images.proxy = "{proxy}"\nsubmit.master = "zk://sam:sesame@zk.test/m"'
        )
        for words in ("--config", config, "show"), ("diff", empty, config, job, "--json"):
            said = host.output("gpuexec", "config", *words)
            assert shown in said and "zk://sam:***@zk.test/m" in said and "sesame" not in said
