"""Removing what a task has written, however it has shaped it."""

import os
from concurrent.futures import ThreadPoolExecutor

from isolators.base.storage import remove_tree


def nest(top, depth):
    """Deeper than Python recurses, with a longer path than the kernel takes, and each folder closed."""
    top.mkdir()
    fd = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("folder", dir_fd=fd), os.mkdir("beside", dir_fd=fd), os.mkfifo("file", dir_fd=fd)
        below = os.open("folder", os.O_RDONLY, dir_fd=fd)
        os.fchmod(fd, 0), os.close(fd)
        fd = below
    os.close(fd)


def test_any_depth_goes_with_no_other_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "/absent")
    nest(tmp_path / "top", 1500)
    before = os.listdir("/proc/self/fd")
    remove_tree(str(tmp_path / "top"))
    assert not os.listdir(tmp_path) and os.listdir("/proc/self/fd") == before


def test_two_at_once_remove_it_all(tmp_path):
    nest(tmp_path / "top", 300)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(remove_tree, [str(tmp_path / "top")] * 2))
    assert not os.listdir(tmp_path)


def test_no_link_is_followed(tmp_path):
    (kept := tmp_path / "kept").mkdir(), (kept / "file").touch()
    (top := tmp_path / "top").mkdir(), (top / "link").symlink_to(kept), (tmp_path / "link").symlink_to(kept)
    remove_tree(str(top)), remove_tree(str(tmp_path / "link")), remove_tree(str(tmp_path / "absent"))
    assert not top.exists() and (kept / "file").exists()
