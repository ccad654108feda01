import json
import subprocess

import pytest
from support import assert_refused
from support.host import BIN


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
