"""Sizes, durations and versions as people write them."""

import re

LONGEST_YEARS = 100
LONGEST_SECONDS = LONGEST_YEARS * 365 * 86400

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]*)?(?:e[+-]?[0-9]{1,2})?|\.[0-9]+)"
_SECONDS = {
    name: seconds
    for names, seconds in {
        "ns": 1e-9,
        "us": 1e-6,
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w week weeks": 604800,
    }.items()
    for name in names.split()
}


class Size(int):
    """A number of bytes. As in Docker and Mesos, every unit is a power of 1024, however it is spelt."""

    @classmethod
    def parse(cls, value: object) -> "Size":
        match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", str(value).strip().lower())
        size = float(match[1]) * 1024 ** " kmgt".index(match[2] or " ") if match else -1
        # A fraction of a byte would become zero, which means no limit.
        if not 0 <= size < 1 << 62 or 0 < size < 1:
            raise ValueError(f"{value!r} is not a size; write one like 512m or 4GiB")
        return cls(size)

    def __str__(self) -> str:
        power = min(max(self.bit_length() - 1, 0) // 10, 4)
        return f"{round(self / 1024**power, 1):g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


class Duration(float):
    """A length of time, in seconds."""

    @classmethod
    def parse(cls, value: object) -> "Duration":
        text = str(value).strip().lower()
        if re.fullmatch(_NUMBER, text):
            text += "s"
        # The text is read part by part. One pattern for the whole would try every way to read 1e1e1e...
        parts = re.findall(rf"({_NUMBER}\s*([a-z]+)\s*)", text[:100])
        is_whole = "".join(part for part, _, _ in parts) == text
        if not parts or not is_whole or any(unit not in _SECONDS for _, _, unit in parts):
            raise ValueError(f"{value!r} is not a duration; write one like 30s, 5m or 1h30m")
        seconds = sum(float(number) * _SECONDS[unit] for _, number, unit in parts)
        if seconds > LONGEST_SECONDS or 0 < seconds < 1e-9:
            raise ValueError(f"{value!r} is outside a duration's limits of 1ns and {LONGEST_YEARS} years")
        return cls(seconds)

    def __str__(self) -> str:
        return f"{self:g} s"


def version_key(version: str) -> tuple[int, ...]:
    """Returns a key that orders versions part by part, so that 12.10 > 12.9 and 12.0 == 12."""
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9}){0,5}", version):
        raise ValueError(f"{version!r} is not a version; write one like 535.104.05 or 12.2")
    parts = [int(part) for part in version.split(".")]
    while parts and parts[-1] == 0:
        parts.pop()
    return tuple(parts)


def clock(seconds: float) -> str:
    """Writes a length of time as H:MM:SS."""
    minutes, rest = divmod(max(int(seconds), 0), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
