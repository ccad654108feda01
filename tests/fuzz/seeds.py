"""Valid inputs for the fuzzers to start from, real wherever the repository or the host has one."""

import base64
import json
import os
import struct
from pathlib import Path

import yaml

from executor import documents
from isolators.base import ldcache

_REPOSITORY = Path(__file__).parents[2]
_HOST_CACHE = ldcache.parse(Path(ldcache.PATH).read_bytes())
_AURORA_CASES = [
    json.loads(path.read_text()) for path in sorted(_REPOSITORY.glob("tests/mesos/aurora-cases/*.json"))
]

LIBRARY = Path(next(os.fsdecode(e.path) for e in _HOST_CACHE.entries if e.name == b"libdl.so.2")).read_bytes()

# A whole cache is mostly names, where a changed byte teaches nothing.
_CACHE = ldcache.serialize(ldcache.Cache(_HOST_CACHE.entries[:6], [b"x86-64-v3"]))
CACHES = [_CACHE, b"ld.so-1.7.0\0" + struct.pack("<I", 2) + bytes(24) + _CACHE]

RECORDS = [b'20\n{"type":"HEARTBEAT"}0\n19\n{"type":"SHUTDOWN"}']
RESPONSES = [
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n2;a=b\r\n0\n\r\n0\r\n\r\n"
    % (len(RECORDS[0]), RECORDS[0]),
    b"HTTP/1.1 400 Bad Request\r\nContent-Length: 15\r\n\r\nFailed to parse",
    b"HTTP/1.0 503 Service Unavailable\r\n\r\nAgent has not finished recovery",
]

AURORA_TASKS = [base64.b64decode(case["task_info_data"]) for case in _AURORA_CASES]
AURORA_JOBS = [
    json.dumps(case["decoded"]["task"]["executorConfig"]["data"]).encode() for case in _AURORA_CASES
]

REQUIREMENTS = [
    b"cuda>=12.2 brand=tesla,driver>=470,driver<471 brand=nvidiartx,driver>=525,driver<526",
    b"CUDA>9.0,arch<=8.6,brand!=geforce",
]
REFERENCES = [
    b"ubuntu",
    b"nvidia/cuda:12.2.0-base-ubuntu22.04",
    b"docker://registry.example:5000/team/a__b.c@sha256:" + b"0f" * 32,
    b"[::1]:5000/a:b",
    b"localhost/a",
]
VALUES = [
    b"1.5 GiB",
    b"1h30m",
    b"2.5e2ms",
    b"./data:/data:ro",
    b"/scratch:size=64m,mode=700,exec",
    b"device=0,1:2,GPU-0a1b",
    b"1024:unlimited",
    b"1000-59999",
]

# What the shipped examples leave out.
_RARE_KEYS = b"""
processes:
  - &first {name: a, command: [env], env: [A=1], logs: {destination: both, max_size: 1m, backups: 2}}
  - {<<: *first, name: b, daemon: yes}
tmpfs: ["/scratch:size=1g"]
rlimits: {memlock: -1, nofile: "1024:4096"}
cpus: 0.5
capabilities: [IPC_LOCK]
lifecycle: {port: http, path: /quit, wait: 1s}
announce: {path: a/b}
secrets: {TOKEN: "env:TOKEN"}
files: [a.py, {path: b, text: hello}, {path: c, base64: aGk=}]
constraints: [rack=a, gpu_memory>=40g]
"""


def documents_in(syntax: str) -> list[bytes]:
    """TOML's own samples; JSON and YAML also get the others', rewritten."""
    samples = [
        (documents.syntax_of(path.name), path.read_bytes())
        for path in sorted(_REPOSITORY.glob("configs/**/*.*"))
        if path.parent.name != "recipes" and path.name != "alerts.yml"
    ]
    write = {"json": json.dumps, "yaml": yaml.safe_dump}.get(syntax)
    return [
        data if own == syntax else write(documents.parse(data, own, "seed")).encode()
        for own, data in (*samples, ("yaml", _RARE_KEYS))
        if own == syntax or (own and write)
    ]
