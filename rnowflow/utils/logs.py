"""Routes rnowflow's log records to handlers, all of which redact secrets."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rnowflow.utils.redaction import redact


class RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text: str = redact(super().format(record))
        return text


@contextmanager
def handled_by(handler: logging.Handler) -> Iterator[None]:
    """Send the records of the core and the plugins to `handler` within the block."""
    loggers = [logging.getLogger(name) for name in ("rnowflow", "rnowflow_plugins")]
    for logger in loggers:
        logger.setLevel(logging.DEBUG)
        logger.addHandler(handler)
        logger.propagate = False  # a handler that some library puts on the root would not redact
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = not logger.handlers
        with suppress(OSError):
            handler.close()


class _RunLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the error. On a full disk, logging's own report would print the record unredacted."""


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    handler = _RunLog(file, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(RedactingFormatter("%(asctime)s %(levelname)s %(message)s"))
    with handled_by(handler):
        yield
