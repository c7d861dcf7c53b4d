"""Chooses the files of a project that may go into a box."""

import hashlib
import json
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import IO

_PRIVATE_AT_TOP = ("rewards.py", "config.yml", "config.yaml", "*.jsonl", "runs", "rollouts", "multirun")
_PRIVATE_ANYWHERE = (
    *(".env", ".env.*", ".envrc", ".git", "__pycache__"),
    *(".aws", ".git-credentials", ".netrc", ".pypirc", ".ssh"),
)
_PRIVATE_FOLDER_MARKS = ("run.json", "pyvenv.cfg")


@dataclass
class Selection:
    """Some files of a folder. Secrets, answers and runs come along only when they are named exactly."""

    folder: Path
    private: Iterable[Path] = ()
    ignored: Callable[[Path], bool] = lambda path: False
    """It is given paths relative to the folder."""
    paths: set[Path] = field(default_factory=set)
    withheld: set[Path] = field(default_factory=set)
    generated: dict[str, bytes] = field(default_factory=dict)
    """By name. They take the place of the folder's own."""

    def __post_init__(self) -> None:
        self.folder = self.folder.resolve()
        self.private = {(self.folder / path).resolve() for path in self.private}

    def add(self, pattern: str) -> None:
        """A file, a folder or a wildcard. As in Docker, it can't lead out of the folder."""
        pattern = os.path.normpath(f"/{pattern}").lstrip("/")
        if os.path.lexists(named := self.folder / pattern):
            self._take(named)
            if named.is_symlink() and named.resolve().is_relative_to(self.folder):
                self._take(named.resolve())
            return
        for path in self.folder.glob(pattern.replace("**", "*")):
            inner = (one for one in (path, *path.parents) if self.folder in one.parents)
            self._offer(path, private=any(map(self._is_private, inner)))

    def digest(self, *more: object) -> str:
        total = hashlib.sha256(repr(more).encode())
        for entry, content in self._entries():
            checksum = hashlib.file_digest(content, "sha256").digest() if content else b""
            total.update(repr((entry.name, entry.type, entry.mode, entry.linkname, checksum)).encode())
        return total.hexdigest()[:16]

    def archive(self, file: IO[bytes], under: str = "") -> None:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for entry, content in self._entries():
                entry.name = under + entry.name
                tar.addfile(entry, content)
        file.seek(0)

    def copy_to(self, folder: Path) -> None:
        for entry, content in self._entries():
            if content:
                (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / entry.name).write_bytes(content.read())

    def _offer(self, path: Path, private: bool) -> None:
        if private:
            self.withheld.add(path)
        else:
            self._take(path)

    def _take(self, path: Path) -> None:
        if path != self.folder and not self.ignored(path.relative_to(self.folder)):
            self.paths.add(path)
        if path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                self._offer(child, self._is_private(child))

    def _is_private(self, path: Path) -> bool:
        patterns = _PRIVATE_ANYWHERE + (_PRIVATE_AT_TOP if path.parent == self.folder else ())
        marked = any(os.path.lexists(path / mark) for mark in _PRIVATE_FOLDER_MARKS)
        return marked or path in self.private or any(map(path.match, patterns))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def _entries(self) -> Iterator[tuple[tarfile.TarInfo, BufferedReader | BytesIO | None]]:
        yield from _generated_entries(self.generated)
        for path in sorted(self.paths):
            if (name := self._name(path)) in self.generated:
                continue
            entry, status = tarfile.TarInfo(name), path.lstat()
            entry.mode, entry.mtime = status.st_mode & 0o777, int(status.st_mtime)
            if path.is_symlink():
                entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                yield entry, None
            elif path.is_dir():
                entry.type = tarfile.DIRTYPE
                yield entry, None
            elif path.is_file():
                entry.size = status.st_size
                with path.open("rb") as content:
                    yield entry, content


def _generated_entries(files: Mapping[str, bytes]) -> Iterator[tuple[tarfile.TarInfo, BytesIO]]:
    for name, content in sorted(files.items()):
        entry = tarfile.TarInfo(name)
        entry.size = len(content)
        yield entry, BytesIO(content)


def read_text(path: Path) -> str:
    """Read a file in any Unicode encoding. Windows shells write UTF-16, and Windows editors add a BOM."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), errors="replace").replace("\r\n", "\n")


def tail(log: str, lines: int = 20) -> str:
    return "\n".join(log.strip().splitlines()[-lines:])[-4000:]
