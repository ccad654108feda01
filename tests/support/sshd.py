"""A real OpenSSH server on a simulated host's own loopback, with keys that are made for the test."""

import json
import subprocess
from pathlib import Path

from support import need
from support.host import BIN
from support.services import wait_for_port

_ROOT = Path(__file__).parents[2] / ".lab/sshd"
_PORT = 2222

# In a mount namespace of the server's own: it needs an account and a folder for its unprivileged half.
_START = """mkdir -p /run/sshd; mount --bind "$1/passwd" /etc/passwd; shift; exec "$@" """


def start_sshd(host, folder, *addresses):
    """Lets root in at these addresses. Returns the server, and a config that knows them as agent-a and -b."""
    need((program := _ROOT.resolve() / "usr/sbin/sshd").exists(), "sshd")
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / f"{name}-key"], check=True
        )
    (folder / "passwd").write_text(f"root:no:0:0::{folder}:/bin/sh\nsshd:no:999:999::/run/sshd:/bin/false\n")
    # From OpenSSH 9.8 on the server is several programs.
    helpers = {
        f"Sshd{part.title()}Path": program.parents[1] / f"lib/openssh/sshd-{part}"
        for part in ("session", "auth")
    }
    server = {
        "HostKey": folder / "host-key",
        "AuthorizedKeysFile": folder / "user-key.pub",
        "StrictModes": "no",
        "UsePAM": "no",
        "PasswordAuthentication": "no",
        "PidFile": "none",
        "SetEnv": f"PATH={BIN}:/usr/bin:/bin",
        **{key: path for key, path in helpers.items() if path.exists()},
    }
    lines = [
        *(f"ListenAddress {address}:{_PORT}" for address in ("127.0.0.1", *addresses)),
        *(f"{k} {v}" for k, v in server.items()),
    ]
    (folder / "sshd_config").write_text("\n".join(lines))
    with open(folder / "sshd.log", "w") as log:
        command = (
            "unshare",
            "-m",
            "sh",
            "-ec",
            _START,
            "sh",
            folder,
            program,
            "-De",
            "-f",
            folder / "sshd_config",
        )
        process = host.spawn(*command, stdout=log, stderr=log)
    wait_for_port(host, _PORT, process)

    (folder / "known_hosts").write_text(f"* {(folder / 'host-key.pub').read_text()}")
    hosts = "".join(
        f"Host agent-{name}\nHostName {address}\n" for name, address in zip("ab", addresses, strict=False)
    )
    rest = f"Port {_PORT}\nIdentityFile {folder}/user-key\nIdentitiesOnly yes\nIdentityAgent none\nUserKnownHostsFile {folder}/known_hosts\nBatchMode yes\nLogLevel ERROR"
    (folder / "ssh_config").write_text(f"{hosts}Host *\n{rest}\n")
    return process, f"submit.ssh = {json.dumps(['ssh', '-F', str(folder / 'ssh_config')])}\n"
