#!/usr/bin/env python3
"""Stands in for Mesos's fetcher, which the library lacks. The agent starts it with a FetcherInfo as JSON.

It takes paths, file:// and http(s):// addresses, and honours `executable`, `extract` and `output_file`.
It keeps no cache.
"""

import json
import os
import pwd
import shutil
import sys
import urllib.request
from pathlib import Path
from typing import Any

ARCHIVES = (".tar", ".tgz", ".tar.gz", ".tbz2", ".tar.bz2", ".txz", ".tar.xz", ".zip")


def fetch(uri: dict[str, Any], sandbox: Path) -> None:
    source = uri["value"]
    target = sandbox / uri.get("output_file", source.rpartition("/")[2])
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.startswith(("http://", "https://")):
        with urllib.request.urlopen(source, timeout=60) as answer, target.open("wb") as file:
            shutil.copyfileobj(answer, file)
    else:
        shutil.copy(source.removeprefix("file://"), target)
    if uri.get("executable"):
        target.chmod(0o755)
    elif uri.get("extract", True) and target.name.endswith(ARCHIVES):
        shutil.unpack_archive(target, sandbox)
    print(f"Fetched '{source}' to '{target}'", file=sys.stderr)


def main(info: dict[str, Any]) -> None:
    sandbox = Path(info["sandbox_directory"])
    for item in info.get("items", ()):
        fetch(item["uri"], sandbox)
    if name := info.get("user"):
        user = pwd.getpwnam(name)
        for path in sandbox.rglob("*"):
            os.lchown(path, user.pw_uid, user.pw_gid)


if __name__ == "__main__":
    try:
        main(json.loads(os.environ["MESOS_FETCHER_INFO"]))
    except OSError as error:
        sys.exit(f"Failed to fetch: {error}")
