"""What a plain command finds when it starts. Each test holds for gpuexec and for Mesos's own executor."""

import base64
import os
import re
import uuid

import pytest
from support import images
from support.cluster import docker_image
from support.images import put
from support.plain_tasks import (
    HOST_GROUP,
    MESOS_EXECUTOR,
    MINORS,
    NOBODY,
    ROLE,
    answers,
    asking,
    environment,
    in_both_roots,
    output,
)

SANDBOX_IN_IMAGE = "/mnt/mesos/sandbox"


def secret(text):
    return {"type": "VALUE", "value": {"data": base64.b64encode(text.encode()).decode()}}


def can_write(path):
    return f"if (echo written >{path}) 2>/dev/null; then echo yes; else echo no; fi"


def host_volume(path, target, mode):
    return {"host_path": str(path), "container_path": target, "mode": mode}


def sandbox_volume(path, target, mode):
    source = {"type": "SANDBOX_PATH", "sandbox_path": {"type": "SELF", "path": path}}
    return {"source": source, "container_path": str(target), "mode": mode}


def persistent_volume(name, mode):
    disk = {"persistence": {"id": name}, "volume": {"container_path": "store", "mode": mode}}
    return {"name": "disk", "type": "SCALAR", "scalar": {"value": 10}, "role": ROLE, "disk": disk}


@in_both_roots
def test_each_task_can_use_exactly_its_own_gpus(plain, rootfs, image):
    probe = "probe" if image else rootfs / "bin/probe"
    nodes = " ".join(f"/dev/nvidia{minor}" for minor in MINORS)
    script = (
        f"nvidia-smi -L; {probe} cuda; {probe} open {nodes}; echo ready; until [ -e go ]; do sleep 0.1; done"
    )
    tasks = {count: plain.start(script, image, gpus=count) for count in (1, 2)}
    for task in tasks.values():
        task.wait_for_output("ready")
    held = set()
    for count, task in tasks.items():
        (task.sandbox / "go").touch()
        said = "\n".join(output(task))
        uuids = re.findall(r"UUID: (GPU-[\w-]+)", said)
        assert len(uuids) == count and f"error=0 devices={count}" in said
        # A simulated GPU's UUID ends with its index.
        assert set(re.findall(r"nvidia(\d) allowed", said)) == {str(MINORS[int(u[-1])]) for u in uuids}
        held.update(uuids)
        record = plain.cluster.record_of(task.id)
        assert (record and record["gpus"]) == (uuids if plain.cluster.executor == "gpuexec" else None)
    assert len(held) == 3


if MESOS_EXECUTOR.exists():

    def test_a_task_with_no_gpu_runs_under_mesoss_own_executor(plain):
        task = plain.start("readlink /proc/$PPID/exe", gpus=0)
        in_image = plain.start("cat /in-image", "plain", gpus=0)
        assert output(task) == [str((MESOS_EXECUTOR / "mesos-executor").resolve())]
        assert output(in_image) == ["plain"]
        assert not plain.cluster.record_of(task.id) and not plain.cluster.record_of(in_image.id)


@in_both_roots
def test_a_task_starts_in_its_sandbox_beside_its_fetched_files(plain, folder, image):
    tool = images.put(folder, "tool", "#!/bin/sh\necho ran\n", 0o644)
    (archive := folder / "data.tar").write_bytes(images.tar_of(images.entry("unpacked", "from the archive")))
    script = asking(
        folder="pwd -P",
        sandbox="echo $MESOS_SANDBOX",
        tool="./tool",
        data="cat $MESOS_SANDBOX/unpacked",
        root="cat /in-image 2>/dev/null || echo host",
        sees_host=f"test -e {tool} && echo yes",
        devices="for name in null zero full random urandom; do test -c /dev/$name && printf +; done",
        stdin="cat",
    )
    uris = [{"value": str(tool), "executable": True}, {"value": str(archive)}]
    task = plain.start({"value": f"{script}\necho kept >made; echo complaint >&2", "uris": uris}, image)
    said, sandbox = answers(task), SANDBOX_IN_IMAGE if image else str(task.sandbox)
    assert said == {
        "folder": sandbox,
        "sandbox": sandbox,
        "tool": "ran",
        "data": "from the archive",
        "root": image or "host",
        "sees_host": "" if image else "yes",
        "devices": "+++++",
        "stdin": "",
    }
    assert task.read("made") == "kept\n"
    assert "complaint" in task.read("stderr").splitlines()


