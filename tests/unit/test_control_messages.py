"""The messages on the control socket stay as release fec3606 knows them, since its tasks may still run."""

import json

import msgspec
import pytest

from executor.supervisor import control


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (control.AskUsage(), {"type": "AskUsage"}),
        (control.AskFiles(), {"type": "AskFiles"}),
        (control.Stop(None), {"type": "Stop", "grace": None}),
        (control.Signal(10), {"type": "Signal", "number": 10}),
        (
            control.Execute(["ls"], {}),
            {"type": "ExecuteAs", "argv": ["ls"], "env": {}, "user": None, "cwd": None},
        ),
        (control.TaskUsage(1.5, 2, []), {"type": "Usage", "cpu_seconds": 1.5, "memory": 2, "gpus": []}),
        (control.Files(0, False), {"type": "Files", "uid": 0, "has_one_user": False}),
        (control.Terminal(), {"type": "Terminal"}),
        (control.Done(3, "why"), {"type": "Done", "exit_code": 3, "error": "why"}),
    ],
)
def test_a_message_keeps_its_tag_and_fields(message, words):
    assert json.loads(msgspec.json.encode(message)) == words
