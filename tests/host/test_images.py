"""Local images and the unpacker, beside a real Docker."""

import gzip
import io
import os
import random
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_refused, images
from support.images import entry, hard_link, symlink, tar_of
from support.services import Dockerd

from executor.images.model import ImageError
from executor.images.unpack import unpack

LIST = """cd /t; find . | sort | while read p; do stat -c '%n %F %a %u:%g %N' "$p"
    if [ -f "$p" ] && [ ! -L "$p" ]; then stat -c '%s %h %Y' "$p"; cat "$p"; echo; fi; done"""
CAPABILITY = "\x01\x00\x00\x02\x00\x04" + "\x00" * 14


@pytest.fixture(scope="module")
def docker_host(boot_for_module):
    return boot_for_module()


@pytest.fixture(scope="module")
def docker(docker_host):
    return Dockerd(docker_host)


def random_layer(rng, number):
    """As a builder writes them: each folder before what is in it."""
    entries, files = [entry("t")], []

    def fill(folder, depth):
        for name in rng.sample("abcde", rng.randint(1, 4)):
            path, owner = (
                f"{folder}/{name}",
                {"uid": rng.choice([0, 7]), "gid": rng.choice([0, 9]), "mtime": rng.randrange(10**9)},
            )
            kind = rng.choice(
                ["folder"] * 3 * (depth < 3) + ["file", "file", "symlink", "hard", "whiteout", "fifo"]
            )
            if kind == "folder":
                entries.append(entry(path, mode=rng.choice([0o755, 0o700, 0o1777, 0o2775]), **owner))
                entries.extend([entry(f"{path}/.wh..wh..opq", "")] * (rng.random() < 0.25))
                fill(path, depth + 1)
            elif kind == "symlink":
                entries.append(symlink(path, rng.choice(["a", "../b", "/t/c", "/absent"])))
            elif kind == "whiteout":
                entries.append(entry(f"{folder}/.wh.{name}", ""))
            elif kind == "fifo":
                entries.append(entry(path, type=tarfile.FIFOTYPE, **owner))
            elif kind == "hard" and files:
                target = rng.choice(files)
                entries.append(
                    entry(
                        path,
                        type=tarfile.LNKTYPE,
                        linkname=target.name,
                        **{k: getattr(target, k) for k in ("uid", "gid", "mode", "mtime")},
                    )
                )
            else:
                entries.append(
                    entry(path, f"layer {number} {path}", mode=rng.choice([0o644, 0o4755, 0o400]), **owner)
                )
                files.append(entries[-1][0])

    fill("t", 0)
    return tar_of(*entries)


@pytest.mark.parametrize("seed", range(12))
def test_the_result_equals_dockers(docker_host, docker, base_layer, folder, seed):
    rng = random.Random(seed)
    archive = images.docker_archive(folder / "i.tar", [base_layer, *(random_layer(rng, n) for n in range(5))])
    name = docker("load", "-qi", archive).split()[-1]
    theirs = docker("run", "--rm", "--network=none", name, "sh", "-c", LIST).splitlines()
    assert len(theirs) > 1 and docker_host.says(archive, LIST) == theirs


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        ([], []),
        ([], ["given"]),
        (["--entrypoint", "echo"], []),
        (["--entrypoint", ""], ["echo", "bare"]),
        (["-u", "7", "-w", "/new", "-e", "A=mine"], []),
    ],
)
def test_an_image_made_by_docker_behaves_as_in_docker(
    docker_host, docker, base_layer, folder, flags, command
):
    (folder / "base.tar").write_bytes(base_layer)
    changes = [
        "ENV A=image",
        "USER alice",
        "WORKDIR /work",
        'CMD ["default"]',
        'ENTRYPOINT ["sh", "-c", "echo $0 $A $PWD $(id -u) $(id -g)"]',
    ]
    docker("import", *(f"--change={change}" for change in changes), folder / "base.tar", "made")
    docker("save", "-o", folder / "made.tar", "made")
    theirs = docker("run", "--rm", "--network=none", *flags, "made", *command)
    assert (
        docker_host.output("gpuexec", "run", "--image", folder / "made.tar", *flags, "--", *command) == theirs
    )


