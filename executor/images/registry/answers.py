"""Reads a registry's answers: a body of bounded size, the words of an error, the pause that it asks for."""

import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import msgspec
import urllib3
from urllib3.exceptions import HTTPError

from executor.images.registry.deadline import deadline
from executor.images.registry.retries import Transient
from isolators.errors import Failure, brief

Response = urllib3.BaseHTTPResponse

SMALL = 1 << 16
_MAX_WORDS = 400
# Registries use `errors`, Docker Hub's token service `details`, and OAuth the last two.
_KEYS_WITH_WORDS = ("errors", "message", "details", "code", "error_description", "error")


def read_up_to(response: Response, limit: int, seconds: float) -> bytes:
    with response:
        try:
            with deadline(seconds) as renew:
                data = b""
                # Only a further read shows whether a short answer is whole.
                while (rest := limit - len(data)) > 0 and (
                    more := response.read(min(rest, SMALL), decode_content=True)
                ):
                    data += more
                    renew()
                return data
        except (HTTPError, OSError) as error:
            raise Transient(f"the answer broke off: {error}") from error


def _words_in(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(dict.fromkeys(filter(None, map(_words_in, value))))
    if not isinstance(value, dict):
        return value if isinstance(value, str) else ""
    words = next(filter(None, (_words_in(value.get(key)) for key in _KEYS_WITH_WORDS)), "")
    return f"{words} ({detail})" if isinstance(detail := value.get("detail"), str) and detail else words


def error_text(response: Response, seconds: float) -> str:
    """Returns the server's own words for an error as one line that is safe to show, or the status's name."""
    text = ""
    with suppress(Failure):
        text = read_up_to(response, SMALL, seconds).decode(errors="replace").strip()
    if text.startswith("<"):
        # Object stores answer in XML. A web page says no more than its status.
        text = found[1] if (found := re.search("<Message>([^<]*)<", text)) else ""
    with suppress(ValueError, RecursionError):
        text = _words_in(msgspec.json.decode(text))
    return brief(" ".join(text.split()) or response.reason or "", _MAX_WORDS)


def retry_after(response: Response) -> float | None:
    """Returns the pause that an answer asks for. A date counts from the server's clock, not ours."""
    value, date = response.headers.get("Retry-After", ""), response.headers.get("Date")
    with suppress(ValueError, OverflowError):
        if value.isdecimal():
            return float(value)
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        return max(0.0, parsedate_to_datetime(value).timestamp() - now)
    return None
