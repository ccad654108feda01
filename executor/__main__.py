"""Lets `python -m executor` stand for the `gpuexec` command."""

from executor.cli.main import main

main()
