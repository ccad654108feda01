"""Gives each instance a checkpoint of its own, by the job's name and the parameter values. No I/O."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import msgspec

from executor.job.checkpoint import Checkpoint
from executor.job.model import Job
from executor.job.sweeps import size_of, values_of

# Older versions cut a name to this length, so a folder whose name is this long may be any of several jobs'.
_CUT = 60

_Values = tuple[tuple[str, str], ...]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()


def _sanitised(name: str) -> str:
    return re.sub(r"^\W|[^\w.-]", "_", name[:_CUT])


def _key_of(name: str) -> str:
    """Returns the folder name that stands for a job's name.

    A short name of safe characters is its own key. Any other name gets a key that is longer than those can
    be, so the two kinds never clash."""
    if len(name) < _CUT and _sanitised(name) == name:
        return name
    return f"{_sanitised(name)[:40]}-{_digest(name)}"


def _leaf_of(values: _Values, copy: int) -> str:
    """Returns the folder name for one set of values. The words are for people; the digest makes it unique."""
    words = ",".join(f"{name}={value}" for name, value in values) or str(copy)
    return re.sub(r"[^A-Za-z0-9=,.-]", "_", words[:80]) + "-" + _digest([values, copy])[:24]


class Checkpoints:
    """The checkpoints of one job's instances. `own_id` stands in for the name of a job that has none."""

    def __init__(self, job: Job, own_id: str) -> None:
        self._job = job
        self._name = None if job.resume_key else job.name
        self._key = _key_of(self._name) if self._name else job.resume_key or own_id

    def _copy_of(self, number: int) -> int:
        """Returns how many instances before this one have the same values. The sweep is never written out."""
        params = self._job.params
        rounds, index = divmod(number, size_of(params))
        columns: Iterable[Sequence[object]] = (
            params.values() if isinstance(params, dict) else [params or [()]]
        )
        earlier, times = 0, 1
        for column in reversed(list(columns)):
            index, place = divmod(index, len(column))
            earlier += times * column[:place].count(column[place])
            times *= column.count(column[place])
        return rounds * times + earlier

    def of(self, instance: int) -> Checkpoint:
        """Returns an instance's checkpoint. Instances with equal values are told apart by their order."""
        number = 0 if self._job.gang else instance
        values = tuple(sorted(values_of(self._job.params, number).items()))
        leaf = _leaf_of(values, self._copy_of(number))
        # A job of the same name may come back with other values, so a named sweep cannot trust the numbered
        # folders below its name.
        is_named_sweep = self._name and values
        return Checkpoint(
            key=self._key,
            number=number,
            leaf=leaf,
            older_key=f"{self._key[:40]}-{_digest([self._key, leaf])}" if is_named_sweep else None,
            is_unverified=bool(self._job.resume_key and values),
            doubtful=f"{_sanitised(self._name) if self._name else self._key}/{instance}",
        )
