"""Streams the records of a file or of a data set on the Hub."""

import bz2
import gzip
import lzma
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from rnowflow.data.documents import read_document
from rnowflow.data.encodings import open_source
from rnowflow.data.spreadsheets import read_csv
from rnowflow.data.workbooks import read_workbook
from rnowflow.errors import Problems, Refused, closest
from rnowflow.project.rows import read_rows
from rnowflow.runs.atomic import path_in_errors
from rnowflow.utils.textfiles import display_path, read_first_bytes

Records = Iterator[tuple[int, Any]]
IsHeader = Callable[[Sequence[str]], bool]

_JSON = (".json", ".jsonl", ".ndjson")
_DOCUMENTS = (".txt", ".md")
_SUFFIXES = (*_JSON, *_DOCUMENTS, ".csv", ".tsv", ".parquet", ".xlsx", ".gz", ".bz2", ".xz", ".zst")
_DECOMPRESSORS: dict[bytes, Callable[[str], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: import_module("pyarrow").input_stream(path, compression="zstd"),
}
_SIGNATURE_BYTES = 262  # a tar archive's signature ends here
# For each flag, the kinds of source that it applies to, and their name in messages.
_FLAGS = {
    "encoding": (("csv", "document"), "CSV and text files"),
    "sheet": (("workbook",), "workbooks"),
    "subset": (("set",), "data sets"),
    "split": (("set",), "data sets"),
}


@dataclass(frozen=True)
class Source:
    """A file, a folder or a data set on the Hub, and the part of it to read."""

    name: str
    subset: str | None = None
    split: str | None = None
    encoding: str | None = None
    limit: int | None = None
    sheet: str | None = None

    @property
    def path(self) -> Path:
        return Path(self.name).expanduser()

    def records(self, is_header: IsHeader, problems: Problems, *, text: bool = False) -> Records:
        """Yield each record with its line number or position. With `text`, a text file is read as a document."""
        return islice(self._records(is_header, problems, text), self.limit)

    def _records(self, is_header: IsHeader, problems: Problems, text: bool) -> Records:
        if text and (documents := _documents_in(self.path)):
            self._check_flags("document")
            for path in documents:
                with open_source(path, display_path(path), self.encoding) as file:
                    yield from read_document(file, display_path(path))
            return
        if not self.path.is_file():
            self._check_flags("set")
            yield from enumerate(map(_without_nulls, self._read_data_set()), 1)
            return
        name = display_path(self.path)
        with _decompressed(self.path) as path:
            kind = _file_kind(path, name, self.encoding, is_header, text)
            self._check_flags(kind)
            if kind == "csv":
                yield from read_csv(path, name, self.encoding, is_header, problems)
            elif kind == "json":
                yield from ((row.line, row.value) for row in read_rows(path, problems, name))
            elif kind == "workbook":
                yield from read_workbook(path, name, self.sheet, is_header)
            elif kind == "parquet":
                yield from enumerate(map(_without_nulls, self._read_parquet(path)), 1)
            else:
                with open_source(path, name, self.encoding) as file:
                    yield from read_document(file, name)

    def _check_flags(self, kind: str) -> None:
        for flag, (kinds, meant_for) in _FLAGS.items():
            if getattr(self, flag) and kind not in kinds:
                raise Refused(f"--{flag} is for {meant_for}", "remove it")

    def _read_parquet(self, path: Path) -> Iterator[Any]:
        arrow, parquet = import_module("pyarrow"), import_module("pyarrow.parquet")
        try:
            for batch in parquet.ParquetFile(path).iter_batches(256):
                yield from batch.to_pylist()
        except (arrow.ArrowException, OSError) as error:
            raise Refused(
                f"the file can't be read as Parquet: {error}", "copy or download it again", self.name
            ) from error

    def _read_data_set(self) -> Iterator[Any]:
        path = self.path
        if not path.is_dir() and (
            path.suffix.lower() in _SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", self.name)
        ):
            near = closest(path.name, (file.name for file in path.parent.glob("*")))
            fix = f"did you mean '{near}'?" if near else "name a file, or a data set on the Hub as OWNER/NAME"
            raise Refused("there is no such file", fix, self.name)
        datasets = import_module("datasets")
        datasets.disable_progress_bars()
        try:
            name = str(path) if path.is_dir() else self.name
            rows = datasets.load_dataset(name, self.subset, split=self.split or "train", streaming=True)
            yield from rows.decode(False) if rows.features else rows  # keep images as bytes
        except Exception as error:  # `datasets` has many error types, and passes on those of its file readers
            fix = "check its name, --subset and --split, and the connection; a gated set needs HF_TOKEN"
            raise Refused(
                f"the data set can't be read: {' '.join(str(error).split())[:500]}", fix, self.name
            ) from error


@contextmanager
def _decompressed(path: Path) -> Iterator[Path]:
    """Yield the file, or a temporary copy of its content if it is compressed, since the readers seek."""
    start = read_first_bytes(path, _SIGNATURE_BYTES)
    decompress = next((opener for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), None)
    if decompress is None:
        yield path
        return
    with tempfile.NamedTemporaryFile(suffix=Path(path.stem).suffix) as copy, decompress(str(path)) as content:
        while True:
            try:
                chunk = content.read(2**20)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                cause = f"the file can't be decompressed: {error}"
                raise Refused(cause, "copy or download it again", display_path(path)) from error
            if not chunk:
                break
            with path_in_errors(tempfile.gettempdir()):
                copy.write(chunk)
                copy.flush()
        yield Path(copy.name)


def _file_kind(path: Path, name: str, encoding: str | None, is_header: IsHeader, text: bool) -> str:
    """Return a file's format, judging by its content first and then by its suffix."""
    start = read_first_bytes(path, _SIGNATURE_BYTES)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise Refused("the file is an .xls workbook, or one with a password", "save it as a plain .xlsx", name)
    if start[257:] == b"ustar":
        raise Refused("the file is a tar archive", "unpack it", name)
    if start.startswith((b"PK\x03\x04", b"PAR1")):
        return "parquet" if start.startswith(b"PAR1") else "workbook"
    with open_source(path, name, encoding) as file:
        opening = file.read(4096).lstrip(" \t\r\n\ufeff")
    if path.suffix.lower() in _JSON or re.match(r'\[?\s*\{\s*"', opening):
        return "json"
    first_line = opening.partition("\n")[0]
    is_table = is_header(first_line.replace('"', "").split("\t")) or is_header(
        re.split(r'"?[,;]"?(?! )', first_line)
    )
    return "document" if text and path.suffix.lower() in (*_DOCUMENTS, "") and not is_table else "csv"


def _documents_in(folder: Path) -> list[Path]:
    """Return the files of a folder that holds nothing but text files."""
    found = (path for path in folder.rglob("*") if path.is_file()) if folder.is_dir() else ()
    files = sorted(
        path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )
    return files if all(path.suffix.lower() in _DOCUMENTS for path in files) else []


def _without_nulls(value: Any) -> Any:
    """Drop null fields. Arrow adds them to a record for the nested fields that only other records have."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
