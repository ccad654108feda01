"""Reads a simulated host's ledger as any other program would, and checks its metrics with promtool."""

import json
import subprocess
from pathlib import Path

from support import need
from support.host import STATE

PROMTOOL = Path(__file__).parents[2] / ".lab/promtool"


def ledger_of(host, **wanted):
    files = sorted(host.path(f"{STATE}/ledger").glob("*.jsonl"))
    entries = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return [entry for entry in entries if wanted.items() <= entry.items()]


def promtool(*argv, input=None):
    need(PROMTOOL.exists(), "promtool")
    result = subprocess.run([PROMTOOL, *argv], input=input, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def checked_metrics(text):
    """Maps each series, as it is written, to its value."""
    promtool("check", "metrics", input=text)
    pairs = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    assert len(dict(pairs)) == len(pairs)
    return {series: float(value) for series, value in pairs}
