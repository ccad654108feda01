"""Mesos's RecordIO: each record is its length in decimal, a newline, and that many bytes."""

MAX_RECORD_BYTES = 64 << 20
_MAX_DIGITS = 20


class ProtocolError(ValueError):
    pass


class RecordReader:
    """Takes a stream's bytes as they arrive, and gives back whole records."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        self._buffer += data
        records = []
        while self._buffer:
            digits, newline, _ = self._buffer[: _MAX_DIGITS + 1].partition(b"\n")
            if not digits.isdigit() or len(digits) > _MAX_DIGITS:
                raise ProtocolError(f"a record starts with {bytes(digits)!r}, which is not a length")
            if int(digits) > MAX_RECORD_BYTES:
                raise ProtocolError(f"a record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB")
            end = len(digits) + 1 + int(digits)
            if not newline or len(self._buffer) < end:
                break
            records.append(bytes(self._buffer[len(digits) + 1 : end]))
            del self._buffer[:end]
        return records
