"""Jobs and configs as people write and save them."""

import json
import re
from pathlib import Path

import pytest

from executor import documents
from executor.config import Config, load_config
from executor.job.model import Job
from isolators.base.units import Duration, Size
from isolators.errors import Invalid

CONFIGS = Path(__file__).parents[2] / "configs"
TABLES = ("processes.", "health_check.", "lifecycle.", "announce.")
CLEAN = {
    "command": ["sleep", "1"],
    "env": {"A": "1", "B": "true"},
    "gpus": "2",
    "memory": 4 << 30,
    "requires": {"cuda": "12.10"},
    "kill_grace": 30.0,
}
TEXTS = {
    "job.toml": 'command = ["sleep", 1]\ngpus = 2\nmemory = "4GiB"\nkill_grace = "30s"\n[env]\nA = 1\nB = true\n[requires]\ncuda = 12.10\n',
    "job.YML": "command: [sleep, 1]\ngpus: 2.0\nmemory: 4096MB\nkill_grace: 30 secs\nimage:\nenv:\n  - A=1\n  - B=true\nrequires:\n  cuda: 12.10\n",
    "job.Json": '{"version": "1", "command": ["sleep", 1], "gpus": "2", "memory": "4g",\n"kill_grace": 30, "env": {"A": 1, "B": true}, "requires": {"cuda": 12.10}}',
}


def load(tmp_path, name, content, kind=Job):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return documents.convert(documents.read(str(path)), kind, name)


def as_json(value):
    return json.loads(json.dumps(documents.plain(value)))


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_spelling_gives_the_same_job(tmp_path, name, encoding, newline):
    job = load(tmp_path, name, TEXTS[name].replace("\n", newline).encode(encoding))
    assert as_json(job) == CLEAN
    assert as_json(documents.convert(as_json(job), Job, "again")) == CLEAN


@pytest.mark.parametrize("name", TEXTS)
def test_a_block_copied_from_markdown(tmp_path, name):
    assert as_json(load(tmp_path, name, f"```text\n{TEXTS[name]}\n```\n")) == CLEAN


def test_json_may_have_comments_and_trailing_commas(tmp_path):
    text = '// a "job\n{"command": ["//a", "/*\\",]",], /* one\nGPU */ "gpus": 1, // more?\n}'
    assert as_json(load(tmp_path, "j.json", text)) == {"command": ["//a", '/*",]'], "gpus": "1"}


def test_a_comment_changes_nothing_else():
    text = b'{"a": [12.10, NaN, -1, "\\ud83d\\ude00", null, true], "b": "%s"}' % (b"," * 100_001)
    assert documents.parse(b"// a comment\n" + text, "json", "x") == documents.parse(text, "json", "x")
    for text, phrase in (
        (b'{"a": 1, "a": 2,}', "'a' appears twice"),
        (b"// deep\n" + b"[" * 100_000, "deeper than 32"),
        (b"// long\n[" + b"1," * 500_000 + b"]", "limit of 100000 values"),
    ):
        with pytest.raises(Invalid, match=phrase):
            documents.parse(text, "json", "x")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-8"])
def test_text_with_no_mark_or_with_old_windows_habits(encoding):
    assert documents.decode_text("a: é\r\nb\r\x1a".encode(encoding)) == "a: é\nb\n"
    assert documents.decode_text(b"a \\\r\r\nb") == "a \\\nb"


def test_a_fixed_word_may_have_capitals_but_no_other_word_passes_for_a_gpu(tmp_path):
    assert load(tmp_path, "c.toml", 'gpu.leasable = "All"', Config).gpu.leasable == "all"
    with pytest.raises(Invalid, match="indices and UUIDs, not 'all!'"):
        load(tmp_path, "c.toml", 'gpu.leasable = "all!"', Config)


