"""Files and folders that appear whole or not at all, even across a crash or a full disk."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def write_text(path: Path, text: str, mode: int = 0o666) -> None:
    write_lines(path, [text], mode)


def write_lines(path: Path, lines: Iterable[str], mode: int = 0o666) -> None:
    partial = _beside(path, "partial")
    try:
        partial.unlink(missing_ok=True)
        partial.touch(mode)
        with partial.open("w", encoding="utf-8") as file:
            file.writelines(lines)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `path` if the block succeeds."""
    partial = _beside(path, "partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        remove_folder(path)
        partial.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def filling(path: Path) -> Iterator[Path]:
    """As `folder`, but one that exists stays where it is: it may be a mount point, or someone's working folder."""
    if not path.is_dir():
        with folder(path) as partial:
            yield partial
        return
    with tempfile.TemporaryDirectory(prefix=".partial", dir=path) as inside:
        yield Path(inside)
        for written in list(Path(inside).iterdir()):
            written.rename(path / written.name)


def remove_folder(path: Path) -> None:
    doomed = _beside(path, "removed")
    shutil.rmtree(doomed, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(doomed))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path, purpose: str) -> Path:
    return path.with_name(f".{path.name}.{purpose}")