def test_docker_runs_the_executors_own_image(docker, agent_images):
    docker("load", "-i", agent_images / "gpuexec.tar")
    assert "a Mesos agent starts" in docker(
        "run", "--rm", "--network=none", "gpuexec", "gpuexec-executor", "--version"
    )


@pytest.mark.parametrize(
    "form", ["legacy", "gzipped", "layout", "zstd-layout", "oci-archive", "docker-25", "repeated-layer"]
)
def test_every_local_form(host, base_layer, folder, form):
    layers, config, path = (
        [base_layer, tar_of(entry("hello", "hi\n"))],
        {"Cmd": ["cat", "/hello"]},
        folder / "image.tar",
    )
    if form == "legacy":
        images.legacy_archive(path, layers, config)
    elif form == "gzipped":
        path.write_bytes(gzip.compress(images.docker_archive(path, layers, config).read_bytes(), 1))
    elif form == "repeated-layer":
        images.docker_archive(path, [*layers, tar_of(entry(".wh.hello", "")), layers[1]], config)
    else:
        layout = images.oci_layout(folder / "layout", layers, config, "zstd" if "zstd" in form else "gzip")
        if form == "docker-25":
            blobs = {p.read_bytes(): f"blobs/sha256/{p.name}" for p in layout.glob("blobs/sha256/*")}
            names = [blobs[gzip.compress(layer, 1, mtime=0)] for layer in layers]
            images.put(
                layout,
                "manifest.json",
                str([{"Config": blobs[images.config_of(layers, config)], "Layers": names}]).replace("'", '"'),
            )
        path.write_bytes(images.tar_of_folder(layout))
        path = layout if "layout" in form else path
    assert host.output("gpuexec", "run", "--image", path) == "hi\n"


def test_an_archive_that_is_written_again_is_read_again(host, base_layer, folder):
    for text in ("one", "two"):
        assert host.says(
            images.docker_archive(folder / "i.tar", [base_layer, tar_of(entry("x", text))]), "cat /x"
        ) == [text]


def test_125_layers_and_the_limit(host, base_layer, folder):
    layers = [base_layer, *(tar_of(entry(f"n/{n}", ""), entry("top", str(n))) for n in range(128))]
    assert host.says(images.docker_archive(folder / "i.tar", layers[:125]), "ls /n | wc -l; cat /top") == [
        "124",
        "123",
    ]
    assert_refused(host.run(images.docker_archive(folder / "i.tar", layers), ":"), "limit of 128 layers")


def test_an_image_with_no_shell_and_its_stop_signal(host, runtime, base_layer, folder):
    bare = tar_of(entry("echo", Path(shutil.which("busybox")).read_bytes(), mode=0o755))
    image = images.docker_archive(folder / "bare.tar", [bare], {"Entrypoint": ["/echo", "alone"]})
    assert host.output("gpuexec", "run", "--image", image, "--gpus", "1") == "alone\n"
    image = images.docker_archive(folder / "stop.tar", [base_layer], {"StopSignal": "SIGUSR2"})
    task = host.start(image, before="trap 'exit 9' USR2", after="sleep 1000 & wait")
    task.terminate()
    assert task.wait() == 9


def test_an_archive_cannot_claim_a_stored_layer_that_it_does_not_hold(host, base_layer, folder):
    secret = tar_of(entry("secret", "private"))
    host.says(images.docker_archive(folder / "owner.tar", [base_layer, secret]), ":")
    thief = images.docker_archive(folder / "thief.tar", [base_layer, secret], stored=[base_layer, tar_of()])
    assert_refused(host.run(thief, "cat /secret"), "does not match its digest")


