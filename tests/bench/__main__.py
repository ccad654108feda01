import argparse
import importlib
import tempfile
from pathlib import Path

from support import images

from bench import chart

PARTS = (
    *("launch", "opening", "mesos", "results", "pull", "ranges", "squashfs", "shared"),
    *("scaling", "placement", "scheduler", "handover", "observer", "network"),
)
# It installs several GB first.
ONLY_BY_NAME = ("pytorch",)


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS + ONLY_BY_NAME))
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the figures, as SVG")
    args, figures = parser.parse_args(), []
    for part in set(args.parts) - {*PARTS, *ONLY_BY_NAME}:
        parser.error(f"there is no part {part!r}; choose from {', '.join(PARTS + ONLY_BY_NAME)}")
    with tempfile.TemporaryDirectory(prefix="gpuexec-bench-", dir="/var/tmp") as name:
        (workspace := Path(name)).chmod(0o755)
        base_layer = images.tar_of_folder(images.make_rootfs(workspace / "rootfs"))
        for part in args.parts or PARTS:
            for figure in importlib.import_module(f"bench.{part}").measure(workspace, base_layer):
                print(figure, flush=True)
                figures.append(figure)
    if args.chart:
        args.chart.write_text(chart.svg(figures))


main()
