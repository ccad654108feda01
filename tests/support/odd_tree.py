"""Grows an odd tree from a seed, and describes any tree. It shares no code with gpuexec, and runs in tasks.

odd_tree.py grow SEED   fills $GPUEXEC_OUTPUT, and prints its description
odd_tree.py show PATH   prints the description of that folder
"""

import hashlib
import json
import os
import random
import socket
import stat
import subprocess
import sys

NAMES = [
    *(
        b"caf\xe9",
        b"\xff\xfe",
        b"a\nb",
        b"x\r\n\r\nHTTP",
        b" ",
        b"-rf",
        b"...",
        b"%2e%2e",
        b"a+b&c=d?#;",
        b"\\",
    ),
    *("é日本".encode(), b"n" * 255, b"\"'", b"\x1b[2J", b".wh.x", b"*", b"stdout", b"list", b"{{params.x}}"),
]
MODES = 0o644, 0o600, 0o000, 0o400, 0o755, 0o777, 0o111, 0o444
FOLDER_MODES = 0o755, 0o700, 0o555, 0o000, 0o1777, 0o2750
LINKS = b".", b"..", b"/etc/passwd", b"../../../../../../../etc", b"absent", b"\xff\n", b"a/" * 900, b"/"
# Past these a file is no longer in the list, no longer one page of the agent's, and no longer one chunk.
SIZES = 0, 1, 100, 16 << 10, (16 << 10) + 1, (64 << 10) + 1, (1 << 20) + 1


def _write(dice, name):
    with open(name, "wb") as file:
        if dice.random() < 0.2:
            for _ in range(dice.randrange(4)):
                file.seek(dice.choice([1 << 16, 1 << 20, 1 << 34]), os.SEEK_CUR)
                file.write(dice.randbytes(dice.choice(SIZES)))
            file.truncate(file.tell() + dice.choice([0, 1 << 20, 1 << 36]))
        else:
            file.write(dice.randbytes(dice.choice(SIZES)))
    if dice.random() < 0.2:
        os.link(name, b"twin %d" % dice.getrandbits(32))
    os.utime(name, (dice.choice([0, 10**9, 2 * 10**9]),) * 2)
    os.chmod(name, dice.choice(MODES))


def _fill(dice, depth):
    for name in dice.sample(NAMES, dice.randrange(3, 9)):
        kind = dice.random()
        if kind < 0.25 and depth:
            os.mkdir(name), os.chdir(name), _fill(dice, depth - 1), os.chdir("..")
            os.chmod(name, dice.choice(FOLDER_MODES))
        elif kind < 0.45:
            os.symlink(dice.choice([*LINKS, name, dice.choice(NAMES)]), name)
        elif kind < 0.5:
            os.mkfifo(name), os.chmod(name, dice.choice(MODES))
        else:
            _write(dice, name)


def grow(seed):
    dice, top = random.Random(seed), os.environ["GPUEXEC_OUTPUT"]
    os.chdir(top), _fill(dice, 3)
    socket.socket(socket.AF_UNIX).bind("socket")
    for number in range(300):
        os.makedirs(f"many/{number % 30}", exist_ok=True)
        with open(f"many/{number % 30}/{number}", "wb") as file:
            file.write(dice.randbytes(dice.choice([3, 20_000])))
    # It is deeper than Python recurses and than a process has descriptors, or longer than a path.
    depth, name = dice.choice([(1100, "d"), (40, "long" * 60)])
    for _ in range(depth):
        os.mkdir(name), os.chdir(name)
    _fill(dice, 1)
    with open("large", "wb") as file:
        file.write(dice.randbytes(3 << 20))
    return top


def _digest(name, size):
    """Of each block that is not all zeros, so that it is the same whether or not a hole is kept."""
    digest, at = hashlib.sha256(), 0
    with open(name, "rb") as file:
        while at < size:
            try:
                at = os.lseek(file.fileno(), at, os.SEEK_DATA) // 4096 * 4096
            except OSError:
                break
            if (block := os.pread(file.fileno(), 4096, at)).strip(b"\0"):
                digest.update(b"%d %b" % (at, block))
            at += 4096
    return digest.hexdigest()


def _facts(name):
    found = os.lstat(name)
    if stat.S_ISREG(found.st_mode):
        has_holes = found.st_blocks * 512 < found.st_size - (1 << 19)
        return oct(found.st_mode), found.st_size, found.st_mtime_ns, has_holes, _digest(name, found.st_size)
    return oct(found.st_mode), os.readlink(name) if stat.S_ISLNK(found.st_mode) else None


def show(top):
    """Maps each path, with the way to it as a digest, to what is there. `twins` has the hard links."""
    os.chdir(top)
    entries, inodes, trail = {}, {}, [("", os.listdir())]
    while trail:
        way, names = trail[-1]
        if not names:
            trail.pop(), os.chdir("..")
            continue
        name = names.pop()
        entries[key := f"{way}/{name}"] = _facts(name)
        if stat.S_ISDIR((found := os.lstat(name)).st_mode):
            os.chdir(name)
            trail.append((hashlib.sha256(os.fsencode(key)).hexdigest()[:8], os.listdir()))
        else:
            inodes.setdefault(found.st_ino, []).append(key)
    return {"entries": entries, "twins": sorted(sorted(keys) for keys in inodes.values() if keys[1:])}


def description_of(path):
    return json.loads(subprocess.check_output([sys.executable, __file__, "show", path]))


def command(seed):
    return sys.executable, __file__, "grow", str(seed)


def assert_only_whole_files(path, expected):
    """For a copy that was cut short. A folder gets its mode last, and a FIFO just after its name."""
    for key, facts in description_of(path)["entries"].items():
        # No call replaces an entry with a new link, so that takes two, and a kill can come between them.
        if ".gpuexec-partial-" in key:
            continue
        assert key in expected["entries"], key
        assert facts == expected["entries"][key] or not facts[0].startswith(("0o100", "0o101", "0o120")), key


def remove(path):
    subprocess.run(["rm", "-rf", "--one-file-system", path], check=True)


if __name__ == "__main__":
    print(json.dumps(show(grow(int(sys.argv[2])) if sys.argv[1] == "grow" else sys.argv[2])), flush=True)