def test_bad_archives(host, base_layer, folder):
    whole = images.docker_archive(folder / "i.tar", [base_layer]).read_bytes()
    for data, phrase in (
        (whole[: len(whole) // 2], "not a whole tar archive"),
        (base_layer, "unpack it and name the folder"),
        (
            images.docker_archive(folder / "i.tar", [base_layer], architecture="s390x").read_bytes(),
            "is for linux/s390x",
        ),
        (tar_of(entry("manifest.json", " " * (9 << 20))), "limit of 8 MiB"),
        (tar_of(entry("manifest.json", '[{"x":' * 50_000)), "manifest.json is malformed"),
    ):
        (folder / "bad.tar").write_bytes(data)
        assert_refused(host.run(folder / "bad.tar", ":"), phrase)


def unpacked(data, target):
    target.mkdir()
    unpack(io.BufferedReader(io.BytesIO(data)), str(target))
    return target


def test_attributes_are_kept_but_none_that_steer_the_overlay(folder):
    attributes = {"user.note": "é", "security.capability": CAPABILITY, "trusted.overlay.redirect": "/etc"}
    file = entry(
        "f", "x", uid=5, pax_headers={f"SCHILY.xattr.{name}": value for name, value in attributes.items()}
    )
    layer = unpacked(tar_of(file, entry("null", type=tarfile.CHRTYPE, devmajor=195)), folder / "layer")
    assert {name: os.getxattr(layer / "f", name).decode() for name in os.listxattr(layer / "f")} == {
        "user.note": "é",
        "security.capability": CAPABILITY,
    }
    assert os.listdir(layer) == ["f"]


def test_a_sparse_file_and_a_layer_with_no_padding(folder):
    with open(folder / "holes", "wb") as file:
        file.seek(5 << 20), file.write(b"middle"), file.truncate(9 << 20)
    layer = unpacked(subprocess.check_output(["tar", "-cS", "-C", folder, "holes"]), folder / "sparse")
    assert (layer / "holes").read_bytes() == (folder / "holes").read_bytes()
    assert (unpacked(tar_of(entry("f", "data"))[:516], folder / "short") / "f").read_text() == "data"


NAMES = st.sampled_from(
    [
        "a",
        "b",
        "..",
        "..",
        "outside",
        "victim",
        ".wh.a",
        ".wh.victim",
        ".wh...",
        ".wh..wh..opq",
        "OUTSIDE",
        "",
    ]
)
PATHS = st.lists(NAMES, min_size=1, max_size=4).map("/".join)


@given(
    st.lists(
        st.tuples(st.sampled_from(["file", "folder", "symlink", "symlink", "hard"]), PATHS, PATHS), max_size=8
    )
)
def test_no_layer_reaches_outside_its_folder(workspace, plan):
    with tempfile.TemporaryDirectory(dir=workspace) as name:
        top = Path(name)
        victims = [images.put(top, path, "safe", 0o600) for path in ("victim", "outside/victim", "outside/a")]

        def state():
            paths = [*victims, top / "outside"]
            return sorted(os.listdir(top / "outside")), [
                (s.st_mode, s.st_uid, s.st_nlink, s.st_size, s.st_ctime_ns) for s in map(os.lstat, paths)
            ]

        before, entries = state(), []
        for kind, *paths in plan:
            path, target = (text.replace("OUTSIDE", f"{top}/outside") or "." for text in paths)
            makers = {
                "file": entry(path, "evil", uid=1, mode=0o777),
                "folder": entry(path, uid=1),
                "symlink": symlink(path, target),
                "hard": hard_link(path, target),
            }
            entries.append(makers[kind])
        try:
            unpacked(tar_of(*entries), top / "layer")
        except ImageError as error:
            assert "cannot be made" in str(error)
        assert state() == before and sorted(os.listdir(top)) == ["layer", "outside", "victim"]
