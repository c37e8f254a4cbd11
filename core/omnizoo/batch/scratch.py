"""Somewhere to note a fact about each row, without memory growing with the rows."""

import json
import sqlite3
from collections.abc import Iterator

from omnizoo.batch.records import Job


class DiskDict:
    """Strings by ASCII keys, in a temporary file that is gone however the process ends."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, value TEXT)")

    def __setitem__(self, key: str, value: str) -> None:
        self._database.execute(
            "INSERT INTO entries VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value", (key, value)
        )

    def get(self, key: str) -> str | None:
        found = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return str(found[0]) if found else None

    def values(self) -> Iterator[str]:
        """In the order in which their keys were first set."""
        return (value for (value,) in self._database.execute("SELECT value FROM entries ORDER BY rowid"))

    def close(self) -> None:
        self._database.close()


class JobList:
    """Jobs in the order in which they were added, each key once."""

    def __init__(self) -> None:
        self._jobs = DiskDict()

    def add(self, job: Job) -> None:
        self._jobs[job.key] = json.dumps(vars(job))

    def __iter__(self) -> Iterator[Job]:
        return (Job(**json.loads(fields)) for fields in self._jobs.values())
