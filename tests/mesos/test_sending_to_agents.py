"""A project, a sweep's values and `exec`'s variables reach a task on real Mesos as they were."""

import json
import os

import pytest
from support import assert_refused, eventually
from support.images import put
from support.projects import DESCRIBE, odd_project
from support.services import Registry
from support.sshd import start_sshd

IMAGE = "--taskfs", "driverless"


@pytest.mark.parametrize("way", ["job", "folder", "registry"])
def test_any_name_and_mode_arrives(fleet, folder, request, way):
    expected, store = odd_project(folder / "p", 0 if way == "job" else 300_000), folder / "store"
    store.mkdir()
    if way == "registry":
        request.addfinalizer((registry := Registry(fleet.host, 5000)).stop)
        store = f"{registry.address}/team/code"
    config = put(folder, "config.toml", f'submit.code_store = "{store}"')
    result = fleet.submit(
        "--config", config, *IMAGE, "--code", folder / "p", "-u", "1000", "--", "sh", "-c", DESCRIBE
    )
    assert result.stdout == expected, result.stderr


def test_each_value_of_a_sweep_stays_text(fleet, folder):
    values = ['it\'s; "$(id)" *\nEOF', "", "{{hostname}} {{ports.none}}"]
    script = """printf '<%s>' {{params.p}} '{{params.p}}' "$1" "$GPUEXEC_PARAM_P" >$GPUEXEC_OUTPUT/seen"""
    keys = {"command": ["sh", "-c", script, "sh", "{{params.p}}"], "params": {"p": values}}
    result = fleet.submit(put(folder, "job.json", json.dumps(keys)), *IMAGE, "--output", folder / "out")
    assert result.returncode == 0, result.stderr
    assert [(folder / f"out/{n}/seen").read_text() for n in range(3)] == [
        f"<{value}>" * 4 for value in values
    ]


def test_submit_says_that_a_bare_name_is_taken_for_a_folder(fleet, folder):
    put(folder, "models/a")
    result = fleet.submit(*IMAGE, "-v", "models:/m", "--", "ls", "/m", cwd=folder)
    assert result.stdout == "a\n" and "models:/m:volume for the volume" in result.stderr


@pytest.fixture
def client(fleet, folder):
    """The variables of a client that is as one on another machine, and whose job `idle` is running."""
    server, config = start_sshd(fleet.host, folder, "127.0.0.2", "127.0.0.3")
    env = {"GPUEXEC_STATE_DIR": f"{folder}/state", "GPUEXEC_CONFIG": str(put(folder, "config.toml", config))}
    try:
        fleet.submit("--detach", *IMAGE, "--name=idle", "--", "sleep", "1000", env=env)
        yield env
        fleet.host.output("gpuexec", "kill", "idle", env=env)
    finally:
        server.kill(), server.wait()


def test_the_values_of_exec_are_on_no_command_line(fleet, folder, client):
    host, value = fleet.host, "hunter2 'a' \"$(id)\"\r\n\x03 é " + "x" * 9000

    def command_lines():
        return host.call("sh", "-c", "cat /proc/[0-9]*/cmdline").stdout

    def start(flags, script, **options):
        variables = "-e", "A", "--env-file", put(folder, "env", "B=hunter3")
        words = "gpuexec", "exec", *flags, *variables, "idle", "sh", "-c", script
        return host.spawn(*words, env=client | {"A": value}, **options)

    expected = host.output("sh", "-c", 'printf %s "$A" hunter3 | md5sum', env={"A": value}).strip()
    for flags in [], ["-i"], ["-t"], ["-i", "-t"]:
        script = 'printf %s "$A" "$B" | md5sum; until rm /tmp/go 2>/dev/null; do sleep 0.05; done; '
        reader, writer = os.pipe()
        process = start(
            flags, script + ("read -r line; exit $line" if "-i" in flags else "exit 7"), stdin=reader
        )
        assert process.stdout.readline().strip() == expected, process.stderr.read()
        assert "--env-json=" in (lines := command_lines()) and "hunter" not in lines
        os.write(writer, b"7\n"), host.output("gpuexec", "exec", "idle", "touch", "/tmp/go", env=client)
        assert process.wait() == 7
        os.close(reader), os.close(writer)

    process = start([], "echo; while echo; do sleep 0.1; done")
    process.stdout.readline(), process.kill(), process.stdout.close()
    eventually(lambda: "gpuexec-held" not in command_lines(), "the end of the shell that holds the variables")

    failing = client | {"GPUEXEC_CONFIG": str(put(folder, "failing.toml", 'submit.ssh = ["false"]'))}
    assert_refused(
        host.gpuexec("exec", "-e", "A=1", "idle", "true", env=failing), "cannot send the variables", code=255
    )
