import sqlite3
from contextlib import closing
from pathlib import Path

SCRIPT = Path("shop.sql").read_text()
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE)
MAX_STEPS, MAX_ROWS, MAX_BYTES = 1_000_000, 1000, 100_000


def rows_of(query: str) -> list[tuple]:
    """Return the query's rows. Raise sqlite3.Error if it is invalid, writes, or runs for too long."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(SCRIPT)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: True, MAX_STEPS)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_BYTES)
        return database.execute(query).fetchmany(MAX_ROWS)
