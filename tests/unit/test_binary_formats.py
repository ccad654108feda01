"""ELF files and ld.so.cache, checked against this machine's own."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from fuzz.seeds import LIBRARY
from support.images import link, put

from isolators.base import elf, ldcache
from isolators.base.rootfs import Root
from isolators.gpu.driver.driver_files import Scanner

CACHE = Path(ldcache.PATH).read_bytes()


def with_fd(data, reader, *arguments):
    with open(os.memfd_create("elf"), "w+b", buffering=0) as file:
        file.write(data)
        return reader(file.fileno(), *arguments)


def test_a_real_library_and_a_copy_cut_short():
    assert with_fd(LIBRARY, elf.read_elf).soname == "libdl.so.2"
    assert len(with_fd(LIBRARY, elf.read_note, ".note.ABI-tag")) <= 16
    with pytest.raises(elf.ElfError, match="cut short"):
        with_fd(LIBRARY[:-1], elf.read_elf)


def test_ldconfig_reads_what_we_write_and_our_order_is_its_own(tmp_path):
    cache = ldcache.parse(CACHE)
    shuffled = cache._replace(entries=sorted(cache.entries, key=lambda entry: entry.name))
    (tmp_path / "cache").write_bytes(ldcache.serialize(ldcache.with_entries(shuffled, [])))

    def listing(path):
        return re.findall(r"\t.*", subprocess.check_output(["ldconfig", "-p", "-C", path], text=True))

    assert listing(tmp_path / "cache") == listing(ldcache.PATH)


def test_discovery_on_an_arm64_tree(tmp_path):
    def library(machine):
        return LIBRARY[:18] + machine.to_bytes(2, "little") + LIBRARY[20:]

    for stem in ("libcuda", "libnvidia-ml"):
        put(tmp_path, f"/usr/lib/aarch64-linux-gnu/{stem}.so.550.54.15", library(183))
    put(tmp_path, "/usr/lib64/libnvidia-nvvm.so.550.54.15", library(62))
    put(tmp_path, "/usr/lib/aarch64-linux-gnu/libnvidia-egl-gbm.so.1.1.1", library(183))
    put(tmp_path, "/opt/real-smi")
    link(tmp_path, "/usr/bin/nvidia-smi", "/opt/real-smi")
    with Root(str(tmp_path)) as root:
        files = {file.path: file.source for file in Scanner(root, "aarch64").driver("550.54.15")}
        assert not Scanner(root, "x86_64").driver("550.54.15")
    assert files.pop("bin/nvidia-smi") == f"{tmp_path}/opt/real-smi"
    assert set(files) == {
        "lib64/libcuda.so.550.54.15",
        "lib64/libnvidia-ml.so.550.54.15",
        "lib64/libnvidia-egl-gbm.so.1.1.1",
    }
