"""What `gpuexec run` gives a task of a project, of its parameters, and of a volume's bare name."""

import pytest
from support import assert_refused
from support.images import docker_archive, put
from support.projects import DESCRIBE, git, odd_project

UID = 4321
LIST = "find . -type f | sort"


@pytest.fixture(scope="module", autouse=True)
def user(_shared_host):
    return _shared_host.as_user(UID)


def test_any_name_and_mode_arrives(host, runtime, rootfs, folder):
    expected = odd_project(folder)
    result = host.run(rootfs, DESCRIBE, "--code", folder, "-u", "alice")
    assert (result.stdout, result.stderr) == (expected, "")


def test_under_sudo_the_callers_ignore_file_counts_and_no_program_of_the_checkouts_runs(host, rootfs, folder):
    for name in "p/train.py", "p/.env", "p/a.log", "p/kept.log":
        put(folder, name)
    git(top := folder / "p", "init"), git(top, "add", "kept.log"), put(top, ".git/info/exclude", "*.log")
    git(top, "config", "core.fsmonitor", put(folder, "hook", f"#!/bin/sh\ntouch {folder}/ran"))
    (
        put(folder, "home/.config/git/ignore", ".env"),
        put(folder, "passwd", f"a:x:777:777::{folder}/home:/bin/sh\n"),
    )
    host.output("chown", "-R", "778", top)
    with_account = "unshare", "-m", "sh", "-ec", 'mount --bind passwd /etc/passwd; exec "$@"', "sh"
    command = "gpuexec", "run", "--image", rootfs, "--code=p", "--", "sh", "-c", LIST
    sent = host.output(*with_account, *command, cwd=folder, env={"SUDO_UID": "777", "XDG_CONFIG_HOME": ""})
    assert sent.split() == ["./kept.log", "./train.py"] and not (folder / "ran").exists()


def test_without_root_another_users_checkout_is_sent_unless_its_rules_cannot_be_read(host, user, folder):
    put(folder, "train.py"), put(folder, ".env"), git(folder, "init")
    rules = put(folder, ".git/info/exclude", ".env", 0o644)
    command = "run", "--code", folder, "--", "sh", "-c", LIST
    result = user.gpuexec(*command)
    assert result.stdout == "./train.py\n", result.stderr
    for closed in rules, rules.parent, folder / ".git/config", folder / ".git":
        closed.chmod(0o700)
        assert_refused(user.gpuexec(*command), "cannot send the code", code=2)
        closed.chmod(0o755)


@pytest.mark.parametrize("flags", [[], ["--code=p"]])
def test_what_the_job_leaves_out_stays_out_beside_the_output(host, rootfs, folder, flags):
    for name in "p/train.sh", "p/private/key", "p/results/old":
        put(folder, name)
    put(folder, "job.toml", f'command = "{LIST}"\ncode = {{source = "p", without = "p/private"}}')
    command = "gpuexec", "run", "job.toml", "--image", rootfs, "--output=p/results", *flags
    assert host.output(*command, cwd=folder) == "./train.sh\n"


def test_a_value_is_text_or_is_refused_before_anything_runs(host, rootfs, base_layer, folder):
    value = "it's; $(id) *"
    flag = f"--param=p={value}"
    assert host.run(rootfs, 'echo {{params.p}} "{{params.p}}"', flag).stdout == f"{value} {value}\n"
    assert_refused(host.run(rootfs, "eval echo {{params.p}}", "--param=p=1,a b"), "of eval", code=2)
    image = docker_archive(folder / "image.tar", [base_layer], {"Entrypoint": ["sh", "-c"]})
    result = host.gpuexec("run", "--image", image, flag, "--", "echo {{params.p}}")
    assert_refused(result, "ENTRYPOINT", "$GPUEXEC_PARAM_P", code=2)


def test_a_name_of_both_a_volume_and_a_folder_is_refused(host, rootfs, folder):
    put(folder, "models/of-folder"), put(folder, "job.toml", 'volumes = ["models:/m:ro"]\ncommand = "ls /m"')
    assert host.says(rootfs, "ls /m", "-v", "models:/m", cwd=folder) == ["of-folder"]
    host.says(rootfs, "touch /m/of-volume", "-v", "models:/m")
    assert_refused(
        host.run(rootfs, "ls /m", "-v", "models:/m", cwd=folder), "both a named volume and", code=2
    )
    result = host.gpuexec("run", folder / "job.toml", "--image", rootfs)
    assert_refused(result, "./models:/m:ro for the path", "models:/m:ro,volume for the volume", code=2)
    for volume, found in ("./models:/m:ro", "of-folder"), ("models:/m:ro,volume", "of-volume"):
        assert host.says(rootfs, "ls /m", "-v", volume, cwd=folder) == [found]
    host.output("gpuexec", "volume", "rm", "models")
