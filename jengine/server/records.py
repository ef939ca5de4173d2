"""What the server keeps in SQLite: sessions, training runs, samplers and checkpoints.

A file of an earlier version must open for ever. To change a table, raise VERSION and add the migration here.
"""

import contextlib
import json
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from jengine.errors import ConfigError
from jengine.server.kinds import Kind
from jengine.server.paths import TinkerPath

VERSION = 1
FILE = "server.sqlite"
_TABLES = f"""
BEGIN;
CREATE TABLE sessions (id TEXT PRIMARY KEY, time REAL NOT NULL, metadata TEXT NOT NULL, finished INTEGER NOT NULL);
CREATE TABLE runs (
    id TEXT PRIMARY KEY, session TEXT NOT NULL, base_model TEXT NOT NULL, kind TEXT NOT NULL, metadata TEXT NOT NULL,
    time REAL NOT NULL
);
CREATE TABLE samplers (id TEXT PRIMARY KEY, session TEXT NOT NULL, base_model TEXT NOT NULL, path TEXT, saved REAL);
CREATE TABLE checkpoints (
    path TEXT PRIMARY KEY, run TEXT NOT NULL, time REAL NOT NULL, size INTEGER NOT NULL, expires REAL,
    metadata TEXT NOT NULL, whole INTEGER NOT NULL
);
CREATE INDEX checkpoints_of_run ON checkpoints (run);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_USABLE = "whole AND (expires IS NULL OR expires > ?)"
Metadata = dict[str, str]


class Session(NamedTuple):
    metadata: Metadata
    finished: bool


class Run(NamedTuple):
    id: str
    session: str
    base_model: str  # As the client named it.
    kind: Kind
    metadata: Metadata
    time: float


class SamplerRecord(NamedTuple):
    """Of the base, or of a checkpoint as it was at the time `saved`."""

    id: str
    session: str
    base_model: str
    path: str | None = None
    saved: float | None = None


class Saved(NamedTuple):
    path: TinkerPath
    time: float
    size: int
    expires: float | None
    metadata: Metadata


class Records:
    """Each write is on the disk when its method returns. One thread at a time may use it."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def add_session(self, session_id: str, metadata: Metadata) -> None:
        self._execute("INSERT INTO sessions VALUES (?, ?, ?, 0)", (session_id, time.time(), json.dumps(metadata)))

    def session(self, session_id: str) -> Session | None:
        row = self._execute("SELECT metadata, finished FROM sessions WHERE id = ?", (session_id,)).fetchone()
        return row and Session(json.loads(row[0]), bool(row[1]))

    def sessions(self, limit: int, offset: int) -> list[str]:
        return self._column("SELECT id FROM sessions ORDER BY time DESC LIMIT ? OFFSET ?", limit, offset)

    def finish_session(self, session_id: str) -> None:
        self._execute("UPDATE sessions SET finished = 1 WHERE id = ?", (session_id,))

    def add_run(self, run: Run) -> None:
        row = run._replace(kind=json.dumps(run.kind._asdict()), metadata=json.dumps(run.metadata))  # type: ignore[arg-type]
        self._execute("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)", row)

    def run(self, run_id: str) -> Run | None:
        return next(iter(self._runs("WHERE id = ?", run_id)), None)

    def runs(self, limit: int, offset: int) -> list[Run]:
        return self._runs("ORDER BY time DESC LIMIT ? OFFSET ?", limit, offset)

    def count_runs(self) -> int:
        return self._column("SELECT count(*) FROM runs")[0]

    def runs_of(self, session_id: str) -> list[str]:
        return self._column("SELECT id FROM runs WHERE session = ? ORDER BY time", session_id)

    def add_sampler(self, sampler: SamplerRecord) -> None:
        self._execute("INSERT OR IGNORE INTO samplers VALUES (?, ?, ?, ?, ?)", sampler)

    def sampler(self, sampler_id: str) -> SamplerRecord | None:
        row = self._execute("SELECT * FROM samplers WHERE id = ?", (sampler_id,)).fetchone()
        return row and SamplerRecord(*row)

    def samplers_of(self, session_id: str) -> list[str]:
        return self._column("SELECT id FROM samplers WHERE session = ?", session_id)

    def begin_checkpoint(self, path: TinkerPath) -> None:
        """Before its folder is made, so that a start after a kill knows which folders are its own to remove."""
        self._execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?, 0, 0, NULL, '{}', 0)", (str(path), path.run_id))

    def commit_checkpoint(self, saved: Saved) -> None:
        self._execute(
            "UPDATE checkpoints SET time = ?, size = ?, expires = ?, metadata = ?, whole = 1 WHERE path = ?",
            (saved.time, saved.size, saved.expires, json.dumps(saved.metadata), str(saved.path)),
        )

    def withdraw_checkpoint(self, path: TinkerPath) -> None:
        self._execute("UPDATE checkpoints SET whole = 0 WHERE path = ?", (str(path),))

    def forget_checkpoint(self, path: TinkerPath) -> None:
        self._execute("DELETE FROM checkpoints WHERE path = ?", (str(path),))

    def checkpoint(self, path: TinkerPath) -> Saved | None:
        return next(iter(self._checkpoints(f"{_USABLE} AND path = ?", time.time(), str(path))), None)

    def checkpoints(self, run_id: str | None = None) -> list[Saved]:
        """The newest first."""
        if run_id is None:
            return self._checkpoints(_USABLE, time.time())
        return self._checkpoints(f"{_USABLE} AND run = ?", time.time(), run_id)

    def checkpoints_to_remove(self) -> list[TinkerPath]:
        return [saved.path for saved in self._checkpoints(f"NOT ({_USABLE})", time.time())]

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [value for (value,) in self._execute(query, values)]

    def _runs(self, clause: str, *values: Any) -> list[Run]:
        return [
            Run(run_id, session, base_model, Kind(**json.loads(kind)), json.loads(metadata), made)
            for run_id, session, base_model, kind, metadata, made in self._execute(
                f"SELECT * FROM runs {clause}", values
            )
        ]

    def _checkpoints(self, condition: str, *values: Any) -> list[Saved]:
        query = f"SELECT path, time, size, expires, metadata FROM checkpoints WHERE {condition} ORDER BY time DESC"
        return [
            Saved(TinkerPath.parse(path), made, size, expires, json.loads(metadata))
            for path, made, size, expires, metadata in self._execute(query, values)
        ]


@contextlib.contextmanager
def open_records(state_dir: Path) -> Iterator[Records]:
    """For one server at a time."""
    file = state_dir / FILE
    with contextlib.ExitStack() as stack:
        try:
            state_dir.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(state_dir / ".lock", timeout=0))
            database = sqlite3.connect(file, isolation_level=None, check_same_thread=False)
            stack.callback(database.close)
            if not (version := database.execute("PRAGMA user_version").fetchone()[0]):
                database.executescript(_TABLES)
            if (verdict := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)
        except filelock.Timeout:
            raise ConfigError(f"{state_dir} is in use by another server; give this one its own --state-dir") from None
        except (OSError, sqlite3.DatabaseError) as error:
            raise ConfigError(f"{file} cannot be opened: {error}; see --state-dir") from None
        if version > VERSION:
            raise ConfigError(f"{file}: expected version {VERSION}, got {version}; a newer jengine wrote it")
        yield Records(database)
