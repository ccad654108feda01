"""A name is the user's text: it neither drives a terminal nor adds a line to a listing."""

import json

NAME = "a\x1b[2J\rb\nc\x9b\u202e\u2028\td é"
SHOWN = r"a\x1b[2J\rb\nc\x9b\u202e\u2028\td é"


def test_in_every_listing(host, rootfs):
    task = host.start(rootfs, "--gpus=1", "--name", NAME)

    def lines(*command):
        text = host.output("gpuexec", *command)
        assert text.replace("\n", "").isprintable(), command
        return text.splitlines()

    _, row = lines("ps")
    assert SHOWN in row
    assert any(f'name="{SHOWN}"'.replace("\\", "\\\\") in line for line in lines("ps", "--prometheus"))
    assert sum(SHOWN in line for line in lines("gpus")) == 1
    assert json.loads("".join(lines("ps", "--json")))[0]["name"] == NAME
    for command in ["run", "--image", rootfs], ["submit", "--master=127.0.0.1:1"]:
        assert any(SHOWN in line for line in lines(*command, "--dry-run", "--", "echo", NAME))
    task.communicate("\n")
