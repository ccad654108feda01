"""A team's scheduler on a simulated host, with users who are not root, and jobs that end when they are told."""

import shutil
import subprocess

from executor.scheduler.whereabouts import TEAMS_SOCKET
from support import eventually
from support.host import STATE


class Team:
    """Each task has the folder `shared` at /w. With `master`, the tasks run on that cluster."""

    def __init__(self, host, rootfs, master=None):
        self.host, self._rootfs, self._flags = host, rootfs, ["--master", master] if master else []
        self.ann, self.bob, self.cy = (host.as_user(uid) for uid in (2001, 2002, 2003))
        self.shared, self.log = host.folder / "shared", host.folder / "scheduler.log"
        self.shared.mkdir(), self.shared.chmod(0o777)
        (self.shared / "order").touch(), (self.shared / "order").chmod(0o666)
        self.configure("")
        self.start()

    def configure(self, toml):
        self.host.configure(f'policy.host_paths = ["{self.host.folder}", "{self._rootfs}:ro"]\n{toml}')

    def start(self):
        with self.log.open("w") as log:
            self.process = self.host.spawn(
                "gpuexec", "scheduler", *self._flags, stdout=log, stderr=subprocess.STDOUT
            )
        eventually(lambda: "listening" in self.log.read_text(), "the team's scheduler")

    def kill(self):
        self.process.kill(), self.process.wait()

    def close(self):
        """Leaves the host as if it had never had a scheduler."""
        if self.process.poll() is not None:
            self.start()
        if jobs := [job["id"] for job in self.host.json("ps", "--jobs")]:
            self.host.output("gpuexec", "rm", "--force", *jobs)
        self.process.terminate()
        assert self.process.wait(60) == 0 and "Traceback" not in self.log.read_text(), self.log.read_text()
        assert not self.host.path(TEAMS_SOCKET).exists()
        self.host.sh(f"rm -rf {STATE}/scheduler {STATE}/jobs")
        for folder in (self.shared, self.ann.folder, self.bob.folder, self.cy.folder):
            shutil.rmtree(folder)

    def argv(self, script, *flags):
        return f"--image={self._rootfs}", f"--volume={self.shared}:/w", *flags, "--", "sh", "-c", script

    def submit(self, user, script, *flags, **options):
        return user.gpuexec("submit", *self.argv(script, *flags), **options)

    def detach(self, user, name, script, *flags, **options):
        result = self.submit(user, script, "-d", f"--name={name}", *flags, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def quick(self, user, name, *flags):
        """Submits a job that notes its start, and ends at once."""
        return self.detach(user, name, f"echo {name} >>/w/order", *flags)

    def held(self, user, name, *flags):
        """Submits a job that notes its start, and runs until it is released or stopped."""
        return self.detach(user, name, holding(name), *flags)

    def release(self, *names):
        for name in names:
            (self.shared / f"go-{name}").touch()

    def started(self):
        return (self.shared / "order").read_text().split()

    def wait_for_starts(self, count):
        eventually(lambda: len(self.started()) >= count, f"{count} tasks to start")
        return self.started()

    def succeed(self, *jobs):
        """Waits for the jobs, and returns whether each has ended with exit code 0."""
        return self.host.output("gpuexec", "wait", *jobs) == "0\n" * len(jobs)

    def waiting(self):
        """The waiting jobs by name, in the queue's order, as a user who has none sees them."""
        return {row["name"]: row for row in self.cy.json("queue") if row["state"] == "waiting"}

    def wait_for_reason(self, name, phrase):
        try:
            eventually(lambda: phrase in self.waiting().get(name, {}).get("why", ""))
        except AssertionError:
            raise AssertionError(f"{name} does not wait for {phrase!r}: {self.waiting()}") from None


def holding(name):
    return f"echo {name} >>/w/order; until [ -e /w/go-{name} ]; do sleep 0.05; done"
