"""The manual's page for other frameworks is true."""

import json
import re
from pathlib import Path

import pytest

from executor import api

PAGE = (Path(__file__).parents[2] / "docs/api.md").read_text()
OFFER = {
    "id": {"value": "offer-1"},
    "agent_id": {"value": "agent-1"},
    "hostname": "gpu1",
    "url": {"address": {"port": 5051}},
    "resources": [
        {"name": name, "type": "SCALAR", "scalar": {"value": 2048}} for name in ("gpus", "cpus", "mem")
    ],
}


def block(language):
    return re.search(f"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_python_example_builds_the_json_example():
    exec(block("python"), names := {})
    assert names["on_offer"](OFFER)["launch"]["task_infos"] == [json.loads(block("json"))]
    assert names["on_offer"](OFFER | {"resources": []}) is None


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: api.load_job({"gpu": 1}), "did you mean `gpus`"),
        (
            lambda: api.task_info(api.load_job({"command": "x", "gpus": 1}), OFFER | {"resources": []}, "t"),
            "needs 1 GPU",
        ),
        (lambda: api.why_not(api.load_job({}), {"id": 1}), "offers cannot be used"),
        (lambda: api.result({}), "not a TaskStatus"),
    ],
)
def test_bad_input_raises_a_failure(call, phrase):
    with pytest.raises(api.Failure, match=phrase):
        call()


def test_a_name_of_both_a_volume_and_a_folder_raises_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv("GPUEXEC_STATE_DIR", str(tmp_path / "state"))
    (tmp_path / "models").mkdir()
    assert str(api.load_job({"volumes": ["models:/m"]}).volumes[0]) == f"{tmp_path}/models:/m"
    (tmp_path / "state/volumes/models/data").mkdir(parents=True)
    with pytest.raises(api.Failure, match="both a named volume and the path"):
        api.load_job({"volumes": ["models:/m"]})
