"""Folders in pieces that fit in a message, for machines that share no disk."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_PARCEL_BYTES = 32 * 2**20


class Piece(NamedTuple):
    file: str
    offset: int
    size: int
    mode: int


def identity(folder: Path) -> tuple[int, int] | None:
    """Equal on two machines only if they see the same folder."""
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def files_in(folder: Path, wanted: Callable[[Path], bool] = lambda _: True) -> Iterator[Path]:
    """Links are followed, as a model in the Hub's cache needs, but no folder is entered from inside itself."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        here, real = Path(parent), Path(parent).resolve()
        folders[:] = sorted(
            one for one in folders if wanted(here / one) and not real.is_relative_to((here / one).resolve())
        )
        yield from (here / name for name in sorted(names) if wanted(here / name) and (here / name).is_file())


def parcels(folder: Path, wanted: Callable[[Path], bool] = lambda _: True) -> list[list[Piece]]:
    packed: list[list[Piece]] = [[]]
    held = 0
    for file in files_in(folder, wanted):
        status = file.stat()
        for offset in range(0, max(1, status.st_size), _PARCEL_BYTES):
            size = min(_PARCEL_BYTES, status.st_size - offset)
            if held + size > _PARCEL_BYTES:
                packed.append([])
                held = 0
            packed[-1].append(Piece(str(file.relative_to(folder)), offset, size, status.st_mode & 0o777))
            held += size
    return packed


def read(folder: Path, parcel: Sequence[Piece]) -> list[bytes]:
    contents = []
    for piece in parcel:
        with (folder / piece.file).open("rb") as file:
            file.seek(piece.offset)
            contents.append(file.read(piece.size))
    return contents


def write(folder: Path, parcel: Sequence[Piece], contents: Sequence[bytes]) -> None:
    """Parcels must come in order."""
    folder.mkdir(parents=True, exist_ok=True)
    for piece, content in zip(parcel, contents, strict=True):
        (path := folder / piece.file).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if piece.offset else "wb") as file:
            file.write(content)
        path.chmod(piece.mode | 0o600)
