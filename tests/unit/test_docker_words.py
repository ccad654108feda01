"""Docker's command lines, as `run` reads them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from support import need

from executor import documents
from executor.cli import main
from executor.cli.flags import docker_flags
from executor.config import Config
from executor.job import publishing
from executor.job.flags import job_from
from executor.job.model import Job
from executor.launch import policy
from isolators.errors import Failure
from isolators.gpu.request import GpuRequest

PAGE = Path(__file__).parents[2] / "docs/docker.md"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(line):
    parser = main._parser(["run"], ["run"])
    ours, command = main._split_for_run(parser, ["run", *shlex.split(line)])
    (args := parser.parse_args(ours)).command = command
    job = job_from(args)
    return args, docker_flags.applied(args, job, Config())[0] if args.has_docker_flags else job


def keys(line):
    """Through a document and back, as a submitted job travels."""
    plain = documents.plain(read(line)[1])
    assert documents.plain(documents.convert(plain, Job, "the job")) == plain
    return {key: list(value) if isinstance(value, tuple) else value for key, value in plain.items()}


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (
            "--runtime nvidia --gpus all -v /h/hub:/root/.cache/huggingface --env 'HF_TOKEN=x' -p 8000:8000 --ipc=host vllm/vllm-openai:latest --model Qwen/Qwen3-0.6B",
            {"image": "vllm/vllm-openai:latest", "command": ["--model", "Qwen/Qwen3-0.6B"], "ipc": "host"},
        ),
        (
            "--gpus all -it --rm --ipc=host --ulimit memlock=-1 --ulimit stack=67108864 nvcr.io/nvidia/pytorch:24.01-py3",
            {"gpus": "all", "rlimits": {"memlock": "unlimited:unlimited", "stack": "67108864:67108864"}},
        ),
        (
            "-d --gpus=all -v ollama:/root/.ollama -p 11434:11434 --name ollama ollama/ollama",
            {"volumes": ["ollama:/root/.ollama:volume"], "name": "ollama"},
        ),
        (
            "--gpus all --shm-size 1g -p 8080:80 -v /d:/data ghcr.io/huggingface/text-generation-inference:3.3.4 --model-id m",
            {"publish": ["8080:80"], "shm_size": 1 << 30},
        ),
        (
            "-it --rm -p 10000:8888 --user 1234 --group-add users -v /w:/home/jovyan/work quay.io/jupyter/base-notebook start-notebook.py",
            {"groups": ["users"], "command": ["start-notebook.py"]},
        ),
        ("img sh -c x --name y -- z --help", {"command": ["sh", "-c", "x", "--name", "y", "--", "z", "--help"]}),
        ("img -- ls", {"command": ["ls"]}),
        ("-itdp80:8 -e=A=1 -eB=2 -h box img", {"publish": ["80:8"], "env": {"A": "1", "B": "2"}, "hostname": "box"}),
        ("--rm=true --read-only=True --init=false img", {"read_only": True}),
        ("--net=bridge img", {"network": "private"}),
        ("--net host -p 1:2 -P img", {"publish": None}),
        ("-P --expose 80 img", {"publish": ["80", "exposed"]}),
        ("--runtime nvidia img", {"gpus": "all"}),
        ("--runtime=nvidia -e NVIDIA_VISIBLE_DEVICES=1,2 img", {"gpus": "device=1,2"}),
        ("--runtime=nvidia --gpus 1 -e NVIDIA_VISIBLE_DEVICES=all img", {"gpus": "1"}),
        ("--device nvidia.com/gpu=0 --device=nvidia.com/gpu=1:0 img", {"gpus": "device=0,1:0", "devices": None}),
        ("--device nvidia.com/gpu=all --device /dev/a:/dev/b:r img", {"gpus": "all", "devices": ["/dev/a:/dev/b:r"]}),
        ("-v /a:/a:ro,Z -v /b:/b:cached -v /c -v v:/d:nocopy img", {"volumes": ["/a:/a:ro", "/b:/b", ":/c:volume", "v:/d:nocopy,volume"]}),
        (
            """--mount type=bind,src=/a,dst=/a,readonly --mount 'source=v,"target=/b,c",ro=false' --mount type=tmpfs,destination=/t,tmpfs-size=1k,tmpfs-mode=700 img""",
            {"volumes": ["/a:/a:ro,bind", "v:/b,c:volume"], "tmpfs": ["/t:mode=700,size=1024"]},
        ),
        ("-m 1g --memory-swap 3g --cpu-quota 50000 --pids-limit -1 -c 5 img", {"swap": 2 << 30, "cpus": 0.5, "pids": 0, "cpu_shares": 5}),
        ("--stop-timeout 3 --storage-opt size=1m img", {"kill_grace": 3, "disk": 1 << 20}),
        ("--log-opt max-size=1m --log-opt max-file=3 img", {"logs": {"destination": None, "max_size": 1 << 20, "backups": 2}}),
        ("--security-opt seccomp=unconfined --security-opt no-new-privileges:false --security-opt label=disable img", {"seccomp": "unconfined", "no_new_privileges": False}),
    ],
)  # fmt: skip
def test_a_docker_line_becomes_the_job_that_it_means(line, wanted):
    found = keys(line)
    assert {key: found.get(key) for key in wanted} == wanted


def test_a_job_file_and_a_relative_folder_keep_their_meaning(tmp_path):
    (tmp_path / "data").mkdir()
    for name, text in ("job.toml", 'image = "a"'), ("job.JSON", '{"image": "a"}'):
        (tmp_path / name).write_text(text)
        found = keys(f"{name} --gpus 1 -v data:/a --mount source=data,target=/b -- ls -l")
        assert (found["image"], found["gpus"], found["command"]) == ("a", "1", ["ls", "-l"])
        assert found["volumes"] == [f"{tmp_path}/data:/a", "data:/b:volume"]
    (tmp_path / "app.tar").touch(), (tmp_path / "ubuntu").touch()
    assert keys("ubuntu")["image"] == "ubuntu"
    assert keys("app.tar ls")["image"] == f"{tmp_path}/app.tar"


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("-1", "all"),
        ("count=2", "2"),
        ("device=all", "all"),
        ('"device=0,2"', "device=0,2"),
        ("device=0,2", "device=0,2"),
        ('device="0,2"', "device=0,2"),
        ("capabilities=utility", "1,capabilities=utility"),
        ('all,"capabilities=compute,utility"', "all,capabilities=compute,utility"),
        ('"capabilities=gpu,video",2,driver=nvidia', "2,capabilities=video"),
        ('"device=1,0","capabilities=compute,video"', "device=1,0,capabilities=compute,video"),
    ],
)
def test_each_spelling_of_gpus(text, plain):
    assert str(GpuRequest.parse(text)) == str(GpuRequest.parse(plain)) == plain


@pytest.mark.parametrize(
    ("entry", "ports"),
    [
        ("80:80", ["80:80/tcp"]),
        ("0.0.0.0:7-8:7-8/UDP", ["7:7/udp", "8:8/udp"]),
        ("80", ["80/tcp"]),
        ("0:80", ["80/tcp"]),
        ("127.0.0.1:80:80", ["127.0.0.1:80:80/tcp"]),
        ("10.0.0.0::80", ["10.0.0.0::80/tcp"]),
        ("http:80", ["http:80/tcp"]),
        ("published=81,target=80,protocol=udp", ["81:80/udp"]),
    ],
)
def test_each_spelling_of_a_port(entry, ports):
    assert list(map(str, publishing.parse([entry]))) == ports
    assert publishing.parse(ports) == publishing.parse([entry])
    assert Job(publish=(entry,)).network_under("host") == "private"


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--init=false --restart always", "neither"),
        ("--pid=host", "gpuexec exec"),
        ("--sig-proxy=false", "Use -d"),
        ("--gpus 2,device=0", "not a GPU request"),
        ("--gpus all,driver=amd", "other than nvidia"),
        ("--gpus 1 --device nvidia.com/gpu=0", "Keep one"),
        ("--device amd.com/gpu=0", "CDI name"),
        ("--device /dev/a:/b", "under /dev"),
        ("--net backend", "-p"),
        ("--ipc container:a", "--ipc host"),
        ("--network none -p 1:1", "can publish no port"),
        ("-p 70000:1", "outside 1 to 65535"),
        ("-p 1-3:1", "to get any free host port, write only 1"),
        ("-p 1-2000", "1024 ports at most"),
        ("-p [::1]:1:1", "IPv6"),
        ("-v /a:/b:rshared", "shared mount"),
        ("-v /a:/b:U", "'u' is not an option"),
        ("--mount type=bind,target=/a", "needs a source"),
        ("--mount source=../a,target=/a", "cannot name a volume"),
        ("--mount target=/a,volume-opt=type=nfs", "type=bind"),
        ("--add-host 'a:1.1.1.1\nb'", "not an IP address"),
        ("--hostname 'a b'", "not a name"),
        ("--platform linux/riscv64", "not this host's"),
        ("--runtime kata", "only crun and runc"),
        ("--memory-swap 1g", "needs -m"),
        ("--restart sometimes", "on-failure"),
        ("--cgroupns host", "only its own"),
        ("--image other", "--image has named"),
        ("--no-such", "unrecognized"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_round(flags, phrase):
    with pytest.raises(Failure, match=re.escape(phrase)) as refusal:
        read(f"{flags} img")
    assert refusal.value.exit_code == 2


def test_every_flag_of_dockers_own_help_works_or_is_refused_by_name_and_is_on_the_page():
    need(shutil.which("docker"), "docker")
    text = subprocess.check_output(["docker", "run", "--help"], text=True)
    flags = set(re.findall(r"-[\w-]+", " ".join(re.findall(r"(?m)^ {2,6}((?:-\w, )?--[\w-]+)", text))))
    [parser] = [parser for parser in main.every_parser() if parser.prog == "gpuexec run"]
    refused = flags - set(parser._option_string_actions)
    assert len(flags) > 90 and "--sysctl" in refused
    assert [
        flag for flag in refused if f"{flag} is not supported" not in str(docker_flags.refusal(flag))
    ] == []
    on_the_page = set(re.findall(r"--[\w-]+", PAGE.read_text()))
    assert {flag for flag in flags if flag.startswith("--")} - on_the_page == set()


def test_a_usual_line_imports_nothing_for_the_rare_flags():
    script = """import sys; from executor.cli import main; from executor.job.flags import job_from
