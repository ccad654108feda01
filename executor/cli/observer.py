"""`gpuexec observer`: serves a web page of this host's GPUs and tasks, and the host's metrics."""

import argparse
import ipaddress
import os
import re
import secrets
import sys
from contextlib import suppress

from executor import documents
from executor.cli.flags.master_flags import destination_from, master_address
from executor.config import Config, load_config, state_folder
from executor.job.packing import secret_text
from isolators.base import log
from isolators.errors import EXIT_USAGE, Failure, Invalid

_HOST, _PORT = "127.0.0.1", 1338


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--listen", metavar="HOST:PORT", default=f"{_HOST}:{_PORT}", help="by default %(default)s")
    add("--master", metavar="HOST:PORT|zk://...", help="show its cluster too; by default submit.master")
    add("--credential", metavar="FILE", help="a principal and its secret, for the master")
    add("--tls", action="store_true", help="use HTTPS with the master")
    add("--ca-file", metavar="FILE", help="the authority that signed its certificate")
    text = "a further name by which browsers reach it, such as a proxy's"
    add("--allow-host", metavar="NAME", action="append", default=[], help=text)
    access = parser.add_mutually_exclusive_group()
    access.add_argument(
        "--token-file", metavar="FILE", help="use this token, and not a new one at each start"
    )
    access.add_argument("--no-auth", action="store_true", help="want no token, as behind a proxy that checks")


def _address(text: str) -> tuple[str, int]:
    """Parses --listen. The host defaults to the loopback, so an omission never opens the logs to the
    network."""
    match = re.fullmatch(
        r"(\[[\w:.%]+\]|[\w.-]*)(?::([0-9]{1,5}))?", re.sub("^(?=[0-9]+$)", ":", text.strip())
    )
    if not match or not text.strip() or int(match[2] or 0) > 65535:
        raise Invalid(f"cannot listen on {text!r}", "Write HOST:PORT, such as 0.0.0.0:1338.", EXIT_USAGE)
    return match[1].strip("[]") or _HOST, int(match[2] or _PORT)


def _token(args: argparse.Namespace) -> str | None:
    if args.token_file is None:
        return None if args.no_auth else secrets.token_urlsafe(24)
    token = secret_text(documents.read_bytes(args.token_file), args.token_file).strip()
    if not re.fullmatch(r"[\w.~+/=-]{16,512}", token, re.ASCII):
        raise Invalid(
            f"{args.token_file} does not hold a token, which is one word of 16 to 512 letters and digits",
            "Write one with `openssl rand -hex 24`.",
            EXIT_USAGE,
        )
    return token


def _link(host: str, port: int) -> tuple[str, bool]:
    """Returns the URL at which a browser finds the observer, and whether only this host can reach it."""
    is_local = host == "localhost"
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        is_local = address.is_loopback
        host = os.uname().nodename if address.is_unspecified else f"[{host}]" if ":" in host else host
    return f"http://{host}:{port}/", is_local


def main(args: argparse.Namespace) -> int:
    (host, port), token = _address(args.listen), _token(args)
    try:
        config = load_config(args.config)
    except Failure as failure:
        # A broken config is when an operator most needs the page, which shows the error.
        log.warning("the config is left aside: %s", failure)
        config = Config()
    try:
        from executor.observer.server import Options, serve
    except ModuleNotFoundError as error:
        remedy = "Install it with `pip install 'gpuexec[observer]'`."
        raise Failure(f"the observer needs the package {error.name}", remedy) from error

    def announce(bound_port: int) -> None:
        link, is_local = _link(host, bound_port)
        if token is None and not is_local:
            log.warning("with --no-auth, anyone who can reach this address can read every task's logs")
        if args.token_file:
            # A token from a file outlasts this run, so it is not printed, and stays out of the system's log.
            print(f"gpuexec: it asks for the token in {args.token_file}", file=sys.stderr)
        print(link + (f"?token={token}" if token and not args.token_file else ""), flush=True)

    master = destination_from(args, config.submit) if master_address(args, config.submit) else None
    names = [re.sub(r"^\w+://|(:[0-9]+)?/?$", "", name.strip()) for name in args.allow_host]
    serve(Options(host, port, token, names, state_folder(), args.config or (), master), announce)
    return 0
