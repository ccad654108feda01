"""What must hold of each parser for any bytes. scripts/fuzz and tests/unit/test_fuzz.py share these."""

import json
import math
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from executor import documents
from executor.aurora import payload, thrift
from executor.aurora.translate import translate
from executor.config import Config, IdRange
from executor.config.layers import Stack
from executor.images.model import ImageError
from executor.images.reference import Reference
from executor.job.model import Job
from executor.mesos.arguments import parse_flags_only
from executor.mesos.http import ResponseParser
from executor.mesos.recordio import ProtocolError, RecordReader
from fuzz import seeds
from isolators.base import elf, ldcache
from isolators.base.units import Duration, Size
from isolators.base.volumes import Tmpfs, Volume
from isolators.errors import Failure, Invalid
from isolators.gpu.model import Gpu
from isolators.gpu.request import GpuRequest
from isolators.gpu.requirements import Host, Needs, Requirements
from isolators.resources import RlimitValue

_LONGEST_MESSAGE = 1000
_FLAGS = parse_flags_only([]).flags


class Target(NamedTuple):
    check: Callable[[bytes], None]
    error: type[Exception]
    seeds: Sequence[bytes]
    words: Sequence[str] = ()
    """What random bytes would seldom spell."""

    def run(self, data: bytes) -> Exception | None:
        """Returns the parser's refusal, if any. Whatever this raises is a finding."""
        try:
            self.check(data)
        except self.error as error:
            assert 0 < len(str(error)) <= _LONGEST_MESSAGE and "\n" not in str(error), "not one short line"
            assert not isinstance(error, Failure) or error.remedy
            return error
        return None


def _assert_stable(value: Any, write: Callable[[Any], Any], read: Callable[[Any], Any]) -> None:
    """What was accepted must be accepted again, with the same meaning, once it is written out."""
    written = write(value)
    try:
        again = read(written)
    except (ValueError, Failure) as error:
        raise AssertionError(f"our own output is refused: {error}") from error
    assert write(again) == written


def _text(data: bytes) -> str:
    """As Python reads arguments and variables."""
    return data.decode(errors="surrogateescape")


def _same_in_any_packets(read: Callable[[list[bytes]], Any], data: bytes) -> Any:
    def outcome(size: int) -> Any:
        try:
            return read([data[at : at + size] for at in range(0, len(data), size)])
        except ProtocolError:
            return None

    assert outcome(len(data) + 1) == outcome(1) == outcome(7)
    return read([data])


def recordio(data: bytes) -> None:
    def read(packets: list[bytes]) -> list[bytes]:
        reader = RecordReader()
        return [record for packet in packets for record in reader.feed(packet)]

    records = _same_in_any_packets(read, data)
    assert read([b"%d\n%s" % (len(record), record) for record in records]) == records


def http(data: bytes) -> None:
    def read(packets: list[bytes]) -> tuple[bytes, int | None, bool]:
        parser = ResponseParser()
        return b"".join(map(parser.feed, packets)), parser.status, parser.complete

    body, status, complete = _same_in_any_packets(read, data)
    assert status is not None or not (body or complete)


def thrift_struct(data: bytes) -> None:
    # By repr, because NaN is not equal to itself.
    assert repr(thrift.read_struct(data)) == repr(thrift.read_struct(data + b"\xff"))


def aurora_task(data: bytes) -> None:
    job, ports, _, _, patience = translate(payload.read_assigned_task(data), _FLAGS, {})
    assert all(0 <= port < 65536 for port in ports.values()) and math.isfinite(patience)
    assert job.processes
    _assert_travels(job)


def assigned_task(job: bytes, hostname: bytes = b"agent") -> bytes:
    def text(number: int, value: bytes) -> bytes:
        return struct.pack(">bhi", 11, number, len(value)) + value

    def nested(number: int, *fields: bytes) -> bytes:
        return struct.pack(">bh", 12, number) + b"".join(fields) + b"\0"

    key = nested(28, text(1, b"root"), text(2, b"test"), text(3, b"job"))
    names = (b"http", b"health", b"rpc", b"admin")
    ports = struct.pack(">bhbbi", 13, 5, 11, 8, len(names)) + b"".join(
        struct.pack(f">i{len(name)}si", len(name), name, port) for port, name in enumerate(names, 31000)
    )
    return text(1, b"id") + text(3, hostname) + nested(4, nested(25, text(2, job)), key) + ports + b"\0"


def aurora_job(data: bytes) -> None:
    """Inside Thrift, any change to the job's length would be refused before the job was read."""
    aurora_task(assigned_task(data))


def elf_file(data: bytes) -> None:
    with open(os.memfd_create("elf"), "w+b", buffering=0) as file:
        file.write(data)
        with suppress(elf.ElfError):
            assert (elf.read_note(file.fileno(), ".note.ABI-tag") or b"") in data
        facts = elf.read_elf(file.fileno())
    assert facts.bits == 32 * data[4] and facts.interpreter_offset < len(data)


