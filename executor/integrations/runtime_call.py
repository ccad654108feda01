"""One call that an engine makes to its OCI runtime: its command line, and how to refuse it."""

import os
import sys

DOCKER_HOOK = "nvidia-container-runtime-hook"
_OWN = "--gpuexec-"
OWN_FLAGS = ("runtime", "config", "state-dir")
_WITH_VALUE = (
    *("root", "log", "log-format", "log-level", "criu", "rootless", "cgroup-manager"),
    *("b", "bundle", "f", "config", "pid-file", "console-socket", "pidfd-socket", "preserve-fds"),
    *(f"gpuexec-{name}" for name in OWN_FLAGS),
)


class RuntimeCall:
    """A runtime's command line: flags, a verb, more flags, and a container's id."""

    def __init__(self, arguments: list[str]) -> None:
        self.flags: dict[str, str] = {}
        self.configs: list[str] = []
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
                if name == "gpuexec-config":
                    self.configs.append(value)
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


def refuse(call: RuntimeCall, message: str) -> int:
    """Reports an error, and returns the exit status for it. The error goes in the runtime's log too, because
    engines show their user the last error there, and not standard error."""
    import json
    from contextlib import suppress

    from isolators.errors import printable

    print(line := printable(f"gpuexec: {message}"), file=sys.stderr)
    if path := call.flags.get("log"):
        is_json = call.flags.get("log-format") == "json"
        with suppress(OSError), open(path, "a") as log:
            print(json.dumps({"level": "error", "msg": line}) if is_json else line, file=log)
    return 1