@in_both_roots
def test_the_tasks_variables_beat_the_images_which_beat_the_agents(plain, image):
    own = {"IMAGE_TASK": "task", "AGENT_TASK": "task", "ODD": "a 'b' \"c\" $d {{e}} =é", "EMPTY": ""}
    hidden = {"type": "SECRET", "secret": secret("hush")}
    variables = environment(**own, HIDDEN=hidden, MESOS_ALLOCATION_ROLE="forged")
    command = {"shell": False, "value": "env", "arguments": ["env"], "environment": variables}
    task = plain.start(command, image)
    said = answers(task)
    expected = own | {
        "HIDDEN": "hush",
        "AGENT": "agent",
        "IMAGE": "image" if image else None,
        "IMAGE_AGENT": "image" if image else "agent",
        "MESOS_ALLOCATION_ROLE": ROLE,
        "MESOS_FRAMEWORK_ID": plain.id,
        "MESOS_EXECUTOR_ID": task.id,
        "MESOS_AGENT_ENDPOINT": "127.0.0.1:5051",
    }
    assert {name: said.get(name) for name in expected} == expected
    assert "hush" not in task.read("stderr")


@in_both_roots
def test_a_shell_line_ignores_arguments_and_an_argv_meets_no_shell(plain, plain_cluster, image):
    line = "for n in 1 2; do echo $n $#; done | tr 12 ab >out; cat <out"
    shell = plain.start({"value": line, "arguments": ["unused", "too"]}, image)
    words = ["printf", r"[%s]\n", "two words", "$HOME", "*", ""]
    argv = plain.start({"shell": False, "value": "printf", "arguments": words}, image)
    program = {"shell": False, "value": "/bin/bash", "arguments": ["other-name", "-c", "echo $0"]}
    renamed = plain.start(program, image)
    assert output(shell) == ["a 0", "b 0"]
    assert output(argv) == ["[two words]", "[$HOME]", "[*]", "[]"]
    # An OCI runtime cannot give a program another name for itself, and the manual says so.
    assert output(renamed) == [{"mesos": "other-name", "gpuexec": "/bin/bash"}[plain_cluster.executor]]


@pytest.mark.parametrize(
    ("image", "default", "with_arguments"),
    [("entry", "entry cmd", "entry mine"), pytest.param("cmd", "cmd", "mine", marks=pytest.mark.slow)],
)
def test_an_images_command_runs_only_if_the_task_names_none(plain, image, default, with_arguments):
    commands = [
        {"shell": False},
        {"shell": False, "arguments": ["mine"]},
        {"shell": False, "value": "/bin/echo", "arguments": ["echo", "argv"]},
        {"value": "echo shell"},
    ]
    tasks = [plain.start(command, image) for command in commands]
    assert [output(task) for task in tasks] == [[default], [with_arguments], ["argv"], ["shell"]]


def test_an_images_working_folder_counts_but_its_user_does_not(plain):
    task = plain.start(asking(folder="pwd", uid="id -u", sandbox="echo $MESOS_SANDBOX"), "settled")
    assert answers(task) == {"folder": "/tmp", "uid": "0", "sandbox": SANDBOX_IN_IMAGE}


@in_both_roots
def test_the_commands_user_beats_the_frameworks_and_has_the_hosts_groups(new_plain, folder, image):
    os.chown(put(folder, "shared", "the crew's", 0o040), 0, HOST_GROUP)
    script = asking(
        ids="echo $(id -u) $(id -g)",
        # Without root a user namespace shows no group but the first, and the others still count.
        groups="id -G" if image else f"cat {folder}/shared",
        sandbox=can_write("made"),
        etc=can_write("/etc/made"),
        gpus="nvidia-smi -L | grep -c GPU-",
    )
    framework = new_plain(user="nobody")
    task, as_root = framework.start(script, image), framework.start({"value": "id -u", "user": "root"}, image)
    said = answers(task)
    assert set(said.pop("groups").split()) == ({f"{NOBODY}", f"{HOST_GROUP}"} if image else {"the", "crew's"})
    assert said == {"ids": f"{NOBODY} {NOBODY}", "sandbox": "yes", "etc": "no", "gpus": "1"}
    assert (task.sandbox / "made").stat().st_uid == NOBODY
    assert output(as_root) == ["0"]


@in_both_roots
def test_root_has_the_agents_capabilities_and_another_user_has_none(plain, image):
    script = "grep -E '^Cap(Eff|Bnd)' /proc/self/status"
    root, nobody = plain.start(script, image), plain.start({"value": script, "user": "nobody"}, image)
    agents = plain.host.sh(script).splitlines()
    assert output(root) == agents
    assert output(nobody) == [f"CapEff:\t{0:016}", agents[1]]


