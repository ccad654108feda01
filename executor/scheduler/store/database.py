"""The scheduler's SQLite database. Any thread may use it, and they take turns.

A step is on disk before anything is launched or acknowledged because of it. So whenever the scheduler is
killed, nothing is launched twice and no end is forgotten.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import msgspec

from executor.scheduler.policy.instance import Agent, Instance
from executor.scheduler.store.records import Standing, Step, StoredJob
from executor.state.ledger import Entry
from isolators.errors import Failure

T = TypeVar("T")

FORMAT = 1
_KEPT_LEDGER_LINES = 1_000_000
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, uid INTEGER, name TEXT, stamp REAL, ended REAL,
    is_active INTEGER, is_dispensable INTEGER, owes_results INTEGER, stored BLOB, standing BLOB, secrets BLOB
);
CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX jobs_by_end ON jobs (uid, ended);
CREATE TABLE job_keys (job TEXT PRIMARY KEY, keys BLOB);
CREATE TABLE steps (number INTEGER PRIMARY KEY AUTOINCREMENT, job TEXT, step BLOB);
CREATE INDEX steps_by_job ON steps (job, number);
CREATE TABLE attempts (
    job TEXT, instance INTEGER, attempt INTEGER, agent BLOB, framework TEXT,
    PRIMARY KEY (job, instance, attempt)
) WITHOUT ROWID;
CREATE TABLE ledger (number INTEGER PRIMARY KEY, task TEXT UNIQUE, uid INTEGER, ended REAL, entry BLOB);
CREATE TABLE removed (job TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB);
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_encode = msgspec.json.encode
_decode_stored, _decode_standing = (
    msgspec.json.Decoder(StoredJob).decode,
    msgspec.json.Decoder(Standing).decode,
)


class Row(NamedTuple):
    stored: StoredJob
    standing: Standing
    secrets: bytes | None


class Database:
    def __init__(self, path: str, *, is_read_only: bool = False) -> None:
        self._path, self._turn = path, threading.RLock()
        with self._using():
            self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            if (stored := self._sql.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise Failure(
                    f"{path} has format {stored}, and this gpuexec reads formats up to {FORMAT}",
                    "Upgrade gpuexec, or give this one its own GPUEXEC_STATE_DIR.",
                )
            if is_read_only:
                self._sql.execute("PRAGMA query_only = ON")
                return
            self._sql.execute("PRAGMA journal_mode = WAL")
            self._sql.execute("PRAGMA synchronous = FULL")
            if not stored:
                self._sql.executescript(_SCHEMA)

    @contextmanager
    def _using(self) -> Iterator[None]:
        with self._turn:
            try:
                yield
            except sqlite3.Error as error:
                is_full = isinstance(error, sqlite3.OperationalError)
                remedy = "Check that its disk has room." if is_full else "Restore it, or move it away."
                raise Failure(f"cannot use the scheduler's database {self._path}: {error}", remedy) from error

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._using():
            return self._sql.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Makes all the writes of the block durable together, or none of them."""
        with self._using():
            self._sql.execute("BEGIN")
            try:
                yield
                self._sql.execute("COMMIT")
            except BaseException:
                with suppress(sqlite3.Error):
                    self._sql.execute("ROLLBACK")
                raise

    def close(self) -> None:
        with suppress(Failure), self._using():
            self._sql.close()

    def fact(self, name: str, kind: type[T]) -> T | None:
        found = self._run("SELECT value FROM facts WHERE name = ?", name)
        return msgspec.json.decode(found[0][0], type=kind) if found else None

    def set_fact(self, name: str, value: object) -> None:
        if value is None:
            self._run("DELETE FROM facts WHERE name = ?", name)
        else:
            self._run("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, _encode(value))

    def add(self, stored: StoredJob, keys: bytes, standing: Standing, secrets: bytes | None) -> None:
        """Stores a new job. `keys` is the job itself, as JSON and without its secrets."""
        facts = stored.id, stored.account.uid, stored.name, stored.stamp, _encode(stored), _encode(standing)
        self._run("INSERT INTO jobs VALUES (?, ?, ?, ?, NULL, 1, 0, 0, ?, ?, ?)", *facts, secrets)
        self._run("INSERT INTO job_keys VALUES (?, ?)", stored.id, keys)

    def update(
        self, job_id: str, standing: Standing, secrets: bytes | None, *, is_active: bool, is_dispensable: bool
    ) -> None:
        self._run(
            "UPDATE jobs SET ended = ?, is_active = ?, is_dispensable = ?, owes_results = ?, standing = ?, "
            "secrets = ? WHERE id = ?",
            *(
                standing.ended,
                is_active,
                is_dispensable,
                standing.owes_results,
                _encode(standing),
                secrets,
                job_id,
            ),
        )

    def add_step(self, job_id: str, step: bytes) -> None:
        self._run("INSERT INTO steps (job, step) VALUES (?, ?)", job_id, step)

    def add_attempt(self, job_id: str, instance: Instance) -> None:
        facts = instance.number, instance.attempt, _encode(instance.agent), instance.framework_id
        self._run("INSERT OR IGNORE INTO attempts VALUES (?, ?, ?, ?, ?)", job_id, *facts)

    def add_to_ledger(self, uid: int, entry: Entry) -> None:
        facts = entry.id, uid, entry.ended, _encode(entry)
        self._run("INSERT OR REPLACE INTO ledger VALUES (NULL, ?, ?, ?, ?)", *facts)
        self._run("DELETE FROM ledger WHERE number <= last_insert_rowid() - ?", _KEPT_LEDGER_LINES)

    def remove(self, job_id: str) -> None:
        """Removes a job. Its id stays taken, and its lines in the ledger stay."""
        self._run("INSERT OR IGNORE INTO removed VALUES (?)", job_id)
        self._run("DELETE FROM jobs WHERE id = ?", job_id)
        for table in ("job_keys", "steps", "attempts"):
            self._run(f"DELETE FROM {table} WHERE job = ?", job_id)

    def was_removed(self, job_id: str) -> bool:
        return bool(self._run("SELECT 1 FROM removed WHERE job = ?", job_id))

    def _rows(self, condition: str, *values: object) -> Iterator[Row]:
        found = self._run(f"SELECT stored, standing, secrets FROM jobs WHERE {condition}", *values)
        return (Row(_decode_stored(a), _decode_standing(b), secrets) for a, b, secrets in found)

    def job(self, job_id: str) -> Row | None:
        return next(self._rows("id = ?", job_id), None)

    def active(self) -> Iterable[Row]:
        """Returns the jobs that the scheduler still has work for, oldest first."""
        return self._rows("is_active ORDER BY stamp")

    def inactive(self, uid: int | None, *, only_owing: bool) -> Iterable[Row]:
        """Returns the other jobs of one user or of all, or only those whose results have yet to come."""
        return self._rows(
            "NOT is_active AND owes_results >= ?1 AND (?2 IS NULL OR uid = ?2)", only_owing, uid
        )

    def matching(self, column: str, pattern: str, uid: int | None) -> list[tuple[str, int, float, bool]]:
        """Returns the id, uid, stamp and whether it is over, of each job with that `name` or with an `id`
        that starts so. The newest comes first."""
        test = "name = ?1" if column == "name" else "id >= ?1 AND id < ?1 || '~'"
        return self._run(
            f"SELECT id, uid, stamp, ended IS NOT NULL FROM jobs WHERE {test} AND (?2 IS NULL OR uid = ?2) "
            "ORDER BY stamp DESC",
            *(pattern, uid),
        )

    def dispensable(self, uid: int, keep: int) -> Sequence[str]:
        """Returns the user's jobs that can be forgotten, other than the `keep` that ended last."""
        found = self._run(
            "SELECT id FROM (SELECT id, is_dispensable FROM jobs WHERE uid = ? AND ended IS NOT NULL "
            "ORDER BY ended DESC LIMIT -1 OFFSET ?) WHERE is_dispensable",
            *(uid, max(keep, 0)),
        )
        return [job_id for (job_id,) in found]

    def keys_of(self, job_id: str) -> bytes:
        return b"".join(keys for (keys,) in self._run("SELECT keys FROM job_keys WHERE job = ?", job_id))

    def raw_steps(self, job_id: str, after: int = 0, limit: int = -1) -> list[tuple[int, bytes]]:
        statement = "SELECT number, step FROM steps WHERE job = ? AND number > ? ORDER BY number LIMIT ?"
        return self._run(statement, job_id, after, limit)

    def steps(self, job_id: str) -> Iterator[Step]:
        return (msgspec.json.decode(step, type=Step) for _, step in self.raw_steps(job_id))

    def attempt(self, job_id: str, number: int, attempt: int) -> tuple[Agent, str | None] | None:
        """Returns the agent and the framework that an attempt was launched on."""
        statement = "SELECT agent, framework FROM attempts WHERE job = ? AND instance = ? AND attempt = ?"
        found = self._run(statement, job_id, number, attempt)
        return (msgspec.json.decode(found[0][0], type=Agent), found[0][1]) if found else None

    def ledger(self, uid: int | None, since: float, after: int, limit: int) -> list[tuple[int, bytes]]:
        return self._run(
            "SELECT number, entry FROM ledger WHERE number > ?1 AND ended >= ?2 AND (?3 IS NULL OR uid = ?3) "
            "ORDER BY number LIMIT ?4",
            *(after, since, uid, limit),
        )
