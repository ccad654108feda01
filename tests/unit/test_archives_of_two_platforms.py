"""What `docker save` writes from containerd's store runs on each platform that it holds."""

import json

import pytest
from support.images import config_of, digest, entry, put, tar_of

from executor.images import archive, manifest
from executor.images.model import ImageError

LAYER = tar_of(entry("file", "content"))


def saved(folder, named, held):
    """Its manifest.json names the architectures in `named`. Its index lists two, and it has those in `held`."""

    def blob(data, is_held=True):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        if is_held:
            put(folder, path(data), data)
        return {"digest": digest(data), "size": len(data)}

    def path(data):
        return f"blobs/sha256/{digest(data)[7:]}"

    configs = {name: config_of([LAYER], {"User": name}, architecture=name) for name in ("amd64", "arm64")}
    images = [
        blob({"config": blob(config, name in held), "layers": [blob(LAYER)]}, name in held)
        | {"platform": {"os": "linux", "architecture": name}}
        for name, config in configs.items()
    ]
    put(folder, "index.json", json.dumps({"manifests": [blob({"manifests": images})]}))
    put(
        folder,
        "manifest.json",
        json.dumps([{"Config": path(configs[n]), "Layers": [path(LAYER)]} for n in named]),
    )
    return archive.folder_members(str(folder))


@pytest.mark.parametrize("named", [["amd64"], ["arm64"], ["arm64", "amd64"]])
@pytest.mark.parametrize("ours", ["amd64", "arm64"])
def test_each_host_gets_its_own_image(tmp_path, monkeypatch, named, ours):
    monkeypatch.setattr(manifest, "architecture", lambda: ours)
    assert archive.read_image(saved(tmp_path, named, ["amd64", "arm64"])).config.user == ours


def test_a_platform_that_is_listed_but_was_not_saved_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "architecture", lambda: "amd64")
    with pytest.raises(ImageError, match="is for linux/arm64"):
        archive.read_image(saved(tmp_path, ["arm64"], ["arm64"]))


def test_an_archive_of_two_other_platforms_names_both(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "architecture", lambda: "riscv64")
    with pytest.raises(ImageError, match=r"is for linux/amd64, linux/arm64.*linux/riscv64"):
        archive.read_image(saved(tmp_path, ["arm64", "amd64"], ["arm64", "amd64"]))
