"""Real servers on a simulated host's own loopback."""

import http.server
import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from kazoo.client import KazooClient

from support import eventually, images, need


def wait_for_port(host, port, process):
    def is_open():
        assert process.poll() is None, f"{process.args} has ended"
        with suppress(OSError), host.network(), socket.create_connection(("127.0.0.1", port)):
            return True

    eventually(is_open, f"port {port}", 90)


def openssl(folder, line):
    subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)


def make_certificate(folder):
    """Returns the paths of a certificate for 127.0.0.1, which is its own CA, and of its key."""
    openssl(
        folder,
        "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
    )
    return folder / "cert.pem", folder / "key.pem"


class Registry:
    """Debian's docker-registry. Those of one host share their storage."""

    def __init__(self, host, port, auth=None, tls=None):
        need(shutil.which("docker-registry") and shutil.which("skopeo"), "docker-registry and skopeo")
        self._host, self.port, self.address = host, port, f"127.0.0.1:{port}"
        self.storage, self.log = host.folder / "registry", host.folder / f"registry-{port}.log"
        config = {
            "version": "0.1",
            "log": {"level": "error"},
            "storage": {"filesystem": {"rootdirectory": str(self.storage)}},
        }
        config["http"] = {
            "addr": self.address,
            **({"tls": {"certificate": str(tls[0]), "key": str(tls[1])}} if tls else {}),
        }
        (path := host.folder / f"registry-{port}.yml").write_text(
            json.dumps(config | ({"auth": auth} if auth else {}))
        )
        with open(self.log, "w") as log:
            self._server = host.spawn("docker-registry", "serve", path, stdout=log, stderr=log)
        wait_for_port(host, port, self._server)

    def stop(self):
        self._server.kill(), self._server.wait()

    def send_signal(self, number):
        self._server.send_signal(number)

    def push(self, source, name, *flags):
        target = f"docker://{self.address}/{name}"
        self._host.output(
            "skopeo", "--insecure-policy", "copy", "-q", "--dest-tls-verify=false", *flags, source, target
        )
        return f"{self.address}/{name}"

    def push_layers(self, name, layers, config=None, *flags):
        layout = images.oci_layout(
            self._host.folder / f"layout-{len(list(self._host.folder.iterdir()))}", layers, config
        )
        return self.push(f"oci:{layout}", name, *flags)

    def blob_downloads(self):
        return sum(
            '"GET /v2/' in line and "/blobs/sha256" in line and "gpuexec" in line
            for line in self.log.read_text().splitlines()
        )


def password_auth(folder):
    """For the user `alice` with the password `secret`."""
    subprocess.run(
        ["htpasswd", "-Bbc", folder / "htpasswd", "alice", "secret"], check=True, capture_output=True
    )
    return {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}


@contextmanager
def serving(host, respond, tls=None, port=0):
    """An HTTP server whose every request goes to `respond(handler)`. Yields its address."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            self.send_response(status)
            for name, value in {
                "Content-Length": len(body),
                **{k.replace("_", "-"): v for k, v in headers.items()},
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def do_GET(self):
            with suppress(ConnectionError):
                respond(self)

        do_HEAD = do_POST = do_PUT = do_CONNECT = do_GET

        def log_message(self, *_):
            pass

    with host.network():
        server = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server:
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Dockerd:
    def __init__(self, host, daemon_json="{}"):
        need(shutil.which("dockerd"), "dockerd")
        self._host, self._daemon_json = host, daemon_json
        self.start()

    def start(self, *more_flags):
        host, folder = self._host, self._host.folder / "docker"
        (config := host.folder / "daemon.json").write_text(self._daemon_json)
        flags = (
            "--iptables=false",
            "--bridge=none",
            "--ip-forward=false",
            "--ip-masq=false",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            *more_flags,
        )
        with open(host.folder / "dockerd.log", "w") as log:
            self.process = daemon = host.spawn(
                "dockerd", *flags, f"--config-file={config}", f"--data-root={folder}", stdout=log, stderr=log
            )

        def is_up():
            assert daemon.poll() is None, (host.folder / "dockerd.log").read_text()[-2000:]
            return host.call(*self._client, "version").returncode == 0

        # Debian's own client, which matches the daemon. /run is the simulated host's, so the socket is too.
        self._client = "/usr/bin/docker", "-H", "unix:///run/docker.sock"
        eventually(is_up, "dockerd", 90)

    def stop(self):
        self.process.terminate(), self.process.wait()

    def __call__(self, *argv, **options):
        return self._host.output(*self._client, *argv, **options)


class BridgedDockerd(Dockerd):
    """A daemon with Docker's usual bridge, in the simulated host's own network. Its proxy serves the ports."""

    def start(self, *more_flags):
        super().start("--bridge=", *more_flags)


class ZooKeeper:
    address = "127.0.0.1:2181"

    def __init__(self, host):
        need(Path(jar := "/usr/share/java/zookeeper.jar").exists(), "ZooKeeper")
        (config := host.folder / "zoo.cfg").write_text(
            f"dataDir={host.folder}/zk\nclientPort=2181\nclientPortAddress=127.0.0.1\ntickTime=200\nadmin.enableServer=false"
        )
        with open(host.folder / "zk.log", "w") as log:
            server = host.spawn(
                "java",
                "-cp",
                jar,
                "org.apache.zookeeper.server.ZooKeeperServerMain",
                config,
                stdout=log,
                stderr=log,
            )
        wait_for_port(host, 2181, server)
        self._host = host

    @contextmanager
    def client(self, **options):
        with self._host.network():
            (client := KazooClient(self.address, **options)).start(60)
        try:
            yield client
        finally:
            client.stop(), client.close()
