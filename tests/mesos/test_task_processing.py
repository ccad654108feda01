"""Yelp's task-processing, which knows nothing of gpuexec, sends a plain command."""

import json
import re
from pathlib import Path

from support import need

PYTHON = Path(__file__).parents[2] / ".lab/task-processing/bin/python"
FRAMEWORK = Path(__file__).with_name("task_processing_framework.py")


def test_task_processing_runs_a_gpu_task_in_an_image(plain_cluster):
    need(PYTHON.exists(), "task-processing")
    cluster, command = plain_cluster, "nvidia-smi -L && cat /in-image"
    end = json.loads(cluster.host.output(PYTHON, FRAMEWORK, cluster.address, "plain", command))
    assert end["success"], end
    [stdout] = cluster.folder.glob(f"agent/slaves/*/frameworks/*/executors/{end['id']}/runs/latest/stdout")
    said = re.fullmatch(r"GPU 0: .* \(UUID: (\S+)\)\nplain", stdout.read_text())
    assert said, stdout.read_text()
    record = cluster.record_of(end["id"])
    expected = ("finished", [said[1]], "taskproc-default") if cluster.executor == "gpuexec" else None
    assert (record and (record["state"], record["gpus"], record["owner"]["framework"])) == expected