@in_both_roots
def test_rlimits_reach_the_task_and_one_with_no_values_is_unlimited(plain, image):
    limits = [
        {"type": "RLMT_NOFILE", "soft": 300, "hard": 400},
        {"type": "RLMT_CPU", "soft": 500, "hard": 600},
        {"type": "RLMT_CORE"},
    ]
    script = asking(
        files="echo $(ulimit -Sn) $(ulimit -Hn)", cpu="echo $(ulimit -St) $(ulimit -Ht)", core="ulimit -Sc"
    )
    task = plain.start(script, image, container={"rlimit_info": {"rlimits": limits}})
    assert answers(task) == {"files": "300 400", "cpu": "500 600", "core": "unlimited"}


@pytest.mark.slow
@in_both_roots
def test_a_task_that_passes_an_rlimit_fails(plain, image):
    limits = {"rlimit_info": {"rlimits": [{"type": "RLMT_CPU", "soft": 3, "hard": 3}]}}
    end = plain.start("while :; do :; done", image, container=limits).until("TASK_FAILED")
    assert end.message == "Command terminated with signal Killed"


@in_both_roots
def test_host_sandbox_and_secret_volumes_are_mounted_in_their_modes(plain, folder, image):
    for name in "rw/given", "ro/given", "file":
        images.put(folder, name, name)
    # With no image, an absolute mount point must be on the host already.
    absolute, alias, locked = points = [folder / name for name in ("absolute", "alias", "locked")]
    for point in points:
        point.mkdir()
    volumes = [
        host_volume(folder / "rw", str(absolute), "RW"),
        host_volume(folder / "ro", "relative", "RO"),
        host_volume(folder / "file", "one-file", "RO"),
        sandbox_volume("inner", alias, "RW"),
        sandbox_volume("inner", locked, "RO"),
        {"source": {"type": "SECRET", "secret": secret("hush")}, "container_path": "key", "mode": "RO"},
    ]
    script = asking(
        read=f"for path in {absolute}/given relative/given one-file key; do printf '%s ' $(cat $path); done",
        host_rw=can_write(f"{absolute}/new"),
        host_ro=can_write("relative/new"),
        file_ro=can_write("one-file"),
        sandbox_rw=can_write(alias / "new"),
        sandbox_ro=can_write(locked / "other"),
        shared=f"cat {locked}/new",
    )
    task = plain.start(script, image, container={"volumes": volumes})
    assert answers(task) == {
        "read": "rw/given ro/given file hush ",
        "host_rw": "yes",
        "host_ro": "no",
        "file_ro": "no",
        "sandbox_rw": "yes",
        "sandbox_ro": "no",
        "shared": "written",
    }
    assert (folder / "rw/new").read_text() == task.read("inner/new") == "written\n"
    assert not any(plain.host.path(absolute).iterdir())


@pytest.mark.slow
@in_both_roots
def test_an_image_can_be_a_volume(plain, image):
    volume = {"image": docker_image("cmd"), "container_path": "other", "mode": "RO"}
    script = asking(read="cat other/in-image", write=can_write("other/new"))
    assert answers(plain.start(script, image, container={"volumes": [volume]})) == {
        "read": "cmd",
        "write": "no",
    }


@in_both_roots
def test_a_persistent_volume_outlives_its_task_and_can_be_read_only(plain, image):
    disks = [persistent_volume(name := uuid.uuid4().hex, "RW")]
    assert output(plain.start(can_write("store/first"), image, disks=disks, creates=disks)) == ["yes"]
    script = asking(read="cat store/first", write=can_write("store/second"))
    second = plain.start(script, image, disks=[persistent_volume(name, "RO")])
    assert answers(second) == {"read": "written", "write": "no"}


@pytest.mark.slow
@in_both_roots
def test_another_user_can_write_to_its_sandbox_and_persistent_volumes(plain, folder, image):
    disks, volumes = [persistent_volume(uuid.uuid4().hex, "RW")], [sandbox_volume("inner", folder, "RW")]
    command = {
        "value": asking(store=can_write("store/new"), alias=can_write(folder / "new")),
        "user": "nobody",
    }
    task = plain.start(command, image, disks=disks, creates=disks, container={"volumes": volumes})
    assert answers(task) == {"store": "yes", "alias": "yes"}
