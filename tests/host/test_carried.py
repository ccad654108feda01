"""Variables, secrets and files on their way into a task."""

import os
from pathlib import Path

import pytest
from support import assert_refused
from support.host import STATE

SECRET = "hunter2-{{task_id}}"


def test_an_env_file_as_people_save_it(host, rootfs, folder):
    text = "# note\r\nexport A=1\r\n\r\n B = two words \r\nC='it''s'\r\nMINE\r\nUNSET\r\nD=x=y#z\r\nE=old"
    (folder / "env").write_bytes(text.encode("utf-16"))
    script, flags = 'echo "$A|$B|$C|$MINE|${UNSET-none}|$D|$E"', ("-e", "E=new", "--env-file", folder / "env")
    assert host.says(rootfs, script, *flags, env={"MINE": "m"}) == ["1|two words|it''s|m|none|x=y#z|new"]


def test_a_secret_reaches_the_task_and_no_file(host, runtime, rootfs, folder):
    (folder / "token").write_text(f"\ufeff{SECRET}\r\n")
    flags = "--secret", f"TOKEN=file:{folder}/token", "--secret", "HOME"
    task = host.start(rootfs, *flags, "--verbose", before='echo "$TOKEN" | rev; echo $HOME')
    assert task.lines == [SECRET[::-1], str(host.folder)]
    assert host.call("grep", "-rlD", "skip", "hunter2", STATE).stdout == ""
    assert "hunter2" not in task.communicate("\n")[1]
    shown = host.run(rootfs, "true", *flags, "--dry-run").stdout
    assert "TOKEN" in shown and "hunter2" not in shown


@pytest.mark.parametrize("has_image", [True, False])
def test_files_are_in_the_working_folder_and_the_users_own(host, rootfs, folder, has_image):
    (folder / "go.sh").write_text("#!/bin/sh\ncat in/data note; touch in/new; stat -c %u note")
    (folder / "go.sh").chmod(0o700)
    (folder / "data").write_text("one\n")
    (folder / "job.toml").write_text('files = ["data:in/data", {path = "note", text = "two\\n"}]')
    flags = folder / "job.toml", "--file", folder / "go.sh", "-u", "1234"
    assert host.says(has_image and rootfs, "./go.sh", *flags) == ["one", "two", "1234"]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--secret A=hunter2", "takes no value"),
        ("--secret ABSENT", "$ABSENT, which is not set"),
        ("--secret A=file:/absent", "cannot read"),
        ("--file /etc", "a folder goes in the image"),
        ("--file /dev/zero", "limit of 512 KiB"),
        ("--file /etc/passwd:../out", "not a file's path"),
        ("--file /etc/passwd --file /etc/group:passwd", "one path"),
        ("--env-file /etc/os-release --env-file /proc/version", "line 1 is not a variable"),
    ],
)
def test_bad_input_gets_one_message(host, flags, phrase):
    result = host.run(None, "true", *flags.split())
    assert_refused(result, phrase, code=2)
    assert "hunter2" not in result.stderr


def test_cp_reads_a_running_tasks_sandbox_and_no_link_leads_out_of_it(host, rootfs, folder):
    script = (
        "cd $MESOS_SANDBOX; mkdir d; echo one > d/f; chmod 4755 d/f; ln -s /etc/passwd d/out; ln -s f d/in"
    )
    task = host.start(rootfs, "--name", "copied", before=f"{script}; ln -s . d/again")
    result = host.gpuexec("cp", "copied:d", folder / "new")
    assert (result.returncode, result.stderr, (folder / "new/f").read_text()) == (0, "", "one\n")
    assert [os.readlink(folder / "new" / name) for name in ("out", "in", "again")] == [
        "/etc/passwd",
        "f",
        ".",
    ]
    assert_refused(host.gpuexec("cp", "copied:d/out", folder), "is a link to /etc/passwd, which is not there")
    assert (folder / "new/f").stat().st_mode & 0o7000 == 0
    assert_refused(host.gpuexec("cp", "copied:d/f", "/absent/f"), "cannot copy to /absent/f")
    assert host.json("ps", "copied")[0]["state"] == "running"
    task.communicate("\n")


def test_cp_copies_each_file_and_folder_once_however_many_links_lead_to_it(host, rootfs, folder):
    script = """cd $MESOS_SANDBOX; mkdir -p d/run0 beside; echo one > d/run0/f; echo two > beside/g
        for i in $(seq 12); do mkdir d/run$i; ln -s ../run$((i-1)) d/run$i/a; ln -s ../run$((i-1)) d/run$i/b; done
        ln -s run0 d/latest; ln -s ../beside d/x; ln -s ../beside d/y; ln -s run0/f d/soft; ln d/run0/f d/hard"""
    task = host.start(rootfs, "--name", "fanned", before=script)
    copy = folder / "d"
    for _ in range(2):
        result = host.gpuexec("cp", "fanned:d/.", copy)
        assert (result.returncode, result.stderr) == (0, "")
    files = [Path(at, name) for at, _, names in os.walk(copy) for name in names]
    assert len(files) == 4 and len({file.stat().st_ino for file in files}) == 2
    assert (copy / "run3/a/b/a/f").read_text() == "one\n" and (copy / "y/g").read_text() == "two\n"
    assert os.readlink(copy / "latest") == "run0"
    task.communicate("\n")
