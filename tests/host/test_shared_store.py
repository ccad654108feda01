"""An image is pulled by one host, published in the shared store, and run there by the others."""

import itertools
import json
import os
import random
import shutil
import struct
import subprocess
import threading
import zlib
from contextlib import contextmanager

import pytest
from support import DRIVER, LIB64, assert_refused, eventually, images, need
from support.front import front
from support.images import entry, hard_link, put, symlink, tar_of
from support.services import Registry, password_auth
from support.shared_store import Store, bytes_served, is_locked, publishers
from support.squashfs import loop_devices, squash
from support.team import Team

from executor.images.shared.blocks import unchecked_spans

NOISE = random.Random(1).randbytes(1 << 20)
TEXT = "".join(f"line {number}\n" for number in range(200_000)).encode()
READ = "cat /noise /text | sha256sum"
RIGHT = f"{images.digest(NOISE + TEXT)[7:]}  -"
PATIENT_FOR_5S = 'images.timeout = "5s"'


@pytest.fixture(scope="module")
def registry(_shared_host):
    return Registry(_shared_host, 5000)


@pytest.fixture(scope="module")
def app(registry, base_layer):
    return registry.push_layers("team/app", [base_layer, tar_of(entry("noise", NOISE), entry("text", TEXT))])


@pytest.fixture(scope="module")
def copy_size(registry, app):
    """The bytes of one pull."""
    manifest = json.loads(
        registry._host.output("skopeo", "inspect", "--raw", "--tls-verify=false", f"docker://{app}")
    )
    return sum(layer["size"] for layer in manifest["layers"])


@pytest.fixture(scope="module")
def private(_shared_host, registry, base_layer, workspace):
    guarded = Registry(_shared_host, 5001, password_auth(_shared_host.folder))
    return guarded.push_layers(
        "secret", [base_layer, tar_of(entry("secret", "s3"))], None, "--dest-creds=alice:secret"
    )


@pytest.fixture
def store(app, host, folder):
    return Store(host, folder)


def gated(folder, before="", after=""):
    """A PATH whose mksquashfs is the real one, with shell commands around it."""
    put(
        folder, "bin/mksquashfs", f'#!/bin/sh\n{before}\n{shutil.which("mksquashfs")} "$@" || exit\n{after}\n'
    )
    return f"{folder}/bin:{os.environ['PATH']}:{os.path.dirname(shutil.which('gpuexec'))}"


def pause(folder):
    """Shell commands that say that they have been reached, and then stand still until the gate is opened."""
    os.mkfifo(folder / "gate")
    return f": > {folder}/reached; read _ < {folder}/gate"


def ran_from_the_store(member, image):
    result = member.run(image, READ)
    assert (result.stdout, result.returncode) == (f"{RIGHT}\n", 0), result.stderr
    return not member.has_layers


def assert_pulls_for_itself(member, image, *phrases):
    result = member.run(image, READ)
    assert (result.stdout, result.returncode) == (f"{RIGHT}\n", 0), result.stderr
    assert member.has_layers and len(result.stderr.splitlines()) == 1, result.stderr
    assert all(phrase in result.stderr for phrase in phrases), result.stderr


def overwrite(file, offset, data=b"damage"):
    """Changes bytes as a failing disk would, which leaves the file's size and time as they were."""
    before = file.stat()
    with open(file, "r+b") as opened:
        os.pwrite(opened.fileno(), data, offset)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_second_host_runs_it_where_it_lies(store, registry, app):
    assert store.new_host().says(app, READ) == [RIGHT]
    store.settle()
    [file], before, second = store.files(), bytes_served(registry), store.new_host()
    assert second.says(app, f"{READ}; probe load libcuda.so.1", "--gpus", "1") == [
        RIGHT,
        f"{LIB64}/libcuda.so.1 {DRIVER}",
    ]
    assert not second.has_layers and bytes_served(registry) - before < 4096
    before = bytes_served(registry)
    assert second.says(app, READ, "--pull", "never") == [RIGHT] and bytes_served(registry) == before
    assert [(each["shared"], each["size"]) for each in second.json("image", "ls")["images"]] == [(True, 0)]
    assert_refused(store.new_host().run(app, ":", "--pull", "never"), "pull policy is never")
    eventually(lambda: not loop_devices(file) and not is_locked(file), "the file to be let go")


