"""Each row is committed as it is written, so a killed run loses only what was in flight."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from kernelwright.core.attempts import Attempt, Exchange, Payoff, Precedent
from kernelwright.core.errors import UsageError
from kernelwright.core.record import Record
from kernelwright.core.report import Imports, Report, Trial

Stored = TypeVar("Stored", bound=Record)
STORE_FILE = "trials.sqlite"
FORMAT = 1
APPLICATION_ID = 0x4B57524E  # "KWRN": tells our files from other SQLite files

SCHEMA = (
    "CREATE TABLE trials (id INTEGER PRIMARY KEY, key TEXT NOT NULL, task TEXT NOT NULL, record TEXT NOT NULL)",
    "CREATE INDEX trials_by_key ON trials (key)",
    "CREATE INDEX trials_by_task ON trials (task)",
    "CREATE TABLE results (id INTEGER PRIMARY KEY, key TEXT NOT NULL, source TEXT NOT NULL, report TEXT NOT NULL)",
    "CREATE INDEX results_by_key ON results (key)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
LOGS = ("attempts", "exchanges", "imports", "precedents", "payoffs")
"""Tables of JSON records, each filed under a key."""


class Store:
    """Holds no connection between calls, so threads and processes can share one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._connect() as db:
            db.execute("BEGIN IMMEDIATE")
            if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                for statement in SCHEMA:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise UsageError(f"{path} is not a kernelwright store", "Move it, or choose another folder.")
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise UsageError(f"{path} has format {version}; this release reads {FORMAT}", "Upgrade kernelwright.")
            for log in LOGS:
                db.execute(f"CREATE TABLE IF NOT EXISTS {log} (id INTEGER PRIMARY KEY, key TEXT, record TEXT NOT NULL)")
                db.execute(f"CREATE INDEX IF NOT EXISTS {log}_by_key ON {log} (key)")

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        try:
            db = sqlite3.connect(self.path, timeout=60)
            try:
                with db:
                    yield db
            finally:
                db.close()
        except sqlite3.DatabaseError as error:
            raise UsageError(
                f"Cannot use the store {self.path}: {error}", "Move that file away, or choose another folder."
            ) from None

    def append(self, trial: Trial) -> None:
        with self._connect() as db:
            row = (trial.key, trial.task, trial.model_dump_json())
            db.execute("INSERT INTO trials (key, task, record) VALUES (?, ?, ?)", row)

    def find(self, key: str) -> Trial | None:
        """The latest trial with this key."""
        with self._connect() as db:
            row = db.execute("SELECT record FROM trials WHERE key = ? ORDER BY id DESC LIMIT 1", (key,)).fetchone()
        return self._read(Trial, row[0]) if row else None

    def trials(self, task: str) -> list[Trial]:
        """Every trial of the task with this name, oldest first."""
        with self._connect() as db:
            rows = db.execute("SELECT record FROM trials WHERE task = ? ORDER BY id", (task,)).fetchall()
        return [self._read(Trial, record) for (record,) in rows]

    def append_result(self, key: str, source: str, report: Report) -> None:
        """Keep a finished search: the bytes that were judged and their report."""
        with self._connect() as db:
            row = (key, source, report.model_dump_json())
            db.execute("INSERT INTO results (key, source, report) VALUES (?, ?, ?)", row)

    def find_result(self, key: str) -> tuple[str, Report] | None:
        with self._connect() as db:
            query = "SELECT source, report FROM results WHERE key = ? ORDER BY id DESC LIMIT 1"
            row = db.execute(query, (key,)).fetchone()
        return (row[0], self._read(Report, row[1])) if row else None

    def append_imports(self, key: str, imports: Imports) -> None:
        self._log("imports", key, imports)

    def imports(self, key: str) -> Imports:
        """Of the latest result with this key."""
        return next((self._read(Imports, record) for record in self._logged("imports", key, 1)), Imports())

    def append_attempt(self, attempt: Attempt) -> None:
        self._log("attempts", attempt.search, attempt)

    def attempts(self, search: str) -> list[Attempt]:
        """The latest state of each attempt of a search, in order of number."""
        states = (self._read(Attempt, record) for record in self._logged("attempts", search))
        latest = {each.number: each for each in states}
        return [latest[number] for number in sorted(latest)]

    def append_exchange(self, exchange: Exchange) -> None:
        self._log("exchanges", exchange.search, exchange)

    def exchanges(self, search: str) -> list[Exchange]:
        return [self._read(Exchange, record) for record in self._logged("exchanges", search)]

    def append_precedent(self, precedent: Precedent) -> None:
        self._log("precedents", f"{precedent.language} {precedent.category}", precedent)

    def precedents(self, language: str, category: str, most: int) -> list[Precedent]:
        """The latest ones."""
        return [self._read(Precedent, each) for each in self._logged("precedents", f"{language} {category}", most)]

    def append_payoff(self, payoff: Payoff) -> None:
        self._log("payoffs", f"{payoff.language} {payoff.category}", payoff)

    def payoffs(self, language: str, category: str, most: int) -> list[Payoff]:
        """The latest ones."""
        return [self._read(Payoff, each) for each in self._logged("payoffs", f"{language} {category}", most)]

    def _read(self, kind: type[Stored], text: str) -> Stored:
        try:
            return kind.model_validate_json(text)
        except ValidationError:
            cause = f"The store {self.path} is damaged, or was written by a later release"
            raise UsageError(cause, "Move that file away, or choose another folder.") from None

    def _log(self, table: str, key: str, record: Record) -> None:
        with self._connect() as db:
            db.execute(f"INSERT INTO {table} (key, record) VALUES (?, ?)", (key, record.model_dump_json()))

    def _logged(self, table: str, key: str, most: int = -1) -> list[str]:
        with self._connect() as db:
            query = f"SELECT record FROM {table} WHERE key = ? ORDER BY id DESC LIMIT ?"
            return [record for (record,) in reversed(db.execute(query, (key, most)).fetchall())]