def loader_cache(data: bytes) -> None:
    cache = ldcache.with_entries(ldcache.parse(data), [])
    _assert_stable(cache, ldcache.serialize, ldcache.parse)
    assert ldcache.parse(ldcache.serialize(cache)) == cache


def requirement(data: bytes) -> None:
    def is_met(text: str) -> bool:
        gpu = Gpu(index=0, uuid="GPU-0", brand="tesla", compute_capability="8.0")
        requirements = Requirements(Needs(), {"NVIDIA_REQUIRE_X": text})
        requirements.newer_cuda_than("12.2")
        return requirements.unmet(Host("535.104.05", "12.2"), gpu) is None

    choices = [choice for choice in _text(data).split() if choice.strip(",")]
    assert is_met(_text(data)) == (not choices or any(map(is_met, choices)))


def reference(data: bytes) -> None:
    _assert_stable(Reference.parse(_text(data)), str, Reference.parse)


def value(data: bytes) -> None:
    """Each kind of value that has a syntax of its own. It is refused if none takes it."""
    kinds, errors = (Size, Duration, Volume, Tmpfs, GpuRequest, RlimitValue, IdRange), []
    for kind in kinds:
        try:
            _assert_stable(kind.parse(_text(data)), documents.plain, kind.parse)
        except ValueError as error:
            errors.append(error)
    if len(errors) == len(kinds):
        # `documents` shortens a long message.
        raise documents.DocumentError("value", str(errors[0]))


def _assert_travels(settings: Job | Config) -> None:
    """A job goes to the executor as JSON."""
    _assert_stable(
        settings,
        lambda value: json.dumps(documents.plain(value), allow_nan=False).encode(),
        lambda data: documents.convert(documents.parse(data, "json", "x"), type(settings), "x"),
    )


def document(syntax: str, data: bytes) -> None:
    table = documents.parse(data, syntax, "x")
    is_config = table.keys() & set(Config.__struct_fields__) - set(Job.__struct_fields__)
    _assert_travels(
        Stack(Config, [("x", table)]).resolve(None) if is_config else documents.convert(table, Job, "x")
    )


_NUMBERS = ["-1", "0.5", "1e99", "1e999", "nan", "inf", "9" * 20, "9" * 400]
_KEYS = sorted({key.rpartition(".")[2] for kind in (Job, Config) for key in documents.key_paths(kind)})
_SYNTAX = {
    "json": ["null", "true", "NaN", "//", "/*", "*/", "```\n", "[]", "{}", "\\n", "\\u0000", "\\ud800"],
    "toml": ["true", "[[", "]]", '"""', "\\n", "\\u0000", "0x", "2026-01-02T03:04:05Z"],
    "yaml": ["&a ", "*a", "<<: ", "? ", "|\n", "---\n", "%YAML 1.1\n", "~", '"\\U00110000"', '"\\UFFFFFFFF"']
    + [f"!!{tag} " for tag in ("binary", "bool", "float", "int", "omap", "set", "str", "timestamp")],
}
_AURORA_KEYS = sorted({key.rpartition(".")[2] for key in documents.key_paths(payload.AuroraJob)})

TARGETS = {
    "recordio": Target(recordio, ProtocolError, seeds.RECORDS, _NUMBERS),
    "http": Target(http, ProtocolError, seeds.RESPONSES, ["\r\n", "Content-Length: ", "chunked"]),
    "thrift": Target(thrift_struct, thrift.ThriftError, seeds.AURORA_TASKS),
    "aurora-task": Target(aurora_task, Invalid, seeds.AURORA_TASKS),
    "aurora-job": Target(
        aurora_job,
        Invalid,
        seeds.AURORA_JOBS,
        [*_AURORA_KEYS, "{{mesos.hostname}}", "{{&a}}", *_NUMBERS, *_SYNTAX["json"]],
    ),
    "elf": Target(elf_file, elf.ElfError, [seeds.LIBRARY], ["\x7fELF\x01\x01"]),
    "ldcache": Target(loader_cache, ldcache.CacheError, seeds.CACHES),
    "requirement": Target(requirement, Invalid, seeds.REQUIREMENTS, ["cuda", "driver", "arch", ">=", "!="]),
    "reference": Target(reference, ImageError, seeds.REFERENCES, ["index.docker.io/", "library/", "A/"]),
    "value": Target(value, Invalid, seeds.VALUES, [*_NUMBERS, "ns", "weeks", "ti", "uid=", "count=", "1e1"]),
    **{
        syntax: Target(
            partial(document, syntax), Invalid, seeds.documents_in(syntax), [*_KEYS, *_NUMBERS, *words]
        )
        for syntax, words in _SYNTAX.items()
    },
}
