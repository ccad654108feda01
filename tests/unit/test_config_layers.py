import itertools
import json
from pathlib import Path

import pytest
from support.images import put

from executor import config as config_module
from executor.config import Config, load_config, load_every_role
from executor.documents import convert
from executor.integrations.installation import Installation
from executor.integrations.runtime_call import RuntimeCall
from executor.job.model import Job
from executor.launch import preview
from isolators.errors import Invalid

CONFIGS = Path(__file__).parents[2] / "configs"
PROFILES = ("hardened", "training", "driver-container", "engines", "roles")


@pytest.fixture
def layers(tmp_path):
    return lambda *texts: [str(put(tmp_path, f"{n}.toml", text)) for n, text in enumerate(texts)]


def test_tables_merge_and_lists_replace(layers):
    config = load_config(
        layers(
            'history = 1\npolicy.devices = ["/a"]\nresources = {pids = 5, rlimits = ["core=0"]}',
            'policy.devices = ["/b"]\nresources.rlimits.stack = 8\nsecurity.capabilities = []',
        )
    )
    assert (config.history, config.resources.pids, config.policy.devices) == (1, 5, ("/b",))
    assert set(config.resources.rlimits) == {"core", "stack"} and config.security.capabilities == ()


def test_three_dots_stand_for_the_earlier_items(layers):
    both = layers('policy.devices = ["/a", "/b"]', 'policy.devices = ["/c", "...", "/a"]')
    assert load_config(both).policy.devices == ("/c", "/b", "/a")
    alone = load_config(
        layers('security.capabilities = ["...", "IPC_LOCK"]\ngpu.health.fatal_xids = ["...", 13]')
    )
    assert alone.security.capabilities == (*Config().security.capabilities, "IPC_LOCK")
    assert alone.gpu.health.fatal_xids == (*Config().gpu.health.fatal_xids, 13)


def test_a_hosts_folder_is_read_in_order_less_what_editors_leave(tmp_path, monkeypatch):
    monkeypatch.setattr(config_module, "CONFIG_FOLDER", str(tmp_path))
    monkeypatch.delenv("GPUEXEC_CONFIG", raising=False)
    assert load_config() == Config()
    put(tmp_path, "config.d/20-b.yaml", "history: 3")
    put(tmp_path, "config.d/10-a.toml", "\ufeffhistory = 2\r\nimages.parallel = 2\r\n")
    for name in "config.d/.#30.toml", "config.d/30.toml~", "config.d/30.toml.dpkg-old", "spare.toml":
        put(tmp_path, name, "broken [")
    assert load_config().history == 3
    first = put(tmp_path, "config.toml", "history = 1\nimages.parallel = 1\nlogs.backups = 1")
    for config in load_config(), load_config(str(tmp_path)):
        assert (config.history, config.images.parallel, config.logs.backups) == (3, 2, 1)
    assert load_config(str(first)).history == 1
    assert load_config(f"{tmp_path}/config.d").logs == Config().logs
    (tmp_path / "config.d/40-gone.toml").symlink_to("nowhere")
    with pytest.raises(Invalid, match=r"cannot read .*40-gone"):
        load_config()


