"""Fuzzes one target: NAME FOLDER SECONDS. It needs a process of its own, because libFuzzer ends it."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["executor", "isolators", "tomllib", "yaml"]):
    # The product imports these only when it needs them.
    from executor.documents import json_text, toml_text, yaml_text  # noqa: F401
    from fuzz.targets import TARGETS

_LIMITS = ("-timeout=5", "-rss_limit_mb=512", "-max_len=32768")


def main(name: str, folder: str, seconds: str) -> None:
    target = TARGETS[name]
    for number, seed in enumerate(target.seeds):
        Path(folder, f"corpus/seed-{number}").write_bytes(seed)
    flags = [*_LIMITS, f"-max_total_time={seconds}", f"-artifact_prefix={folder}/", "-print_final_stats=1"]
    if target.words:
        escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()[:64]) for word in target.words)
        Path(folder, "words").write_text("".join(f'"{word}"\n' for word in escaped))
        flags.append(f"-dict={folder}/words")
    atheris.Setup([name, *flags, f"{folder}/corpus"], lambda data: target.run(data) and None)
    atheris.Fuzz()


main(*sys.argv[1:])
