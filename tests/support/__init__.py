import os

import pytest

from executor.testing.waiting import eventually as eventually

DRIVER = "550.54.15"
LIB64 = "/usr/local/nvidia/lib64"


def need(condition, what):
    """In CI nothing may be skipped for want of something that the test scripts install."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}; scripts/test sets it up")


def assert_refused(result, *phrases, code=125):
    """One message, with no traceback, and nothing of the task."""
    assert result.returncode == code, (result.returncode, result.stderr)
    assert not result.stdout
    lines = [
        line
        for line in result.stderr.splitlines()
        if not line.startswith(("gpuexec: warning", "gpuexec: submitted"))
    ]
    assert len(lines) == 1, result.stderr
    for phrase in phrases:
        assert phrase in lines[0], lines[0]