parser = main._parser(["run"], ["run"])
ours, command = main._split_for_run(parser, "run --rm -it --gpus 1 --ipc=host -v /a:/a img python -u x".split())
args = parser.parse_args(ours); args.command = command; job_from(args); print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "executor.cli.run " in loaded and not re.search("docker_|publishing|host_names|detach|csv", loaded)


@pytest.mark.parametrize(
    ("job", "key", "value"),
    [
        ({"ipc": "host"}, "host_ipc", True),
        ({"seccomp": "unconfined"}, "unconfined", True),
        ({"no_new_privileges": False}, "unconfined", True),
        ({"volumes": ["team-a:/a:volume"]}, "volumes", ["team-*"]),
        ({"capabilities": ["ALL"]}, "capabilities", ["all"]),
        ({"devices": ["/dev/zero:/dev/other:r"]}, "devices", ["/dev/zero"]),
    ],
)
def test_each_new_power_is_closed_to_a_frameworks_job_until_the_operator_opens_it(job, key, value):
    job = documents.convert(job, Job, "the job")
    with pytest.raises(Failure, match=f"policy.{key}"):
        policy.check_job(job, True, Config())
    policy.check_job(job, True, documents.convert({"policy": {key: value}}, Config, "the config"))


def test_privileged_needs_every_power_that_it_stands_for():
    opened = {"capabilities": ["ALL"], "devices": ["/dev"], "unconfined": True}
    for left_out in opened:
        config = documents.convert({"policy": {k: v for k, v in opened.items() if k != left_out}}, Config, "")
        with pytest.raises(Failure, match="`privileged` is not open"):
            policy.check_job(Job(privileged=True), True, config)
    policy.check_job(Job(privileged=True), True, documents.convert({"policy": opened}, Config, ""))


