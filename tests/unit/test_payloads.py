"""What is made of TaskInfo.data and of the executor's arguments."""

import base64
import json

import pytest

from executor.mesos import arguments
from executor.mesos.payloads import read_payload
from isolators.errors import Failure


def read(data, **declared):
    text = data if isinstance(data, str | bytes) else json.dumps(data)
    return read_payload(text.encode() if isinstance(text, str) else text, declared)


@pytest.mark.parametrize(
    "line",
    [
        "nvidia-smi -L | wc -l",
        "ls|wc",
        "{ a; b; } > log",
        "{\n  /bin/a\n}",
        "[ -f x ] && a",
        '[ "$A" = b ] || a',
        '[ "$A" ] && a',
        "[[ -f x ]] && a",
        "name=x env",
        "command -v python",
        "env A=b c",
        "#!/bin/sh\necho a\necho b",
        """echo '{"command": "x"}' {{hostname}}""",
        '"./my program" a',
        "(cd a; b)",
        "echo é",
    ],
)
def test_plain_text_is_a_command(line):
    payload = read(line)
    assert (payload.job.command, payload.job.inherit, payload.is_ours) == (line, True, False)


def test_a_command_may_be_saved_as_windows_does():
    assert read("a\r\nb\r\n".encode("utf-16")).job.command == "a\nb"


@pytest.mark.parametrize(
    "data",
    [
        '{"command": "a"',
        '\ufeff { "command": "a" ',
        "{not json",
        "{ command: a }",
        "{\n  command = 'a'\n}",
        '"command": "a"}',
        '["nvidia-smi", "-L"]',
        '[ "nvidia-smi" ]',
        '[ {"command": "a"} ]',
        '// the job\n{"command": ',
        json.dumps(json.dumps({"command": "a"})),
        """'{"command": "a"}'""",
        base64.b64encode(b'{"command": "a"}').decode(),
        "# a job\ncommand: nvidia-smi\ngpus: 1",
        'command = "a"',
        'image="a"\ncommand=["b"]',
        "[[processes]]\nname = 'a'",
        "---\nimage: a",
        "Job(name=None, image='a')",
        b"\xff\xfe\xfd",
        b"a\0b",
    ],
)
def test_a_broken_job_is_never_a_command(data):
    with pytest.raises(Failure, match=r"TaskInfo\.data: it (is not|must be a table)"):
        read(data)


def test_our_job_inherits_only_if_it_asks_or_is_cooks():
    assert not read({"command": "a"}).job.inherit
    assert read({"command": "a", "inherit": True}).job.inherit
    assert read({"command": "a"}, COOK_JOB_UUID="1").job.inherit


@pytest.mark.parametrize(
    ("data", "declared"),
    [('{:instance "0"}', {}), ({"id": "/a", "executor": "x", "cmd": "a"}, {"MARATHON_APP_ID": "/a"})],
)
def test_a_payload_that_describes_no_command_leaves_it_to_the_arguments(data, declared):
    job = read(data, **declared).job
    assert (job.command, job.inherit) == (None, True)


@pytest.mark.parametrize(
    ("line", "flags", "command"),
    [("|a | b", [], "a | b"), ("--image x -e 'A=b|c'|a", ["--image", "x", "-e", "A=b|c"], "a")],
)
def test_chronos(line, flags, command):
    payload = read(line)
    assert (list(payload.flags), payload.job.command) == (flags, command)


def test_singularitys_fields():
    artifact = {"name": "a", "filename": "a.txt", "content": "aGk=", "targetFolderRelativeToTask": "conf"}
    payload = read(
        {
            "cmd": "train",
            "extraCmdLineArgs": ["--rate 3", "x"],
            "successfulExitCodes": [0, 3],
            "embeddedArtifacts": [artifact | {"md5sum": "49f68a5c8493ec2c0bf489821c21fc3b"}],
            "user": "alice",
            "sigKillProcessesAfterMillis": 1500,
            "maxTaskThreads": 50,
            "maxOpenFiles": 99,
            "externalArtifacts": [],
            "runningSentinel": None,
            "defaultS3Bucket": "",
            "s3UploaderKeyPattern": "%requestId",
            "serviceLog": "service.log",
        }
    )
    job = payload.job
    assert (job.command, job.user, job.kill_grace, job.pids) == ("train --rate 3 x", "alice", 1.5, 50)
    assert [(file.path, file.base64) for file in job.files] == [("conf/a.txt", b"hi")]
    assert (job.rlimits["nofile"].hard, payload.successful_codes) == (99, (0, 3))
    with pytest.raises(ValueError, match="md5sum"):
        read({"cmd": "a", "embeddedArtifacts": [artifact | {"md5sum": "0"}]})


@pytest.mark.parametrize("key", ["externalArtifacts", "s3Artifacts", "runningSentinel", "somethingNew"])
def test_a_singularity_field_that_cannot_be_honoured_is_refused_by_name(key):
    with pytest.raises(Failure, match=f"has {key}, which"):
        read({"cmd": "a", key: ["x"]})


def test_all_that_singularitys_scheduler_adds_is_accepted():
    """The fields are those of SingularityTaskExecutorData, on a site that has S3 and a CPU limit."""
    added = {
        "s3UploaderAdditionalFiles": [{"filename": "service.log", "checkSubdirectories": False}],
        "defaultS3Bucket": "logs",
        "s3UploaderKeyPattern": "%requestId/%Y/%m/%taskId_%index-%s-%filename",
        "serviceLog": "service.log",
        "serviceFinishedTailLog": "tail_of_finished_service.log",
        "requestGroup": "ml",
        "s3StorageClass": "STANDARD_IA",
        "applyS3StorageClassAfterBytes": 75000,
        "cpuHardLimit": 4,
        "healthcheckOptions": {"uri": "/health", "portIndex": 0, "healthcheckResultFilePath": None},
    }
    assert read({"cmd": "train"} | added) == read({"cmd": "train"})


def test_singularitys_check_of_a_file_is_refused_because_running_would_mean_healthy():
    with pytest.raises(Failure, match=r"has healthcheckOptions\.healthcheckResultFilePath, which"):
        read({"cmd": "a", "healthcheckOptions": {"healthcheckResultFilePath": "up"}})


def test_cmd_beside_keys_of_ours_is_a_misspelt_job():
    with pytest.raises(Failure, match="`cmd` is not a known key"):
        read({"cmd": "a", "image": "b"})


@pytest.mark.parametrize(
    ("words", "command"),
    [
        ("--image x a --image y -h --version", "a --image y -h --version"),
        ("--image=x -- -a -- b", "-a -- b"),
        ("--image x a -- b", "a -- b"),
        ("--image x", ""),
    ],
)
def test_the_commands_own_flags_are_never_ours(words, command):
    given = arguments.parse(words.split())
    assert (given.flags.image, given.command, given.unknown) == ("x", command.split(), [])


def test_after_an_unknown_flag_nothing_is_taken_for_a_command_or_for_our_flag():
    given = arguments.parse(["--imgae", "x", "a", "--version"])
    assert (given.command, given.unknown[0]) == ([], "--imgae")
