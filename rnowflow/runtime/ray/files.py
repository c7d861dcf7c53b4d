"""Splits folders into chunks that fit in a message, for machines that share no disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_CHUNK_BYTES = 32 * 2**20


class FileRange(NamedTuple):
    """Part of a file, named relative to its folder. A chunk is a list of these."""

    file: str
    offset: int
    size: int
    mode: int


def identity(folder: Path) -> tuple[int, int] | None:
    """Return a value that is equal on two machines only if they see the same folder."""
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def files_in(folder: Path, wanted: Callable[[Path], bool] = lambda _: True) -> Iterator[Path]:
    """Yield a folder's files. Links are followed, as the Hub's cache needs, unless they form a cycle."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        current, real = Path(parent), Path(parent).resolve()
        folders[:] = sorted(
            name
            for name in folders
            if wanted(current / name) and not real.is_relative_to((current / name).resolve())
        )
        yield from (
            current / name for name in sorted(names) if wanted(current / name) and (current / name).is_file()
        )


def chunks(folder: Path, wanted: Callable[[Path], bool] = lambda _: True) -> list[list[FileRange]]:
    packed: list[list[FileRange]] = [[]]
    chunk_bytes = 0
    for file in files_in(folder, wanted):
        status = file.stat()
        for offset in range(0, max(1, status.st_size), _CHUNK_BYTES):
            size = min(_CHUNK_BYTES, status.st_size - offset)
            if chunk_bytes + size > _CHUNK_BYTES:
                packed.append([])
                chunk_bytes = 0
            packed[-1].append(FileRange(str(file.relative_to(folder)), offset, size, status.st_mode & 0o777))
            chunk_bytes += size
    return packed


def read(folder: Path, chunk: Sequence[FileRange]) -> list[bytes]:
    contents = []
    for part in chunk:
        with (folder / part.file).open("rb") as file:
            file.seek(part.offset)
            contents.append(file.read(part.size))
    return contents


def write(folder: Path, chunk: Sequence[FileRange], contents: Sequence[bytes]) -> None:
    """Write one chunk. A folder's chunks must be written in order."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, content in zip(chunk, contents, strict=True):
        (path := folder / part.file).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if part.offset else "wb") as file:
            file.write(content)
        path.chmod(part.mode | 0o600)