def test_the_task_starts_and_ends_while_its_image_is_being_published(store, app, folder):
    first = store.new_host(PATH=gated(folder, before=pause(folder)))
    assert first.says(app, READ) == [RIGHT]
    eventually((folder / "reached").exists)
    assert not store.files()
    assert first.gpuexec("image", "gc", "--all").stdout == "" and first.has_layers
    assert first.says(app, READ) == [RIGHT]
    (folder / "gate").write_text("\n")
    store.settle()
    assert ran_from_the_store(store.new_host(), app) and not list(first.state.glob("tasks/*"))


def test_it_is_the_same_root_with_the_same_config(store, registry, base_layer, folder):
    capability = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0).decode(errors="surrogateescape")
    attributes = {"SCHILY.xattr.security.capability": capability, "SCHILY.xattr.user.note": "kept"}
    lower = tar_of(
        *(entry("t"), entry("t/closed", uid=7, gid=8, mode=0o2750), entry("t/gone", "x")),
        *(entry("t/emptied"), entry("t/emptied/old", "x"), entry("t/pipe", type=images.tarfile.FIFOTYPE)),
        entry("t/able", "x", uid=100_000, mode=0o4711, mtime=1234567, pax_headers=attributes),
        *(hard_link("t/twin", "t/able"), symlink("t/link", "able"), entry("t/same", "x")),
        entry("t/gpu", type=images.tarfile.CHRTYPE, devmajor=195, devminor=0),
        *(entry("t/zeros", bytes(1 << 20)), entry("t/caf\udce9", ""), entry("t/many")),
        *(entry(f"t/many/{number:0100}", str(number)) for number in range(600)),
    )
    upper = tar_of(entry("t/.wh.gone", ""), entry("t/emptied/.wh..wh..opq", ""), entry("t/closed/new", "y"))
    config = {
        "Env": ["PATH=/bin", "A=b c"],
        "User": "alice",
        "WorkingDir": "/t",
        "Entrypoint": ["env", "B=1"],
    }
    image = registry.push_layers("odd", [base_layer, lower, upper], config)

    def seen_by(member):
        task = member.spawn(image, 'echo "$A $B $PWD $(id -u)"; read _', "-i", stdin=subprocess.PIPE)
        said = task.stdout.readline()
        pid = max(pid for pid, line in store.host.processes().items() if line.startswith("sh -c echo"))
        root, found, inodes = store.host.path(f"/proc/{pid}/root"), {}, {}
        for path in sorted([root / "tmp", root / "bin/busybox", *(root / "t").rglob("*")]):
            about, name = path.lstat(), str(path.relative_to(root))
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            found[name] = (
                *(about.st_mode, about.st_uid, about.st_gid, int(about.st_mtime), content),
                {key: os.getxattr(path, key) for key in os.listxattr(path, follow_symlinks=False)},
                inodes.setdefault((about.st_dev, about.st_ino), name),
            )
        about = os.stat(f"{root}/")
        task.communicate("\n")
        return (
            said,
            found,
            (about.st_mode, about.st_uid),
            sorted(each["id"] for each in member.json("image", "ls")["images"]),
        )

    from_layers = seen_by(store.new_host())
    store.settle()
    assert seen_by(second := store.new_host()) == from_layers and not second.has_layers
    said, found, *_ = from_layers
    assert said == "b c 1 /t 1000\n" and not {"t/gone", "t/emptied/old", "t/gpu"} & set(found)
    assert (
        found["t/twin"][-1] == "t/able" and len(found["t/able"][-2]) == 2 and found["t/closed"][1:3] == (7, 8)
    )