PROCESSES = {"processes": [{"name": "a", "command": "true"}]}


def job_of(command, keys, flags):
    Path("job.json").write_text(json.dumps(keys))
    return job_from(main._parsed([command, "job.json", *flags.split()]))


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.parametrize(
    ("keys", "flags", "phrase"),
    [
        ({"restart": "always"}, "--init=false", "neither"),
        (PROCESSES, "--init=false", "neither"),
        ({"init": False}, "--restart always", "neither"),
        (PROCESSES, "--restart always", "single command"),
        (PROCESSES, "--entrypoint sh", "either a command"),
        ({"publish": ["80"]}, "--network none", "can publish no port"),
        ({"network": "none"}, "-p 80", "can publish no port"),
    ],
)
def test_a_flag_that_conflicts_with_the_job_file_is_bad_usage(command, keys, flags, phrase):
    with pytest.raises(Failure, match=f"a flag conflicts with the job: .*{phrase}.*Leave out") as refusal:
        job_of(command, keys, flags)
    assert refusal.value.exit_code == 2


@pytest.mark.parametrize("command", ["run", "submit"])
def test_a_switch_takes_a_value(command):
    job = job_of(command, {}, "--init=false --read-only=true --privileged=false -e=A=false")
    assert (job.init, job.read_only, job.privileged, job.env) == (False, True, False, {"A": "false"})
    with pytest.raises(Failure, match="--init is true or false"):
        job_of(command, {}, "--init=perhaps")


@pytest.mark.parametrize(
    ("entries", "clash"),
    [
        ("85:80 85:81", True),
        ("85:80 127.0.0.1:85:80", True),
        ("84-86:4-6 85:81", True),
        ("85:80 85:80", False),
        ("85:80 85:81/udp", False),
        ("127.0.0.1:85:80 127.0.0.2:85:81", False),
        ("80 81", False),
    ],
)
def test_a_host_port_leads_to_one_place(entries, clash):
    with pytest.raises(Failure, match="port 85 is published twice") if clash else nullcontext():
        publishing.check_distinct(publishing.parse(entries.split()))
