"""`gpuexec-runtime`: stands in for runc or crun, and adds GPUs to the containers that ask for them.

An engine calls this several times for every container, so it imports only what Python has already loaded.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

_USAGE = """\
usage: gpuexec-runtime [--gpuexec-runtime PROGRAM] [--gpuexec-config FILE] [--gpuexec-state-dir FOLDER] ...

An OCI runtime for Docker, containerd and Podman. It adds the NVIDIA driver and GPUs to a container that
asks for them, and passes all other arguments to PROGRAM: by default runc, else crun.
`gpuexec gpus --docker-config` prints what Docker needs to use it."""
_OWN = "--gpuexec-"
_OWN_FLAGS = ("runtime", "config", "state-dir")
_WITH_VALUE = (
    *("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"),
    *("b", "bundle", "f", "config", "pid-file", "console-socket", "pidfd-socket", "preserve-fds"),
    *(f"gpuexec-{name}" for name in _OWN_FLAGS),
)
_MARKS = (b"DOCKER_RESOURCE_", b"NVIDIA_VISIBLE_DEVICES=")
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class Call:
    """A runtime's command line: flags, a verb, more flags, and a container's id."""

    def __init__(self, arguments: list[str]) -> None:
        self.flags: dict[str, str] = {}
        self.words: list[str] = []
        self.passed_on: list[str] = []
        self.after_verb = 0
        rest = arguments[::-1]
        # What follows any other verb is not ours to read: `exec` has a user's command there.
        while rest and (not self.words or self.makes_container):
            taken = [word := rest.pop()]
            if word.startswith("-"):
                name, equals, value = word.lstrip("-").partition("=")
                if not equals and name in _WITH_VALUE and rest:
                    taken.append(value := rest.pop())
                self.flags[name] = value
            else:
                self.words.append(word)
                self.after_verb = self.after_verb or len(self.passed_on) + 1
            if not word.startswith(_OWN):
                self.passed_on += taken
        self.passed_on += rest[::-1]

    @property
    def makes_container(self) -> bool:
        return self.words[:1] in (["create"], ["run"])

    @property
    def bundle(self) -> str:
        return os.path.abspath(self.flags.get("bundle") or self.flags.get("b") or ".")

    @property
    def spec_path(self) -> str:
        return os.path.join(self.bundle, self.flags.get("config") or self.flags.get("f") or "config.json")


def _may_ask(call: Call) -> bool:
    try:
        with open(call.spec_path, "rb") as file:
            spec = file.read()
    except OSError:
        # The runtime says what is wrong, in the words that the engine expects.
        return False
    return any(mark in spec for mark in _MARKS)


def _find_runtime(chosen: str | None) -> str | None:
    folders = [f for f in f"{os.environ.get('PATH', '')}:{_SYSTEM_PATH}".split(":") if f.startswith("/")]
    # runc comes first, because the engines that do not say expect it.
    for name in [chosen] if chosen else ["runc", "crun"]:
        for path in (os.path.join(folder, name) for folder in folders):
            # This program may have been installed under runc's name.
            if os.path.isfile(path) and os.access(path, os.X_OK) and not os.path.samefile(path, sys.argv[0]):
                return path
    return None


def refuse(call: Call, message: str) -> int:
    """Engines show their user the last error in the runtime's log, and not its standard error."""
    import json
    from contextlib import suppress

    from isolators.errors import printable

    print(line := printable(f"gpuexec: {message}"), file=sys.stderr)
    if path := call.flags.get("log"):
        is_json = call.flags.get("log-format") == "json"
        with suppress(OSError), open(path, "a") as log:
            print(json.dumps({"level": "error", "msg": line}) if is_json else line, file=log)
    return 1


def main() -> int:
    if sys.argv[1:] in ([], ["-h"], ["--help"]):
        print(_USAGE)
        return 0
    call = Call(sys.argv[1:])
    for name, value in call.flags.items():
        if name.startswith("gpuexec-") and not (name.removeprefix("gpuexec-") in _OWN_FLAGS and value):
            return refuse(call, f"--{name} is unknown or has no value. See `gpuexec-runtime --help`.")
    if (runtime := _find_runtime(chosen := call.flags.get("gpuexec-runtime"))) is None:
        return refuse(
            call,
            f"no OCI runtime was found (looked for {chosen or 'runc and crun'}). "
            "Install one, or name it with --gpuexec-runtime.",
        )
    if call.makes_container and _may_ask(call):
        from executor.integrations.wrapper import serve

        if (status := serve(call, runtime)) is not None:
            return status
    # Python ignores these two, and the container would inherit that.
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    try:
        os.execv(runtime, [runtime, *call.passed_on])
    except OSError as error:
        return refuse(call, f"cannot run {runtime}: {error.strerror}. Install it again.")
