"""What enroot's and Apptainer's scripts say, read without running them. A real shell is the judge."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.images import put

from executor.images.model import ImageConfig
from executor.images.squashfs import enroot
from executor.images.squashfs.assignments import evaluate
from executor.job.keys.program import is_local_image
from isolators.base.rootfs import Root

BEFORE = {"A": "one two", "EMPTY": ""}


def by_the_shell(script):
    result = subprocess.run(
        ["/bin/sh", "-c", f"{script}\n/usr/bin/env -0"], env=BEFORE, capture_output=True, text=True
    )
    found = dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1])
    return {name: value for name, value in found.items() if name not in ("PWD", "SHLVL", "_")}


@pytest.mark.parametrize(
    "script",
    [
        '#!/bin/sh\n  export B=/x:$A  # why\n\nexport C=\'$A\' D="${A}s \\"q\\" \\$x \\n"',
        'export B="${B:-"cuda>=12.0 brand=tesla"}" A="${A:-"other"}"',
        "export B=/lib${A:+:$A}${NONE:+:x} C=${EMPTY-x}${EMPTY:-y}",
        "B=hidden; C=shown; export C; A=changed",
        "export A=new B=$A\nexport C=a\\\nb",
    ],
)
def test_assignments_give_what_a_shell_would(script):
    assert evaluate(script, BEFORE) == by_the_shell(script)


@pytest.mark.parametrize(
    "script",
    [
        *(
            "export B=$(id)",
            "B=`id`",
            ". /opt/conda.sh",
            "B=1 true",
            "unset A",
            "export B=~/x",
            "export B=$HOME",
        ),
        *('export B="open', "export B=${A%o}", "B=" + "${X:-" * 9999, "A=$A$A;" * 99, "if x; then B=1; fi"),
    ],
)
def test_anything_more_is_left_to_a_shell(script):
    assert evaluate(script, BEFORE) is None


@given(st.lists(st.sampled_from([*"\"'\\ ;}#x=\n", "$A", "${B:-", "${A:+", "B=", "export "]), max_size=8))
def test_whatever_is_understood_is_understood_rightly(parts):
    script = f"export B={''.join(parts)}\n"
    assert (found := evaluate(script, BEFORE)) is None or found == by_the_shell(script)


RC = """# maintainer NVIDIA

mkdir -p "/workspace" 2> /dev/null
cd "/workspace" && unset OLDPWD || exit 1

if [ -s /etc/rc.local ]; then
    . /etc/rc.local
fi

if [ $# -gt 0 ]; then
    exec {0} "$@"
else
    exec {0} {1}
fi
"""


@pytest.mark.parametrize(
    ("words", "local", "entrypoint", "cmd"),
    [
        (("'/opt/e.sh' 'it'\\''s'", "'a b'"), "# nothing", ["/opt/e.sh", "it's"], ["a b"]),
        (("", "'/bin/bash'"), "", [], ["/bin/bash"]),
        (("'/e'", ""), "", ["/e"], []),
        (("", "$'two\\nlines'"), "", ["/bin/sh", "/etc/rc"], None),
        (("", "'/bin/bash'"), "export X=1", ["/bin/sh", "/etc/rc"], None),
    ],
)
def test_enroots_script_is_taken_apart_only_if_it_is_the_usual_one(tmp_path, words, local, entrypoint, cmd):
    put(tmp_path, "etc/rc", RC.format(*words)), put(tmp_path, "etc/rc.local", local)
    put(tmp_path, "etc/environment", 'PATH="/a:/b"\r\n# no\nR=cuda>=12 brand=x\nexport HOST=${SECRET}\nE=\n')
    with Root(str(tmp_path)) as rootfs:
        config = enroot.read_config(rootfs)
    assert (config.entrypoint, config.cmd) == (entrypoint, cmd)
    assert config.working_dir == (None if cmd is None else "/workspace")
    assert config.env == ["PATH=/a:/b", "R=cuda>=12 brand=x", "HOST=${SECRET}", "E="]


def test_an_export_keeps_all_of_the_config_until_enroots_files_are_changed(tmp_path):
    config = ImageConfig(env=["A=two\nlines", "B='q'"], cmd=["x"], user="7", stop_signal="USR1")
    for path, content in enroot.files_for(config).items():
        put(tmp_path, path, content)
    with Root(str(tmp_path)) as rootfs:
        assert enroot.read_config(rootfs) == config
        put(tmp_path, "etc/environment", "NEW=1")
        assert enroot.read_config(rootfs) == ImageConfig(
            env=["NEW=1"], cmd=["x"], user="7", stop_signal="USR1"
        )


def test_a_tag_that_ends_like_a_file_is_still_a_tag():
    assert is_local_image("nvidia+pytorch+24.05.sqsh") and is_local_image("./a:b.sif")
    assert not is_local_image("registry.example/app:v1.sif")
