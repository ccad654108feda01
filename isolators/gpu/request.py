"""Which GPUs a job asks for."""

import re

_MAX_COUNT = 1024
GPU_ID = re.compile(r"[0-9]{1,4}(:[0-9]{1,4})?|(GPU|MIG)-[0-9a-z/-]{1,90}", re.IGNORECASE)


class GpuRequest:
    """The value of `--gpus`: a count, `all`, or particular GPUs."""

    def __init__(self, count: int | None = 0, ids: tuple[str, ...] = ()) -> None:
        """A count of None means all."""
        self.count = count
        self.ids = ids

    @classmethod
    def parse(cls, value: object) -> "GpuRequest":
        # Docker needs a list of devices in quotes of its own, and people keep them.
        text = str(value).strip().strip("\"'").removeprefix("count=")
        if text.lower() == "all":
            return cls(None)
        if text.startswith("device="):
            ids = tuple(dict.fromkeys(name.strip() for name in text.removeprefix("device=").split(",")))
            if all(map(GPU_ID.fullmatch, ids)):
                return cls(len(ids), ids)
        elif re.fullmatch(r"[0-9]{1,20}(\.0*)?", text):
            if float(text) > _MAX_COUNT:
                raise ValueError(f"{text} GPUs are more than the limit of {_MAX_COUNT}")
            return cls(int(float(text)))
        elif re.fullmatch(r"[0-9]*\.[0-9]+", text):
            raise ValueError(f"{text} is not a whole number of GPUs, and GPUs are not shared; round it up")
        raise ValueError(
            f"{value!r} is not a GPU request; write a count, all, or device=ID,... by index or UUID"
        )

    def __bool__(self) -> bool:
        return self.count != 0

    def __str__(self) -> str:
        return (
            f"device={','.join(self.ids)}" if self.ids else str("all" if self.count is None else self.count)
        )
