"""Work in and results out under `gpuexec run`: --code, --output and --param."""

import os

from support import assert_refused
from support.images import put
from support.projects import tree


def test_a_project_goes_in_and_its_results_come_out(host, runtime, rootfs, folder):
    put(
        folder, "lib/train.sh", '#!/bin/sh\nmkdir $GPUEXEC_OUTPUT/sub; echo "$1" > $GPUEXEC_OUTPUT/sub/result'
    )
    (folder / "lib/train.sh").chmod(0o700), os.symlink("lib/train.sh", folder / "go")
    put(folder, ".gitignore", "data/"), put(folder, "data/big", "x"), put(folder, "out/old", "old")
    flags = "--code=.", "--output=out", "--param=lr=0.5", "-u", "alice"
    result = host.run(rootfs, "./go {{params.lr}}; find . | sort | xargs; touch lib/new", *flags, cwd=folder)
    assert result.stdout == ". ./.gitignore ./go ./lib ./lib/train.sh\n", result.stderr
    assert tree(folder / "out") == {"old": "old", "sub/result": "0.5\n"}
    assert not (folder / "lib/new").exists()


def test_results_are_fetched_even_if_no_history_is_kept(host, rootfs, folder):
    host.configure("history = 0")
    assert host.run(rootfs, "echo 1 > $GPUEXEC_OUTPUT/a; exit 3", "--output", folder).returncode == 3
    assert tree(folder) == {"a": "1\n"}


def test_bad_folders_and_values_are_refused(host, folder):
    for flag, phrase, code in (
        ("--code=absent", "cannot send the code", 2),
        ("--code=/etc/passwd", "one file goes with --file", 2),
        ("--output=/etc/passwd", "cannot use --output", 2),
        ("--resume=absent", "folder in `resume`", 125),
        ("--param=lr", "lacks a value", 2),
    ):
        assert_refused(host.run(None, "echo ran", flag, cwd=folder), phrase, code=code)
