"""Local images and the unpacker, beside a real Docker."""

import gzip
import io
import json
import os
import random
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from support import assert_refused, images
from support.images import entry, hard_link, symlink, tar_of
from support.services import Dockerd

from executor.images.model import ImageError
from executor.images.store.unpack import unpack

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
@pytest.mark.slow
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


@pytest.mark.slow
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


@pytest.mark.parametrize("uid", [0, 4321])
def test_an_implied_folder_keeps_what_it_had_below(boot, base_layer, folder, uid):
    host = boot().as_user(uid) if uid else boot()
    lower = tar_of(
        *(entry(name, mode=0o750, uid=1000) for name in ("a", "a/b", "gone", "emptied", "listed", "hidden")),
        *(entry(name, mode=0o700) for name in ("hidden/c", "a/deleted")),
        entry("emptied/old", ""),
    )
    middle = tar_of(entry(".wh.gone", ""), entry("hidden/.wh..wh..opq", ""), entry("a/deleted/x", ""))
    upper = tar_of(
        *(entry(f"{name}/x", "") for name in ("tmp", "a/b", "gone", "hidden/c", "listed", "new")),
        *(entry(name, "") for name in ("emptied/.wh..wh..opq", "a/.wh.deleted")),
        entry("listed", mode=0o711),
    )
    script = "stat -c '%n %a %u' tmp a a/b emptied hidden gone hidden/c listed new; echo a/* emptied/* tmp/*"
    image, owner = (
        images.docker_archive(folder / "i.tar", [base_layer, lower, middle, upper]),
        0 if uid else 1000,
    )
    expected = [
        *("tmp 1777 0", *(f"{name} 750 {owner}" for name in ("a", "a/b", "emptied", "hidden"))),
        *("gone 755 0", "hidden/c 755 0", "listed 711 0", "new 755 0", "a/b emptied/* tmp/x"),
    ]
    assert host.says(image, script) == expected
    # The upper layer is stored once, and is right on other parents too.
    other = images.docker_archive(folder / "other.tar", [base_layer, tar_of(entry("a", mode=0o701)), upper])
    assert host.says(other, "stat -c %a a a/b") == ["701", "755"]
    host.output("gpuexec", "image", "gc")
    assert host.says(image, script) == expected


def test_a_config_is_read_as_docker_reads_it(docker_host, docker, base_layer, folder):
    config = {
        "cmd": "env",
        "ENV": ["A=set", "PATH=/bin"],
        "user": "1000",
        "Entrypoint": None,
        "Volumes": None,
    }
    image = images.docker_archive(folder / "i.tar", [base_layer], config, variant=None)
    theirs = docker("run", "--rm", "--network=none", docker("load", "-qi", image).split()[-1]).splitlines()
    ours = docker_host.output("gpuexec", "run", "--image", image).splitlines()
    assert {"A=set", "HOME=/home/alice"} <= set(ours) & set(theirs)


def test_zstd_with_the_longest_window(host, base_layer, folder):
    parameters = zstandard.ZstdCompressionParameters(window_log=31, compression_level=1)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    whole = images.docker_archive(folder / "i.tar", [base_layer]).read_bytes()
    (path := folder / "i.tar.zst").write_bytes(data := compressor.compress(whole) + compressor.flush())
    assert zstandard.get_frame_parameters(data).window_size == 1 << 31
    assert host.says(path, "echo ran") == ["ran"]


def test_the_plainest_variant_is_taken_and_an_artifact_is_named(host, base_layer, folder):
    def listed(text, **more):
        images.oci_layout(folder, [base_layer, tar_of(entry("hello", text))])
        return json.loads((folder / "index.json").read_text())["manifests"][0] | more

    ours = {"os": "linux", "architecture": os.uname().machine}
    entries = [
        listed("signature", platform=ours, artifactType="application/vnd.dev.sigstore.bundle.v0.3+json"),
        listed("unnamed", platform=None),
        *(listed(variant, platform=ours | {"variant": variant}) for variant in ("v10", "v9")),
        listed("plain", platform=ours),
    ]
    for expected in "plain", "v9", "v10", "unnamed":
        images.put(folder, "index.json", json.dumps({"manifests": entries}))
        assert host.says(folder, "cat /hello") == [expected]
        entries.pop()
    chart = {"mediaType": "application/vnd.cncf.helm.config.v1+json", "digest": images.digest(b"")}
    images.put(folder, "index.json", json.dumps({"config": chart}))
    assert_refused(host.run(folder, ":"), "not an image, but an artifact", "helm")


@pytest.mark.slow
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


def test_a_time_that_no_file_can_have_becomes_zero(folder):
    layer = unpacked(tar_of(entry("f", "x", mtime=10**30)), folder / "layer")
    assert (layer / "f").stat().st_mtime == 0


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
