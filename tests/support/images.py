"""Small root filesystems and archives, made from this machine's busybox and libc."""

import gzip
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import zstandard

from executor.images.manifest import architecture

PROBE = Path(__file__).with_name("probe.c")
ALLOCATOR = Path(__file__).with_name("allocate.c")


def put(root, path, content="", mode=0o755):
    target = Path(root, path.lstrip("/"))
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.write_bytes(content.encode() if isinstance(content, str) else content)
    target.chmod(mode)
    return target


def link(root, path, target):
    (at := Path(root, path.lstrip("/"))).parent.mkdir(parents=True, exist_ok=True)
    at.symlink_to(target)


def make_rootfs(root, compiler="gcc"):
    """busybox, a libc, the probe and `allocate`. It holds no driver."""
    busybox = shutil.which("busybox")
    put(root, "/bin/busybox", Path(busybox).read_bytes())
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        link(root, f"/bin/{name}", "busybox")
    subprocess.run([compiler, "-w", PROBE, "-o", root / "bin/probe"], check=True)
    subprocess.run([compiler, ALLOCATOR, "-o", root / "bin/allocate"], check=True)
    if compiler == "gcc":
        paths = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", root / "bin/probe"], text=True))
        paths += re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", "/bin/bash"], text=True))
        put(root, "/bin/bash", Path("/bin/bash").read_bytes())
        real = shutil.which("ldconfig.real", path="/sbin") or "/sbin/ldconfig"
        put(root, "/sbin/ldconfig", Path(real).read_bytes())
    else:
        paths = [f"/lib/ld-musl-{os.uname().machine}.so.1"]
    for path in paths:
        put(root, path, Path(path).read_bytes())
    put(root, "/etc/passwd", "root:x:0:0::/root:/bin/sh\nalice:x:1000:100::/home/alice:/bin/sh\n", 0o644)
    put(root, "/etc/group", "root:x:0:\nusers:x:100:\nvideo:x:44:alice\n", 0o644)
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    return root


def tar_of_folder(folder):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        tar.add(folder, ".")
    return data.getvalue()


def entry(name, content=None, **fields):
    """A file, or with no content a folder, unless `type` says otherwise."""
    info = tarfile.TarInfo(name)
    info.type, info.mode = (tarfile.DIRTYPE, 0o755) if content is None else (tarfile.REGTYPE, 0o644)
    for key, value in fields.items():
        setattr(info, key, value)
    content = content.encode() if isinstance(content, str) else content or b""
    info.size = len(content) if info.isreg() else 0
    return info, content


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=target)


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=target)


def tar_of(*entries):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for info, content in entries:
            tar.addfile(info, io.BytesIO(content))
    return data.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def config_of(layers, config=None, **top):
    rootfs = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
    image = {"architecture": architecture(), "os": "linux", "config": config or {}, "rootfs": rootfs}
    return json.dumps(image | top).encode()


def docker_archive(path, layers, config=None, *, stored=None, **top):
    """`stored` replaces what the archive holds for the layers, but not their digests."""
    names = [f"{index}/layer.tar" for index in range(len(layers))]
    manifest = json.dumps([{"Config": "config.json", "RepoTags": None, "Layers": names}])
    members = {
        "config.json": config_of(layers, config, **top),
        **dict(zip(names, stored or layers, strict=True)),
    }
    path.write_bytes(
        tar_of(*(entry(name, data) for name, data in (members | {"manifest.json": manifest}).items()))
    )
    return path


def legacy_archive(path, layers, config=None):
    """The layout that a Mesos agent's image folder takes."""
    members, parent = [], None
    for layer in layers:
        name = digest(layer + str((parent, config)).encode())[7:]
        document = {"id": name, "config": config or {}, **({"parent": parent} if parent else {})}
        members += [entry(f"{name}/json", json.dumps(document)), entry(f"{name}/layer.tar", layer)]
        parent = name
    path.write_bytes(tar_of(*members, entry("repositories", json.dumps({path.stem: {"latest": parent}}))))
    return path


def oci_layout(folder, layers, config=None, compression="gzip"):
    def blob(data, kind):
        put(folder, f"blobs/sha256/{digest(data)[7:]}", data, 0o644)
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}

    compress = {"gzip": lambda data: gzip.compress(data, 1, mtime=0), "zstd": zstandard.compress}[compression]
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob(config_of(layers, config), "config.v1+json"),
        "layers": [blob(compress(layer), f"layer.v1.tar+{compression}") for layer in layers],
    }
    index = {"schemaVersion": 2, "manifests": [blob(json.dumps(manifest).encode(), "manifest.v1+json")]}
    put(folder, "index.json", json.dumps(index), 0o644)
    put(folder, "oci-layout", '{"imageLayoutVersion": "1.0.0"}', 0o644)
    return folder
