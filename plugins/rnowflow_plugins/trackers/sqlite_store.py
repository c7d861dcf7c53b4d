"""Creates MLflow's SQLite store atomically, so that it is either complete or absent.

MLflow builds a store by running its migrations one by one, and can never open one that was left halfway.
"""

import glob
import itertools
import logging
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from rnowflow.api import Failed

log = logging.getLogger(__name__)

_SCHEME = "sqlite:///"
_FILLED_BY_MIGRATIONS = ("alembic_version", "workspaces", "sqlite_sequence")
_JOURNALS = ("-journal", "-wal", "-shm")
_BUSY_SECONDS = 20


def database_path(uri: str) -> Path | None:
    """Return the file of a SQLite URI, or None for any other URI."""
    name = uri.removeprefix(_SCHEME).partition("?")[0]
    return Path(name).resolve() if uri.startswith(_SCHEME) and name != ":memory:" else None


@contextmanager
def locked_store(database: Path, build: Callable[[str], object]) -> Iterator[None]:
    """Lock the store, creating it first if it is unfinished. `build` creates a store at a given URI."""
    from filelock import FileLock

    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):
        if is_unfinished(database):
            _create_store(database, build)
        yield


def is_unfinished(database: Path) -> bool:
    """Return whether the store is absent or has no data. A finished one has at least the default experiment."""
    if not database.exists():
        return True
    try:
        with closing(sqlite3.connect(database, _BUSY_SECONDS)) as connection:
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            quoted = (name.replace('"', '""') for (name,) in tables if name not in _FILLED_BY_MIGRATIONS)
            return not any(connection.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone() for name in quoted)
    except sqlite3.OperationalError as error:
        raise Failed(f"{database} can't be opened: {error}") from error
    except sqlite3.DatabaseError as error:
        fix = "Restore it, or move it away and send your runs again with `rnowflow sync RUN`"
        raise Failed(f"{database} is damaged: {error}. {fix}.") from error


def _create_store(database: Path, build: Callable[[str], object]) -> None:
    # MLflow keeps its connections by URI, so a second try in this process needs another name.
    partial = database.with_name(f".{database.name}.partial-{secrets.token_hex(4)}")
    try:
        build(f"{_SCHEME}{partial}")
        if database.exists() and database.stat().st_size:
            names = (Path(f"{database}.unfinished-{number}") for number in itertools.count(1))
            aside = database.rename(next(name for name in names if not name.exists()))
            log.warning("MLflow's store was left half made, without any runs. It has been moved to %s.", aside)
        for suffix in _JOURNALS:  # SQLite would apply an earlier file's journal to the new one.
            Path(f"{database}{suffix}").unlink(missing_ok=True)
        partial.replace(database)
    except Exception as error:
        raise Failed(f"{database} could not be made: {str(error).partition(chr(10))[0]}") from error
    finally:
        for leftover in database.parent.glob(f".{glob.escape(database.name)}.partial-*"):
            leftover.unlink()