@pytest.mark.parametrize("name", ["config.yaml", "config.yml", "config.json"])
def test_the_main_file_may_have_any_format_but_only_one(tmp_path, monkeypatch, name):
    monkeypatch.setattr(config_module, "CONFIG_FOLDER", str(tmp_path))
    monkeypatch.delenv("GPUEXEC_CONFIG", raising=False)
    put(tmp_path, name, '{"history": 7, "logs": {"backups": 1}}')
    assert load_config().history == load_config(str(tmp_path)).history == 7
    put(tmp_path, "config.d/a.toml", "logs.backups = 2")
    for config in load_config(), load_config(str(tmp_path)), load_every_role()[None]:
        assert (config.history, config.logs.backups) == (7, 2)
    put(tmp_path, "config.toml", "history = 1")
    for flags in None, str(tmp_path):
        with pytest.raises(
            Invalid, match=rf"more than one main config file: .*config.toml, .*{name}. Keep one"
        ):
            load_config(flags)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("policy.host_path = []", "1.toml: `policy.host_path` is not a known key"),
        ('history = "many"', "1.toml: `history`: expected"),
        ("policy = 3", "1.toml: `policy`: expected table"),
        ('policy.users = ["...", 5]', '1.toml: `policy.users` has "...", but has no list'),
        ('policy.devices = ["...", "..."]', "more than once"),
        ("roles.ml.policy.host_path = []", "1.toml, role ml: `policy.host_path` is not a known key"),
        ('roles.ml.policy.devices = ["dev"]', "1.toml, role ml: `policy`: host_paths and devices must be"),
        ("roles.ml.history = 1", "cannot differ by role"),
        ('roles."a b".logs.backups = 1', "not a Mesos role"),
        ("roles.ml = 1", "a table for each role"),
        ('roles = ["ml"]', "a table for each role"),
    ],
)
def test_a_fault_is_laid_to_its_file(layers, text, phrase):
    with pytest.raises(Invalid) as caught:
        load_every_role(layers("logs.backups = 1", text, "logs.backups = 2"))
    assert phrase in str(caught.value)


def test_one_layer_may_complete_another(layers):
    assert load_config(layers("wrapper.accept_all = true", "wrapper.accept_ids = true")).wrapper.accept_all


def test_a_role_gets_its_parents_tables_and_then_its_own(layers):
    paths = layers(
        'roles."eng/ml".policy.devices = ["...", "/ml"]\nroles."*".resources.pids = 1',
        'roles.eng = {policy.devices = ["...", "/eng"], resources.pids = 2}',
        'policy.devices = ["/all"]\nresources.pids = 3',
    )
    for role, devices, pids in (
        (None, ("/all",), 3),
        ("*", ("/all",), 1),
        ("engine", ("/all",), 3),
        ("eng/web", ("/all", "/eng"), 2),
        ("eng/ml", ("/all", "/eng", "/ml"), 2),
    ):
        config = load_config(paths, role)
        assert (config.policy.devices, config.resources.pids) == (devices, pids)


def test_every_combination_of_the_profiles_loads_and_keeps_the_hardening():
    for count in range(1, len(PROFILES) + 1):
        for names in itertools.combinations(PROFILES, count):
            config = load_every_role([f"{CONFIGS}/{name}.toml" for name in names])[None]
            assert config.policy.require_image == ("hardened" in names)
            assert ("/srv/datasets:ro" in config.policy.host_paths) == ("hardened" in names)


@pytest.mark.parametrize("paths", [(), ("/a:b.toml",), ("/a b.toml", '/["c"].toml')])
def test_the_layers_reach_an_engines_hook_and_wrapper(paths):
    installation = Installation("/state", paths)
    assert Installation.from_hook(*installation.hook("admit")[0][-2:]) == installation
    assert RuntimeCall([*installation.wrapper_flags, "create", "id"]).configs == list(paths)


@pytest.mark.parametrize(
    ("job", "phrase"),
    [
        ({}, None),
        ({"user": "1000:100", "volumes": ["/srv/datasets/a:/a:ro"]}, None),
        ({"user": "rooted"}, None),
        ({"image": "ubuntu"}, "policy.registries"),
        ({"image": None}, "policy.require_image"),
        ({"image": "/images/app.tar"}, "policy.host_paths"),
        ({"volumes": ["/srv/datasets/a:/a"]}, "writing to the host path"),
        ({"resume": "/srv/datasets/a"}, "writing to the host path"),
        ({"code": {"archive": "/home/code.tgz"}}, "policy.host_paths"),
        ({"code": {"image": "elsewhere.example/code"}}, "policy.registries"),
        ({"user": "root"}, "the user 0"),
        ({"user": "1000:0"}, "the group 0"),
        ({"pids": 9000}, "resources.pids"),
        ({"gpus": 1, "imex_channels": [0]}, "gpu.imex_channels"),
    ],
)
def test_a_preview_says_what_policy_would_refuse(job, phrase):
    job = convert({"image": "registry.example/app"} | job, Job, json.dumps(job))
    refusal = preview.refusal(job, load_config(f"{CONFIGS}/hardened.toml"))
    assert phrase in refusal if phrase else refusal is None
