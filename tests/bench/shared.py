"""The shared store, with an image of 2 GB in 8 gzip layers. Each host is a state folder of one simulated host."""

import itertools
import os
import shutil
import time
from pathlib import Path
from statistics import median

from support import images
from support.services import Registry
from support.shared_store import Store, bytes_served

from bench.common import Figure, booted, inside
from bench.pull import LAYER_BYTES, LAYERS
from executor.images.shared import seal
from isolators.base import storage

HOSTS, RUNS = 8, 15


def _layers():
    """The machine's own libraries. Each copy of one starts differently, or mksquashfs would keep it only once."""
    paths = sorted(Path("/usr/lib").glob("*-linux-gnu/**/*"))
    files = {p.stat().st_ino: p for p in paths if p.is_file() and not p.is_symlink()}
    numbered = enumerate(itertools.cycle(files.values()))
    for _ in range(LAYERS):
        entries, room = [], LAYER_BYTES
        while room > 0:
            number, path = next(numbered)
            entries.append(images.entry(f"opt/{number}", (b"%d" % number + path.read_bytes())[:room]))
            room -= len(entries[-1][1])
        yield images.tar_of(*entries)


def _at_once(members, image):
    """Returns the seconds until the first and the last of the hosts had run a task."""
    began, tasks, ends = time.perf_counter(), [member.spawn(image, ":") for member in members], {}
    while len(ends) < len(tasks):
        time.sleep(0.02)
        for task in tasks:
            if task.poll() is not None:
                ends.setdefault(task, time.perf_counter() - began)
    assert [task.communicate()[1] for task in tasks] == [""] * len(tasks)
    return min(ends.values()), max(ends.values())


def measure(workspace, base_layer):
    with booted(workspace) as host:
        registry = Registry(host, 5000)
        image = registry.push_layers("big", [base_layer, *_layers()])
        for layout in host.folder.glob("layout-*"):
            shutil.rmtree(layout)
        store = Store(host, host.folder)
        host.configure("")
        os.sync()
        alone, _ = _at_once([puller := store.new_host()], image)
        one_copy = bytes_served(registry)

        store.configure()
        os.sync()
        first, last = _at_once([store.new_host() for _ in range(HOSTS)], image)
        served = bytes_served(registry) - one_copy
        yield Figure(
            f"from the registry when {HOSTS} hosts start one image",
            "MB",
            served / 1e6,
            "one pull",
            one_copy / 1e6,
            most_ratio=1.1,
        )
        yield Figure("the first of those hosts has run its task", "s", first, "one host with no store", alone)
        yield Figure("the last of them has", "s", last)
        store.settle()

        [file], task = store.files(), ("gpuexec", "run", "--image", image, "--gpus", "1", "--", "nvidia-smi")
        with open(file, "rb") as opened:
            sealed = seal.read(opened.fileno(), file.parent.name)
        checked = sum(length for _, length in sealed.spans)
        yield Figure(
            "checked before a host's first mount", "MB", checked / 1e6, "the file", sealed.size / 1e6
        )
        second = store.new_host()
        states = second.state, puller.state
        ours, again, warm = (
            median(each) * 1000 for each in inside(host, "second_hosts", RUNS, file, *states, task)
        )
        assert not second.has_layers
        yield Figure(
            "a second host's first launch of that image", "ms", ours, "a warm launch", warm, most_ratio=2
        )
        yield Figure("that host's next launch", "ms", again, "a warm launch", warm)
    storage.remove_tree(host.folder)
