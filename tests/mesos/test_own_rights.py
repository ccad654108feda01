"""A launch for the team's scheduler is root's work, and follows none of the job's paths with root's rights."""

import shutil

import pytest
from support import eventually
from support.images import link, put
from support.team import holding


@pytest.fixture
def closed(team):
    """A folder that anyone could read, inside one that only Bob may enter."""
    put(private := team.bob.folder / "private", "open/notes", "bob's notes", 0o644)
    shutil.chown(private, 2002), private.chmod(0o700)
    return private / "open"


def on_the_host(team, script, *flags):
    return team.ann.gpuexec("submit", *flags, "--", "sh", "-c", script)


def assert_never_ran(result, phrase):
    assert result.returncode and not result.stdout and phrase in result.stderr, result.stdout + result.stderr


@pytest.mark.parametrize("program", ["crun", "runc"])
def test_nothing_in_the_task_is_root_and_each_command_starts_where_its_user_can(team, closed, program):
    team.configure(f'runtime.program = "{program}"')
    put(
        project := team.ann.folder / "project", "train.sh", "nvidia-smi -L | wc -l; pwd; touch ~/cache", 0o644
    )
    script = "sh train.sh && grep -h ^Uid /proc/[0-9]*/status 2>/dev/null | cut -f3 | sort -u"
    expected = ["1", "/mnt/mesos/sandbox/code", "2001"]
    result = team.submit(team.ann, script, "--gpus=1", f"--code={project}")
    assert result.stdout.split() == expected, result.stderr
    result = on_the_host(team, script, "--gpus=1", f"--code={project}", "--tmpfs=/mnt/scratch")
    assert result.stdout.split()[::2] == expected[::2], result.stderr
    assert team.host.path("/dev/null").stat().st_uid == 0

    assert_never_ran(on_the_host(team, "cat notes", f"--workdir={closed}"), "user 2001 cannot enter")
    flags = f"--volume={team.bob.folder}:/bob:ro", "--workdir=/bob/private/open"
    assert_never_ran(team.submit(team.ann, "cat notes", *flags), "user 2001 cannot enter")


@pytest.mark.parametrize("_team_site", ["box"], indirect=True)
def test_exec_starts_only_where_its_user_can(team, closed):
    job = team.detach(team.ann, "held", holding("held"), f"--volume={team.bob.folder}:/bob:ro")
    eventually(team.started)
    assert team.ann.output("gpuexec", "exec", "-w", "/bob", job, "ls") == "private\n"
    result = team.ann.gpuexec("exec", "-w", "/bob/private/open", job, "cat", "notes")
    assert_never_ran(result, "user 2001 cannot enter")


@pytest.mark.slow
def test_no_mount_point_is_made_on_the_host_or_covers_the_containers_own(team, closed, rootfs):
    bobs, anns = f"--volume={team.bob.folder}:/bob", team.ann.folder
    shutil.copytree(rootfs, anns / "image", symlinks=True)
    link(anns / "image", "/lure", "/bob/private/made"), link(anns / "image", "/mnt", "/bob/private")
    for flags, phrase in [
        ([f"--volume={rootfs}/bin/busybox:/dev/init:ro"], "the container itself needs"),
        ([bobs, "--tmpfs=/bob/private/made"], "inside the mount at /bob"),
        ([f"--volume={team.bob.folder}:/mnt"], "inside the mount at /mnt"),
        ([bobs, f"--image={anns}/image", "--tmpfs=/lure"], "inside the mount at /bob"),
        ([bobs, f"--image={anns}/image"], "inside the mount at /bob"),
    ]:
        assert_never_ran(team.submit(team.ann, "echo ran", *flags), phrase)
    assert_never_ran(on_the_host(team, "echo ran", f"--tmpfs={anns}/image"), "since others can change")
    assert [path.name for path in team.bob.folder.rglob("*")] == ["private", "open", "notes"]


def test_a_volume_is_not_filled_from_where_its_user_cannot_go(team, rootfs):
    shutil.copytree(rootfs, image := team.shared / "operators", symlinks=True)
    put(image, "private/open/notes", "root's notes", 0o644), put(image, "public/notes", "everyone's", 0o644)
    (image / "private").chmod(0o700)
    flags = f"--image={image}", "--tmpfs=/private", "-v=:/private/open:volume", "-v=:/public:volume"
    result = team.submit(team.ann, "cat /public/notes; ls /private/open", *flags)
    assert (result.returncode, result.stdout) == (0, "everyone's"), result.stderr


def test_checkpoints_go_only_where_their_user_could_write(team, closed):
    assert_never_ran(team.submit(team.ann, "echo ran", f"--resume={team.bob.folder}"), "may not write to")
    (roots := team.shared / "roots").mkdir(0o755)
    assert_never_ran(team.submit(team.ann, "echo ran", f"--resume={roots}"), "may not write to")
    assert not list(roots.iterdir())
    assert [path.name for path in team.bob.folder.iterdir()] == ["private"]


def test_a_refusal_tells_nothing_of_a_closed_folder(team, closed):
    (closed / "link").symlink_to("/etc/ssl")
    said = [
        team.submit(team.ann, ":", f"-v={closed}/{name}:/x").stderr for name in ("notes", "absent", "link")
    ]
    assert "cannot read" in said[0] and "cannot read" in said[1] and "/etc/ssl" not in said[2]


@pytest.mark.parametrize("flag", ["--privileged", "--no-init"])
def test_no_policy_opens_what_would_lend_roots_rights(team, flag):
    team.configure('policy.capabilities = ["ALL"]\npolicy.devices = ["/dev"]\npolicy.unconfined = true')
    assert_never_ran(team.submit(team.ann, "echo ran", flag), "only root may")