def test_an_image_that_squashfs_cannot_hold_is_not_published(store, registry, base_layer):
    rules = [(1, 6, -1), (2, 0, 1000), (4, 4, -1), (16, 4, -1), (32, 4, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    headers = {"SCHILY.xattr.system.posix_acl_access": acl.decode(errors="surrogateescape")}
    image = registry.push_layers("acl", [base_layer, tar_of(entry("closed", "x", pax_headers=headers))])
    result = (member := store.new_host()).gpuexec("image", "pull", image)
    assert result.returncode == 0 and "squashfs cannot hold" in result.stderr and not store.files()
    assert f"could not publish {image}" in member.gpuexec("doctor").stdout


def test_results_exports_and_requirements_work_on_it(store, registry, app, base_layer, folder):
    store.fill(app)
    (member := store.new_host()).says(app, "echo more >> /text; echo new > /made", "--name", "writer")
    assert member.gpuexec("cp", "writer:/made", folder / "made").returncode == 0
    assert member.gpuexec("cp", "writer:/text", folder / "text").returncode == 0
    assert ((folder / "made").read_text(), (folder / "text").read_bytes()) == ("new\n", TEXT + b"more\n")
    assert member.gpuexec("image", "export", app, "-o", folder / "app.sqsh").returncode == 0
    assert member.says(folder / "app.sqsh", READ) == [RIGHT]
    store.fill(
        needy := registry.push_layers("needy", [base_layer], {"Env": ["NVIDIA_REQUIRE_CUDA=cuda>=99.0"]})
    )
    assert_refused(member.run(needy, ":", "--gpus", "1"), "cuda>=99.0")
    assert not member.has_layers


def test_a_tag_that_moves_follows_the_pull_policy(store, registry, base_layer):
    def push(word):
        return registry.push_layers("moving", [base_layer, tar_of(entry("word", word))])

    store.fill(image := push("old"))
    assert (early := store.new_host()).says(image, "cat /word") == ["old"]
    store.fill(push("new"))
    assert store.new_host().says(image, "cat /word") == ["new"]
    assert early.says(image, "cat /word") == ["old"]
    assert early.says(image, "cat /word", "--pull", "always") == ["new"] and not early.has_layers


def test_pull_uses_the_store_and_fills_it_from_a_host_that_has_the_layers(store, app):
    store.host.configure("")
    (first := store.new_host()).says(app, ":")
    store.configure()
    said = first.gpuexec("image", "pull", app).stdout
    assert store.files() and said.startswith("sha256:")
    assert (second := store.new_host()).gpuexec("image", "pull", app).stdout == said and not second.has_layers
    store.host.configure("")
    assert not ran_from_the_store(second, app)


def test_eight_hosts_at_once_take_one_copy(store, registry, app, copy_size):
    before, members = bytes_served(registry), [store.new_host() for _ in range(8)]
    tasks = [member.spawn(app, READ) for member in members]
    assert [task.communicate() for task in tasks] == [(f"{RIGHT}\n", "")] * 8
    assert sum(member.has_layers for member in members) == 1
    assert copy_size <= bytes_served(registry) - before <= 1.1 * copy_size


# Each is a call of the publisher's, in the order in which it makes them, and which use of that call.
STEPS = {
    "making the folder": ("mkdir", 1),
    "locking the claim": ("flock", 1),
    "naming the claim": ("link", 1),
    "mounting the layers": ("mount", 1),
    "starting mksquashfs": ("memfd_create", 1),
    "sealing": ("posix_fadvise", 1),
    "flushing": ("fsync", 1),
    "naming the image": ("link", 2),
    "noting its use": ("utime", 1),
}
# Runs gpuexec, and kills the whole publisher just before its child makes a call for the Nth time.
_KILLING = """import fcntl, os, signal, sys
from executor.cli.main import main
from isolators.base import linux
name, wanted, marker = sys.argv[1], int(sys.argv[2]), sys.argv[3]
del sys.argv[1:4]
module = next(each for each in (os, fcntl, linux) if hasattr(each, name))
real, count = getattr(module, name), 0
def is_publisher(pid):
    return open(f"/proc/{pid}/comm").read() == "gpuexec-publish\\n"
def call(*arguments, **options):
    global count
    if is_publisher("self") and is_publisher(os.getppid()) and (count := count + 1) == wanted:
        open(marker, "w").close()
        os.kill(os.getppid(), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments, **options)
setattr(module, name, call)
main()"""


@pytest.mark.parametrize("step", STEPS)
def test_a_publisher_killed_at_any_step_leaves_no_false_image_and_another_takes_over(
    store, app, folder, step
):
    first, (call, count) = store.new_host(), STEPS[step]
    killing = "python", "-c", _KILLING, call, count, folder / "killed"
    assert (
        store.host.output(*killing, "run", "--image", app, "--", "sh", "-c", READ, env=first.env)
        == f"{RIGHT}\n"
    )
    store.settle()
    assert (folder / "killed").exists()
    assert bool(store.files()) == ran_from_the_store(store.new_host(), app) == (step == "noting its use")
    store.settle()
    assert ran_from_the_store(store.new_host(), app)
    assert first.gpuexec("image", "gc", "--shared", "--verify").stdout == ""
    assert {path.name for path in store.files("*")} == {"image.sqsh", "used"}
    assert first.gpuexec("image", "gc", "--all").stdout and not list(first.state.glob("tasks/*"))


def waiting(store, image, count):
    """Starts tasks on more hosts, and returns them once each is waiting for the host that has the claim."""
    members = [store.new_host() for _ in range(count)]
    tasks = [member.spawn(image, READ) for member in members]

    def waits(member):
        return any(
            "waiting for another host" in log.read_text() for log in member.state.glob("history/*/*.log")
        )

    eventually(lambda: all(map(waits, members)), "the other hosts to wait")
    return members, tasks


def assert_one_takes_over(store, members, tasks):
    assert [task.communicate()[0] for task in tasks] == [f"{RIGHT}\n"] * len(tasks)
    assert sum(member.has_layers for member in members) == 1 and store.files()


def test_one_of_those_who_wait_takes_over_from_a_publisher_that_dies_with_half_a_file(store, app, folder):
    store.new_host(PATH=gated(folder, after=f'truncate -s 500000 "$2"; {pause(folder)}')).says(app, ":")
    eventually((folder / "reached").exists)
    victim, others = publishers(store.host)[0], waiting(store, app, 3)
    store.host.sh(f"kill -9 {victim}")
    assert_one_takes_over(store, *others)
    store.settle()
    assert not store.files("partial.*")


@contextmanager
def slow_registry(host, app, drip):
    """Yields the image's name at a front whose first large layer comes a piece at a time, after each `drip`."""
    first = threading.Lock()

    def habit(handler):
        name = handler.path.rpartition("sha256:")[2]
        blob = host.folder / f"registry/docker/registry/v2/blobs/sha256/{name[:2]}/{name}/data"
        if "/blobs/" not in handler.path or blob.stat().st_size < 1 << 20 or not first.acquire(False):
            return False
        handler.reply(200, b"", Content_Length=len(data := blob.read_bytes()))
        for offset in range(0, len(data), piece := len(data) // 8 + 1):
            drip()
            handler.wfile.write(data[offset : offset + piece])
        return True

    with front(host, habit) as (address, _):
        yield f"{address}/{app.partition('/')[2]}", first


def test_a_launch_that_is_killed_during_its_pull_passes_the_claim_on(store, app):
    gate = threading.Event()
    with slow_registry(store.host, app, gate.wait) as (image, begun):
        first = store.new_host().spawn(image, READ)
        eventually(begun.locked)
        others = waiting(store, image, 2)
        first.kill(), first.wait()
        assert_one_takes_over(store, *others)
        gate.set()


def test_a_pull_that_lives_but_stands_still_is_passed(store, app, folder):
    gate = threading.Event()
    store.configure(PATIENT_FOR_5S)
    patient = put(folder, "patient.toml", f'images.shared_store = "{store.path}"')
    with slow_registry(store.host, app, gate.wait) as (image, begun):
        first = store.new_host(GPUEXEC_CONFIG=str(patient)).spawn(image, READ)
        eventually(begun.locked)
        assert_one_takes_over(store, *waiting(store, image, 2))
        gate.set()
        assert first.communicate()[0] == f"{RIGHT}\n"


def test_a_publisher_that_moves_is_waited_for_beyond_the_timeout(store, app, folder):
    store.configure(PATIENT_FOR_5S)
    store.new_host(PATH=gated(folder, before="for _ in $(seq 9); do sleep 1; done")).says(app, ":")
    result = (second := store.new_host()).run(app, READ)
    assert (result.stdout, result.stderr, second.has_layers) == (f"{RIGHT}\n", "", False)


def test_of_two_publishers_at_once_the_first_whole_file_stays(store, app, folder):
    # The first host has all the patience, so its publisher is still there when the second has passed it.
    store.new_host(PATH=gated(folder, after=pause(folder))).says(app, ":")
    eventually((folder / "reached").exists)
    [partial] = store.files("partial.*")
    os.link(partial, folder / "spared")
    store.configure(PATIENT_FOR_5S)
    assert_pulls_for_itself(store.new_host(), app, "has come to a stop")
    eventually(store.files)
    [file] = store.files()
    # With its file put back, the first publisher gets as far as naming it, as if it had won a race.
    os.link(folder / "spared", partial)
    published = file.stat().st_ino
    (folder / "gate").write_text("\n")
    store.settle()
    assert file.stat().st_ino == published and not store.files("partial.*")
    assert ran_from_the_store(store.new_host(), app)


DAMAGE = {
    "cut short": lambda file, _: os.truncate(file, file.stat().st_size // 2),
    "empty": lambda file, _: os.truncate(file, 0),
    "superblock": lambda file, _: overwrite(file, 8),
    "tables": lambda file, _: overwrite(file, struct.unpack_from("<Q", file.read_bytes(), 64)[0] + 9),
    "plain data": lambda file, _: overwrite(file, file.read_bytes().index(NOISE[500_000:500_100])),
    "seal": lambda file, _: overwrite(file, file.stat().st_size - 30),
    "another squashfs": lambda file, rootfs: squash(rootfs, file),
    "a user's": lambda file, _: os.chown(file, 4321, 0),
    "writable by all": lambda file, _: file.chmod(0o666),
    "a link": lambda file, _: file.symlink_to(file.rename(file.parent.parent.parent / "elsewhere")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_untrusted_file_is_never_mounted_and_is_replaced(store, app, rootfs, damage):
    file, member = store.fill(app), store.new_host()
    assert ran_from_the_store(member, app)
    DAMAGE[damage](file, rootfs)
    assert_pulls_for_itself(member, app, str(file), "is not used")
    store.settle()
    assert ran_from_the_store(store.new_host(), app)


def test_another_images_file_does_not_pass_for_this_one(store, registry, app, base_layer):
    store.fill(registry.push_layers("other", [base_layer])).replace(store.fill(app))
    assert_pulls_for_itself(store.new_host(), app, "holds another image")


def test_damage_to_compressed_data_is_a_read_error_until_the_store_is_verified(store, app):
    file, member = store.fill(app), store.new_host()
    # The tables follow the data, of which /text is the last 400 KB.
    overwrite(file, struct.unpack_from("<Q", file.read_bytes(), 64)[0] - 200_000)
    result = member.run(app, "cat /text > /dev/null")
    assert result.returncode == 1 and "Input/output error" in result.stderr
    assert member.gpuexec("image", "gc", "--shared", "--verify").stdout == f"{app}:latest\n"
    assert not ran_from_the_store(member, app)


def test_a_damaged_file_stays_under_the_task_that_runs_it(store, app):
    file = store.fill(app)
    task = store.new_host().spawn(app, f"echo ready; read _; {READ}", "-i", stdin=subprocess.PIPE)
    assert task.stdout.readline() == "ready\n"
    overwrite(file, file.stat().st_size - 30)
    assert_pulls_for_itself(other := store.new_host(), app, "is not used")
    store.settle()
    other.gpuexec("image", "gc", "--shared")
    [aside] = store.files("damaged.*")
    assert task.communicate("\n")[0] == f"{RIGHT}\n"
    eventually(lambda: not is_locked(aside))
    other.gpuexec("image", "gc", "--shared")
    assert not aside.exists() and file.exists()


@pytest.mark.parametrize("which", ["the image's", "the store", "the one above"])
def test_a_folder_that_a_user_can_write_is_not_trusted(store, app, which):
    file = store.fill(app)
    opened = file.parents[["the image's", "the store", "the one above"].index(which)]
    opened.chmod(0o777)
    assert_pulls_for_itself(store.new_host(), app, f"other than root can write to {opened}")


@contextmanager
def mounted(store, *words):
    store.host.output("mount", *words, store.path)
    try:
        yield
    finally:
        store.host.output("umount", "-l", store.path)


def test_a_full_store_costs_a_pull_and_leaves_no_file(store, app):
    with mounted(store, "-t", "tmpfs", "-o", "size=256k,mode=755", "tmpfs"):
        assert_pulls_for_itself(member := store.new_host(), app, "no room", "image gc --shared")
        result = member.gpuexec("image", "pull", app)
        assert result.returncode == 0 and "No space left" in result.stderr
        assert store.host.sh(f"find {store.path} -size +0 -type f") == ""


def test_those_who_wait_for_a_publisher_that_fills_the_store_all_pull_at_once(store, app, folder):
    with mounted(store, "-t", "tmpfs", "-o", "size=64m,mode=755", "tmpfs"):
        store.new_host(PATH=gated(folder, before=pause(folder))).says(app, ":")
        members, tasks = waiting(store, app, 3)
        store.host.sh(f"fallocate -l 63m {store.path}/other; echo > {folder}/gate")
        for member, task in zip(members, tasks, strict=True):
            said, warning = task.communicate()
            assert (
                said == f"{RIGHT}\n" and "another host has failed to publish" in warning and member.has_layers
            )


def test_a_read_only_store_gives_what_it_has(store, registry, app, base_layer):
    store.fill(app)
    new = registry.push_layers(
        "new", [base_layer, tar_of(entry("noise", NOISE), entry("text", TEXT), entry("new"))]
    )
    with mounted(store, "--bind", "-o", "ro", store.path):
        member = store.new_host()
        assert ran_from_the_store(member, app)
        assert_pulls_for_itself(member, new, "Read-only file system")
        assert "cannot publish" in member.gpuexec("doctor").stdout


@contextmanager
def hung(store):
    """Covers the store with a FUSE mount whose server never answers."""
    need(os.path.exists("/dev/fuse"), "FUSE")
    script = f"exec 3<>/dev/fuse; mount -i -t fuse -o fd=3,rootmode=40755,user_id=0,group_id=0 hung {store.path}; echo; read _"
    server = store.host.spawn("sh", "-ec", script, stdin=subprocess.PIPE)
    assert server.stdout.readline(), server.stderr.read()
    try:
        yield
    finally:
        server.communicate("\n")
        store.host.output("umount", "-l", store.path)


def test_a_hung_store_costs_a_wait_and_a_pull_and_a_warm_launch_nothing(store, app):
    store.fill(app)
    used = store.new_host()
    assert ran_from_the_store(used, app)
    store.configure('images.shared_timeout = "1s"')
    with hung(store):
        for member in store.new_host(), used:
            assert_pulls_for_itself(member, app, "no answer for 1 s")
        warm = store.host.run(app, READ, "--pull", "always", env=used.env | {"PYTHONPROFILEIMPORTTIME": "1"})
        assert warm.stdout == f"{RIGHT}\n" and "executor.images.resolve" in warm.stderr
        assert "images.shared" not in warm.stderr and "gpuexec: warning" not in warm.stderr
        assert_refused(used.gpuexec("image", "ls", "--shared"), "no answer for 1 s")
        assert (doctor := used.gpuexec("doctor")).returncode == 1 and "no answer" in doctor.stdout


def test_a_publisher_that_stands_still_ends_itself(store, app, folder):
    store.configure(PATIENT_FOR_5S)
    (member := store.new_host(PATH=gated(folder, before=pause(folder)))).says(app, ":")
    store.settle()
    assert "no progress for 5 s" in member.gpuexec("doctor").stdout and not list(member.state.glob("tasks/*"))


def test_a_pull_with_no_shared_store_imports_none_of_it(host, app, folder):
    cold = host.run(app, ":", env={"GPUEXEC_STATE_DIR": str(folder), "PYTHONPROFILEIMPORTTIME": "1"})
    assert "executor.images.importer" in cold.stderr and "images.shared" not in cold.stderr


def test_a_private_image_is_only_for_those_whom_the_registry_lets_in(private, store, folder):
    login = put(folder, "auth.json", json.dumps({"auths": {"127.0.0.1:5001": {"auth": "YWxpY2U6c2VjcmV0"}}}))
    assert store.new_host(REGISTRY_AUTH_FILE=str(login)).says(private, "cat /secret") == ["s3"]
    store.settle()
    [file] = store.files()
    assert_refused(store.new_host().run(private, "cat /secret"), "wants credentials")
    assert (known := store.new_host(REGISTRY_AUTH_FILE=str(login))).says(private, "cat /secret") == ["s3"]
    assert not known.has_layers
    as_user = "setpriv", "--reuid=4321", "--regid=4321", "--clear-groups"
    assert "Permission denied" in store.host.call(*as_user, "cat", file).stderr
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_file_serves_only_the_repository_that_supplied_it(store, registry, app):
    store.fill(app)
    twin = registry.push(f"docker://{app}", "twin", "--src-tls-verify=false")
    assert not ran_from_the_store(store.new_host(), twin)


def test_a_user_who_is_not_root_pulls_as_before(boot, base_layer, folder):
    user = (host := boot()).as_user(4321)
    (store := Store(host, folder)).fill(image := Registry(host, 5000).push_layers("app", [base_layer]))
    result = user.run(image, "echo ran")
    assert (result.stdout, result.stderr) == ("ran\n", "")
    assert [each["shared"] for each in user.json("image", "ls")["images"]] == [False]
    assert_refused(user.gpuexec("image", "ls", "--shared"), "needs root")
    assert len(store.files()) == 1


@pytest.mark.parametrize("end", ["exits", "dies"])
def test_an_image_is_not_removed_until_the_host_that_runs_it_lets_go(store, app, end):
    file, runner, other = store.fill(app), store.new_host(), store.new_host()
    before = store.host.snapshot()["processes"]
    task = runner.spawn(app, f"echo ready; read _; {READ}", "-i", stdin=subprocess.PIPE)
    assert task.stdout.readline() == "ready\n"
    assert [
        (each["reference"], each["in_use"]) for each in other.json("image", "ls", "--shared")["images"]
    ] == [(f"{app}:latest", True)]
    assert_refused(other.gpuexec("image", "rm", "--shared", app), "is in use")
    assert other.gpuexec("image", "gc", "--shared", "--all").stdout == "" and file.exists()
    if end == "exits":
        assert task.communicate("\n")[0] == f"{RIGHT}\n"
    else:
        # Nothing of that host is left to clean up after the task.
        guards = [
            pid
            for pid, line in store.host.processes().items()
            if pid not in before and "gpuexec-guard" in line
        ]
        store.host.call("kill", "-9", *guards)
        task.kill(), task.wait()
    eventually(lambda: not is_locked(file), "the file to be let go")
    assert other.gpuexec("image", "rm", "--shared", app).stdout == f"{app}:latest\n"
    assert not list(store.path.iterdir())
    assert_refused(runner.run(app, READ, "--pull", "never"), "pull policy is never")
    assert not ran_from_the_store(runner, app)


def test_gc_removes_the_least_recently_used_and_spares_a_publisher(store, registry, app, base_layer, folder):
    kept, member = store.fill(app), store.new_host()
    store.fill(unused := registry.push_layers("unused", [base_layer]))
    assert ran_from_the_store(member, app)
    store.new_host(PATH=gated(folder, after=pause(folder))).says(
        registry.push_layers("late", [base_layer]), ":"
    )
    eventually((folder / "reached").exists)
    assert member.gpuexec("image", "gc", "--shared").stdout == ""
    assert (
        member.gpuexec("image", "gc", "--shared", "--max-size", kept.stat().st_size).stdout
        == f"{unused}:latest\n"
    )
    (folder / "gate").write_text("\n")
    store.settle()
    listed = member.gpuexec("image", "ls", "--shared").stdout.splitlines()
    assert [line.split()[0].partition("/")[2] for line in listed[1:]] == ["late:latest", "team/app:latest"]
    assert member.gpuexec("image", "rm", "--shared", listed[2].split()[1]).stdout == f"{app}:latest\n"


def test_mistakes_are_named(store, app):
    member = store.new_host()
    assert f"{store.path} is root's" in member.gpuexec("doctor").stdout and not list(store.path.iterdir())
    assert_refused(member.gpuexec("image", "rm", "--shared", app), "has no image")
    assert_refused(member.gpuexec("image", "gc", "--verify"), "Add --shared", code=2)
    store.path.rmdir()
    assert_pulls_for_itself(member, app, "does not exist")
    store.path.symlink_to(member.state)
    assert "real path" in member.gpuexec("doctor").stdout
    store.host.configure('images.shared_store = "images"')
    assert_refused(member.run(app, ":"), "shared_store must be", code=2)
    store.host.configure("")
    assert_refused(member.gpuexec("image", "ls", "--shared"), "Set images.shared_store", code=2)


def test_all_that_a_launch_does_not_check_has_a_checksum_of_its_own(own_rootfs, folder):
    for number in range(700):
        put(
            own_rootfs,
            f"many/{number:0100}",
            NOISE[number : number + 100_000] if number % 2 else TEXT[number:][:100_000],
        )
    put(own_rootfs, "mixed", TEXT + NOISE + bytes(1 << 20) + TEXT[:1000])
    os.link(own_rootfs / "mixed", own_rootfs / "twin"), os.mkfifo(own_rootfs / "pipe")
    for name in "pipe", "bin/sh", "many":
        os.setxattr(own_rootfs / name, "trusted.note", b"x", follow_symlinks=False)
    file = squash(own_rootfs, folder / "a.sqsh", "-Xcompression-level", "1", "-p", "null c 666 0 0 1 3")
    with open(file, "rb") as opened:
        spans, data = unchecked_spans(opened.fileno()), opened.read()
    assert spans[0][0] == 0 and sum(spans[-1]) == len(data)
    for span, (end, _) in itertools.pairwise(spans):
        rest = data[sum(span) : end]
        while rest:
            (stream := zlib.decompressobj()).decompress(rest)
            assert stream.eof
            rest = stream.unused_data
    assert sum(length for _, length in spans) < 351 * 100_000 + len(NOISE) + 500_000


def test_a_team_job_runs_from_the_store_as_its_submitter(boot, rootfs, base_layer, folder):
    team = Team(host := boot(), rootfs)
    (store := Store(host, folder)).fill(image := Registry(host, 5000).push_layers("app", [base_layer]))
    result = team.ann.gpuexec("submit", "--image", image, "--", "id", "-u")
    assert result.stdout == "2001\n", result.stderr
    assert [each["shared"] for each in host.json("image", "ls")["images"]] == [True] and len(
        store.files()
    ) == 1


def test_of_an_image_for_several_platforms_this_hosts_is_published(store, registry, base_layer, folder):
    entries, kind = [], "application/vnd.oci.image.index.v1+json"
    for architecture in "s390x", images.architecture():
        images.oci_layout(layout := folder / "layout", [base_layer, tar_of(entry("hello", architecture))])
        [listed] = json.loads((layout / "index.json").read_text())["manifests"]
        entries.append(listed | {"platform": {"os": "linux", "architecture": architecture}})
    index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).encode()
    put(layout, f"blobs/sha256/{images.digest(index)[7:]}", index)
    top = {"mediaType": kind, "digest": images.digest(index), "size": len(index)}
    put(layout, "index.json", json.dumps({"schemaVersion": 2, "manifests": [top]}))
    store.fill(image := registry.push(f"oci:{layout}", "multi", "--all"))
    member, pinned = store.new_host(), f"{image}@{entries[1]['digest']}"
    assert member.says(image, "cat /hello") == member.says(pinned, "cat /hello") == [images.architecture()]
    assert not member.has_layers
