import json
import re
import subprocess
from pathlib import Path

import pytest
from support import assert_refused
from support.host import BIN

ROOT = Path(__file__).parents[2]


@pytest.fixture
def gpuexec(tmp_path):
    def call(*words):
        env = {"GPUEXEC_STATE_DIR": str(tmp_path / "state")}
        return subprocess.run(
            [BIN / "gpuexec", *words], cwd=tmp_path, env=env, capture_output=True, text=True
        )

    return call


@pytest.mark.parametrize(
    "words",
    [
        "--config run config show",
        "--verbose --config=ps config show",
        "config --config run show",
        "--config config config show",
    ],
)
def test_an_options_value_is_not_taken_for_the_command(gpuexec, tmp_path, words):
    for name in "run", "ps", "config":
        (tmp_path / name).write_text("history = 7")
    assert json.loads(gpuexec(*words.split(), "--json").stdout)["history"]["value"] == 7


def test_the_command_is_the_first_word_that_is_no_option(gpuexec):
    assert gpuexec("--config", "config", "ps", "--json").stdout.strip() == "[]"
    assert_refused(gpuexec("--config", "ps"), "required: COMMAND", code=2)
    assert_refused(gpuexec("sp", "config"), "invalid choice: 'sp'", code=2)
    assert_refused(gpuexec("--config"), "expected one argument", code=2)


def test_each_config_is_a_layer_wherever_it_stands_and_show_names_it(gpuexec, tmp_path):
    (tmp_path / "a").write_text('history = 1\nlogs.backups = 1\npolicy.devices = ["/a"]')
    (tmp_path / "b").write_text('history = 2\nimages.parallel = 2\nroles.ml.policy.devices = ["...", "/b"]')
    (tmp_path / "c").write_text("history = 3")
    words = "--config a config --config b show --config c --json --role ml"
    shown = json.loads(gpuexec(*words.split()).stdout)
    assert [shown[key]["source"][0] for key in ("logs.backups", "images.parallel", "history")] == list("abc")
    assert shown["policy.devices"] == {
        "value": ["/a", "/b"],
        "source": "a (--config) + b, role ml (--config)",
    }
    assert shown["roles"]["value"] == ["ml"]


def test_the_manuals_diff_is_what_the_command_prints(gpuexec, tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    page = (ROOT / "docs/configs.md").read_text()
    job, line, output = re.search(
        r"\$ cat job.toml\n(.*?)\$ gpuexec (.*?)\n(.*?)```", page, re.DOTALL
    ).groups()
    (tmp_path / "job.toml").write_text(job)
    assert gpuexec(*line.split()).stdout == output
    words = "--config configs/hardened.toml config diff /dev/null configs/roles.toml job.toml --role research --json"
    diff = json.loads(gpuexec(*words.split()).stdout)
    assert diff["refusal"]["before"] and diff["refusal"]["after"] is None
    assert {"kind": "limit", "detail": "pids = 8192"} in diff["removed"]
