"""Which GPUs a job asks for."""

import re

_MAX_COUNT = 1024
GPU_ID = r"(?i)[0-9]{1,4}(:[0-9]{1,4})?|(GPU|MIG)-[0-9a-z/-]{1,90}"


def _fields(text: str) -> dict[str, list[str]]:
    """Splits the value of `--gpus` into its keys, each with its words.

    Docker's form is a line of CSV, where a list needs quotes of its own. People keep those or lose them to
    the shell, so a bare word goes on with the list before it, unless it can only be a count."""
    fields: dict[str, list[str]] = {}
    key = "count"
    for field in re.sub("[\"']", "", text).split(","):
        name, equals, word = (part.strip() for part in field.rpartition("="))
        if equals:
            key = name.lower()
        elif key != "device" and (key != "capabilities" or re.fullmatch(r"all|-?[0-9]+", word)):
            key = "count"
        fields.setdefault(key, []).append(word)
    return fields


def _count(text: str) -> int | None:
    if text.lower() in ("all", "-1"):
        return None
    if re.fullmatch(r"[0-9]{1,20}(\.0*)?", text):
        if float(text) > _MAX_COUNT:
            raise ValueError(f"{text} GPUs are more than the limit of {_MAX_COUNT}")
        return int(float(text))
    if re.fullmatch(r"[0-9]*\.[0-9]+", text):
        raise ValueError(
            f"{text} is not a whole number of GPUs, and a part of one is asked for with --gpu-memory"
        )
    raise _unreadable(text)


def _unreadable(value: object) -> ValueError:
    return ValueError(
        f"{value!r} is not a GPU request; write a count, all, or device=ID,... by index or UUID"
    )


class GpuRequest:
    """The value of `--gpus`: a count, `all`, or particular GPUs, and perhaps the driver's capabilities."""

    def __init__(
        self, count: int | None = 0, ids: tuple[str, ...] = (), capabilities: tuple[str, ...] = ()
    ) -> None:
        """A count of None means all."""
        self.count = count
        self.ids = ids
        self.capabilities = capabilities

    @classmethod
    def parse(cls, value: object) -> "GpuRequest":
        # Docker takes the text -1 for all GPUs. As a number in a file, -1 is a mistake.
        if value == -1:
            raise _unreadable(value)
        fields = _fields(str(value))
        if fields.pop("driver", None) not in (None, ["nvidia"], ["cdi"]):
            raise ValueError(f"{value!r} names a driver other than nvidia; give its nodes as devices")
        if "options" in fields:
            raise ValueError(f"{value!r} has `options`, which NVIDIA's driver does not read; leave them out")
        # Docker uses `gpu` and `nvidia` only to choose the driver.
        named = (name.lower() for name in fields.pop("capabilities", ()))
        capabilities = tuple(name for name in named if name not in ("gpu", "nvidia"))
        ids, counts = tuple(dict.fromkeys(fields.pop("device", ()))), fields.pop("count", [])
        if fields or len(counts) + bool(ids) > 1:
            raise _unreadable(value)
        if ids == ("all",) or not ids:
            return cls(_count((*ids, *counts, "1")[0]), (), capabilities)
        if not all(re.fullmatch(GPU_ID, each) for each in ids):
            raise _unreadable(value)
        return cls(len(ids), ids, capabilities)

    @property
    def variables(self) -> dict[str, str]:
        return {"NVIDIA_DRIVER_CAPABILITIES": ",".join(self.capabilities)} if self.capabilities else {}

    def __bool__(self) -> bool:
        return self.count != 0

    def __str__(self) -> str:
        which = f"device={','.join(self.ids)}" if self.ids else "all" if self.count is None else self.count
        return f"{which},capabilities={','.join(self.capabilities)}" if self.capabilities else str(which)
