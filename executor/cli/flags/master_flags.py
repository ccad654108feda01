"""The flags that say how to reach a cluster's masters."""

import argparse


def add_master_flags(parser: argparse.ArgumentParser, lists: str | None = None) -> None:
    """`lists` is for a command that otherwise shows this host, where --master alone means the config's."""
    add, text = parser.add_argument, "by default GPUEXEC_MASTER, else submit.master in the config"
    if lists:
        add("--master", nargs="?", const="", metavar="HOST:PORT|zk://...", help=f"list {lists}; {text}")
    else:
        add("--master", metavar="HOST:PORT|zk://...", help=text)
    add("--credential", metavar="FILE", help="a principal and its secret")
    add("--tls", action="store_true", help="use HTTPS with the masters and agents")
    add("--ca-file", metavar="FILE", help="the authority that signed their certificates")
