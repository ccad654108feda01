"""What the benchmarks of images share: large OCI layouts, and a first launch beside `docker pull`."""

import hashlib
import json
import os
import subprocess
import time
from itertools import cycle
from pathlib import Path

from isal import igzip
from support import images

from bench.common import family, mebibytes

_STEP = 1 << 20


def libraries(wants_more):
    """Yields a tar of the machine's own libraries, which compress as an image's do."""
    paths = [
        p for p in sorted(Path("/usr/lib").glob("*-linux-gnu/**/*")) if p.is_file() and not p.is_symlink()
    ]
    for index, path in enumerate(cycle(paths)):
        if not wants_more():
            break
        info, content = images.entry(f"lib{index // 1000}/{index}", path.read_bytes()[: 16 * _STEP])
        yield info.tobuf() + content + bytes(-len(content) % 512)
    yield bytes(1024)


def tar_of(folder):
    with subprocess.Popen(["tar", "-cC", folder, "."], stdout=subprocess.PIPE) as tar:
        yield from iter(lambda: tar.stdout.read(_STEP), b"")
    assert tar.returncode == 0


def layout_of(folder, base_layer, chunks):
    """An image of the base and one more gzip layer, which is never whole in memory. `chunks` is handed a function
    that tells how large the layer has become."""
    images.oci_layout(folder, [base_layer])
    plain = hashlib.sha256()
    with open(path := folder / "layer", "w+b") as file:
        with igzip.IGzipFile(fileobj=file, mode="wb", compresslevel=1) as packed:
            for chunk in chunks(file.tell):
                plain.update(chunk), packed.write(chunk)
        size = file.tell()
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    path.rename(folder / "blobs/sha256" / digest)

    def rewritten(descriptor, change):
        document = json.loads((folder / "blobs/sha256" / descriptor["digest"][7:]).read_text())
        change(document)
        data = json.dumps(document).encode()
        images.put(folder, f"blobs/sha256/{images.digest(data)[7:]}", data, 0o644)
        descriptor |= {"digest": images.digest(data), "size": len(data)}

    def add_layer(manifest):
        manifest["layers"].append(manifest["layers"][0] | {"digest": f"sha256:{digest}", "size": size})
        rewritten(manifest["config"], lambda c: c["rootfs"]["diff_ids"].append(f"sha256:{plain.hexdigest()}"))

    index = json.loads((folder / "index.json").read_text())
    rewritten(index["manifests"][0], add_layer)
    (folder / "index.json").write_text(json.dumps(index))
    return folder


def pulled(host, *argv, weigh=False):
    """Seconds, or with `weigh` the peak of its memory. Earlier writes are flushed first."""
    os.sync()
    began, peak = time.perf_counter(), 0
    process = host.spawn("sh", "-c", 'echo $$; exec "$@" > /dev/null', "sh", *argv)
    pid = int(process.stdout.readline())
    while weigh and process.poll() is None:
        peak = max(peak, mebibytes(host, family(host, pid)))
        time.sleep(0.05)
    assert process.wait() == 0, process.stderr.read()
    return peak if weigh else time.perf_counter() - began


def first_launch(host, image, weigh=False):
    result = pulled(host, "gpuexec", "run", "--image", image, "--gpus", "1", "--", "true", weigh=weigh)
    host.output("gpuexec", "image", "rm", image)
    return result


def docker_pull(host, docker, image):
    seconds = pulled(host, "/usr/bin/docker", "pull", image)
    docker("rmi", image)
    return seconds