def test_yaml_scalars_stay_as_written(tmp_path):
    job = load(tmp_path, "j.yaml", "user: 0755\nenv: {COUNTRY: NO, TIME: 12:30, DAY: 2026-01-02, EMPTY: }")
    assert (job.user, job.env) == (
        "0755",
        {"COUNTRY": "NO", "TIME": "12:30", "DAY": "2026-01-02", "EMPTY": ""},
    )


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("j.toml", "memroy = 1", "j.toml: `memroy` is not a known key (did you mean `memory`?)"),
        (
            "j.toml",
            "[requires]\ncdua = 1",
            "`requires.cdua` is not a known key (did you mean `requires.cuda`?)",
        ),
        ("j.toml", "cuda = 12", "did you mean `requires.cuda`"),
        ("j.toml", "gpus = 1.5", "`gpus`: 1.5 is not a whole number"),
        ("j.toml", "gpus = -1", "not a GPU request"),
        ("j.toml", "gpus = true", "not a GPU request"),
        ("j.toml", "memory = 512", "give a unit"),
        ("j.toml", "cpus = nan", "`cpus` must be from"),
        ("j.toml", "version = 2", "version 2 is unknown"),
        ("j.toml", "[command]", "`command`: expected text or list, got table"),
        ("j.toml", 'volumes = ["a"]', "`volumes[0]`: 'a' is not a volume"),
        ("j.toml", 'workdir = "x"', "absolute"),
        ("j.toml", "a = ", "not valid TOML"),
        ("j.yaml", "gpus: 1\ngpus: 2", "'gpus' appears twice"),
        ("j.yaml", "a: b: c", "at line 1"),
        ("j.yaml", "!!python/object/apply:os.getpid []", "not valid YAML"),
        ("j.yaml", "- a", "must be a table"),
        ("j.json", '{"gpus": 1, "gpus": 2}', "'gpus' appears twice"),
        ("j.json", '{"command": "a\\u0000"}', "NUL"),
        ("j.json", '{"command": "\\ud800"}', "not UTF-8"),
        ("j.json", b'{"name": "\xe9"}', "Save it as UTF-8"),
        ("j.toml", "cpus = 1\ngpus =\u00a01", "Line 2 has the invisible character U+00A0"),
        ("j.yaml", "env:\n\tA: 1", "Line 2 is indented with a tab"),
        ("j.json", '/* a\nb */ {"gpus": }', "line 2 column 15"),
        ("j.json", "{} /* never closed", "not valid JSON"),
        ("j.txt", "", "format is unknown"),
    ],
)
def test_a_mistake_is_named(tmp_path, name, content, phrase):
    with pytest.raises(Invalid) as caught:
        load(tmp_path, name, content)
    assert phrase in str(caught.value)


def test_limits(tmp_path):
    laughs = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    merges = "a0: &a0 {x: y}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)
    )
    for name, content, phrase in (
        ("j.json", " " * (1 << 20) + "{}", "limit of 1 MiB"),
        ("j.json", "[" * 100_000, "deeper than 32"),
        ("j.toml", "a = " + "[" * 100_000, "deeper than 32"),
        ("j.yaml", "a: " + "[" * 2000, "deeper than 32"),
        ("j.yaml", "a: &a [*a]", "deeper than 32"),
        ("j.yaml", laughs, "limit of 100000 values"),
        ("j.yaml", merges, "limit of 100000 values"),
        ("j.json", json.dumps({"command": "x" * (128 << 10)}), "128 KiB"),
    ):
        with pytest.raises(Invalid, match=phrase):
            load(tmp_path, name, content)


def test_units():
    assert {Size.parse(text) for text in ("4g", "4G", "4GiB", "4 GB", "4096m", "4Gi", 4 << 30)} == {4 << 30}
    assert {Duration.parse(text) for text in ("90", 90, "90s", "90secs", "1.5mins", "1m30s", "90000ms")} == {
        90
    }
    for kind, text in (
        (Size, "4x"),
        (Size, "-1"),
        (Size, "1,5g"),
        (Duration, "soon"),
        (Duration, "-1s"),
        (Duration, ""),
    ):
        with pytest.raises(ValueError, match="write one like"):
            kind.parse(text)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_load(path):
    assert (as_json(load_config(str(path), role="research")) == as_json(Config())) == (
        path.name == "default.toml"
    )


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("jobs/*")), ids=lambda path: path.name)
def test_the_shipped_jobs_load(path):
    assert documents.convert(documents.read(str(path)), Job, path.name).gpus


def test_the_manual_names_every_key():
    manual = "".join(path.read_text() for path in CONFIGS.parent.glob("docs/**/*.md"))
    paths = documents.key_paths(Job) + documents.key_paths(Config)
    leaves = [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]
    names = {path: path.split(".", 1)[-1] if path.startswith(TABLES) else path for path in leaves}
    named = set(re.findall(r"`([\w.]+)`", manual))
    assert [path for path, name in names.items() if not {path, name} & named] == []
