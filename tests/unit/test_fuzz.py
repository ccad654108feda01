"""The targets of scripts/fuzz on seeded mutations, and on every input that once broke a parser."""

import json
import struct

import pytest
from fuzz.targets import TARGETS, assigned_task
from hypothesis import given
from hypothesis import strategies as st

from executor import documents
from executor.config import Config
from executor.images.reference import Reference
from executor.job.model import Job
from isolators.base.units import Duration, Size


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_get_through_the_parser(name):
    target = TARGETS[name]
    refused = [error for seed in target.seeds if (error := target.run(seed))]
    # Two of the recorded Aurora jobs are invalid, or use a port that our wrapper does not assign.
    assert target.seeds and len(refused) <= (2 if name.startswith("aurora") else 0)


@st.composite
def mutants(draw, target):
    data = bytearray(draw(st.sampled_from(target.seeds)))
    pieces = st.binary(max_size=8) | st.sampled_from([b"\xff" * 4, *map(str.encode, target.words)])
    # Hypothesis's own integers favour the ends of a range.
    choose = draw(st.randoms(use_true_random=True))
    for piece in draw(st.lists(pieces, min_size=1, max_size=4)):
        # A binary file's tables are near its ends, and it stays readable only if nothing moves.
        at = choose.choice([choose.randint(0, len(data)), choose.randrange(700), -choose.randrange(2000)])
        at %= len(data) + 1
        data[at : at + choose.choice([len(piece), len(piece), 0, choose.randrange(16)])] = piece
    return bytes(data[: choose.randint(0, len(data))] if choose.random() < 0.1 else data)


@pytest.mark.parametrize("name", TARGETS)
@given(data=st.data())
def test_a_mutant_is_read_or_refused_in_the_parsers_words(name, data):
    TARGETS[name].run(data.draw(mutants(TARGETS[name])))


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["all", "1g", "/a:/b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("kind", [Job, Config])
@given(data=st.data())
def test_any_value_at_any_key_is_read_or_refused(kind, data):
    document = data.draw(VALUES)
    for key in reversed(data.draw(st.sampled_from(documents.key_paths(kind))).split(".")):
        document = {key: document}
    TARGETS["json"].run(json.dumps(document).encode())


def aurora(process=(), **keys):
    process = {"name": "a", "cmdline": "true", **dict(process)}
    return json.dumps({"task": {"processes": [process]}, **keys}).encode()


def numbered(pattern, count):
    return b"".join(pattern % number for number in range(count))


def cache_of_one_shared_name(count):
    at = 48 + 24 * count
    header = struct.pack("<20sI24x", b"glibc-ld.so.cache1.1", count)
    return header + struct.pack("<iII12x", 3, at, at + 4000) * count + b"a1" * 2000 + b"\0"


# Each is a target, an input, and a part of the refusal. The large ones took minutes or gigabytes.
FINDINGS = {
    "a negative count": ("thrift", b"\x0f\0\1\x08\xff\xff\xff\xff\0", "negative length"),
    "a field of another type": ("aurora-task", b"\x08\0\4\0\0\0\0\x08\0\1\0\0\0\0\0", "wrong type"),
    "a long name in many templates": (
        "aurora-task",
        assigned_task(aurora({"cmdline": "{{mesos.hostname}}" * 5000}), hostname=b"h" * 10_000),
        "length <= 255",
    ),
    "no process": ("aurora-job", b'{"task": {"processes": []}}', "processes"),
    "a negative wait": ("aurora-job", aurora({"min_duration": -5}), "min_duration"),
    "an endless wait": ("aurora-job", aurora({"min_duration": "inf"}), "min_duration"),
    "a count beyond a float": (
        "aurora-job",
        aurora(health_check_config={"max_consecutive_failures": 10**400}),
        "max_consecutive_failures",
    ),
    "a port out of range": ("aurora-job", aurora(announce={"portmap": {"a": 65536}}), "0 to 65535"),
    "a chain of port aliases": (
        "aurora-job",
        aurora(announce={"portmap": {f"p{n}": f"p{n + 1}" for n in range(30_000)}}),
        "length <= 1000",
    ),
    "one long name for every library": ("ldcache", cache_of_one_shared_name(4000), "limit of 4 MiB"),
    "a long version": ("requirement", b"cuda>=" + b"1" * 5000, "is not a version"),
    "a name that outgrows its limit": ("reference", b"a" * 500, "not an image reference"),
    "a Kelvin sign in a host": ("reference", "\u212a.example/a".encode(), "not an image reference"),
    "a newline in a key": ("json", b'{"t\\nfs": 1}', "`t\\nfs` is not a known key"),
    "a long value": ("json", b'{"memory": "%s"}' % (b"x" * 5000), "write one like 512m"),
    "half a byte": ("json", b'{"memory": 0.5}', "0.5' is not a size"),
    "ages": ("json", b'{"deadline": "1h01e99m"}', "100 years"),
    "an instant": ("json", b'{"deadline": "1e-99ns"}', "1ns"),
    "exponents or units": ("json", b'{"deadline": "%s!"}' % (b"1e" * 45), "not a duration"),
    "a run of returns": ("json", b"\r" * 1_000_000 + b"x", "line 1000001"),
    "a long dotted key": ("toml", b"[" + b"a." * 90_000 + b"a]", "deeper than 32"),
    "many dotted keys": ("toml", numbered(b"k%d" + b".a" * 30 + b"=1\n", 14_000), "100000 values"),
    "an escape beyond Unicode": ("yaml", b'gpus: "\\UFFFFFFFF"', "not valid YAML"),
    "bytes where text is wanted": ("yaml", b"name: !!binary aGk=", "tag:yaml.org,2002:binary"),
    "many aliases of a long text": (
        "yaml",
        b"name: &a %s\nenv: {%s}" % (b"x" * 100_000, numbered(b"k%d: *a,", 100)),
        "aliases make it larger",
    ),
    "many merges of a large table": (
        "yaml",
        b"a: &a {%s}\nb: {<<: [%s]}" % (numbered(b"k%d: 1,", 1000), b"*a," * 1000),
        "100000 values",
    ),
}


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_stays_refused(finding):
    name, data, phrase = FINDINGS[finding]
    assert phrase in str(TARGETS[name].run(data))


def test_a_host_known_only_by_its_capitals_never_becomes_a_docker_hub_account():
    assert Reference.parse(str(Reference.parse("Build/a"))) == ("Build", "a", "latest")
    assert Reference.parse("Build.Example/a").registry == "build.example"


def test_the_limits_leave_ordinary_input_alone():
    dots = "a." * 100
    strings = [f'"\\"{dots}"', f"'{dots}'", f'"""\n""{dots}\\\n{dots}""""', f"'''\n''{dots}''''"]
    text = f"# {dots}\nfloats = [{'0.5, ' * 100}]\n'{dots}'.b = [{', '.join(strings)}]"
    assert len(documents.parse(text.encode(), "toml", "x")[dots]["b"]) == 4
    assert documents.parse(b"{NULL: &a [!!int 010], b: *a}", "yaml", "x") == {"NULL": ["010"], "b": ["010"]}
    assert (Duration.parse("1000weeks"), Duration.parse("1ns"), Size.parse("0.5k")) == (604800000, 1e-9, 512)
