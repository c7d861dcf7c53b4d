"""Checks the images that a row names when it is loaded, and reads them into data URLs when it is used."""

import asyncio
import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rnowflow.errors import Refused
from rnowflow.types import Message

MAX_BYTES = 20 * 2**20
DOWNLOAD_SECONDS = 30.0

IMAGE_PART_TYPES = ("image_url", "image", "input_image")
IMAGE_SOURCE_KEYS = ("image_url", "image", "url", "path")
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SIGNATURES = {
    "png": rb"\x89PNG\r\n\x1a\n",
    "jpeg": rb"\xff\xd8\xff",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM....\0\0\0\0",
}
_SIGNATURE_BYTES = 12
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
_EXAMPLE = '{"type": "image_url", "image_url": {"url": "images/cat.png"}}'


def image_fault(part: dict[str, Any], folder: Path) -> tuple[str, str] | None:
    """Return the cause and fix if `part` isn't a usable image. This reads a few bytes, and downloads nothing."""
    try:
        source = _source(part)
        if not _is_remote(source):
            image_format(_describe(source), _read(source, folder, _SIGNATURE_BYTES))
    except Refused as refusal:
        (problem,) = refusal.problems.found
        return problem.cause, problem.fix
    return None


def inline_images(messages: Sequence[Message], folder: Path) -> list[Message]:
    """Return the messages with each image as an `image_url` part that holds a data URL. Downloads block."""
    try:
        return [
            {**message, "content": [_inline_part(part, folder) for part in content]}
            if isinstance(content := message.get("content"), list)
            else message
            for message in messages
        ]
    except Refused as refusal:
        (problem,) = refusal.problems.found
        raise ValueError(f"{problem.cause}; {problem.fix}") from None


async def with_images(messages: list[Message], folder: Path) -> list[Message]:
    """Run `inline_images` in a thread, if the messages have any images."""
    parts = (
        part for message in messages if isinstance(message.get("content"), list) for part in message["content"]
    )
    if any(part["type"] != "text" for part in parts):
        return await asyncio.to_thread(inline_images, messages, folder)
    return messages


def local_image(source: str, folder: Path) -> bytes | None:
    """Return the bytes of the image in a file or a data URL, or None if `source` is an http(s) URL."""
    if _is_remote(source):
        return None
    data = _read(source, folder, MAX_BYTES)
    image_format(_describe(source), data)
    return data


def _inline_part(part: dict[str, Any], folder: Path) -> dict[str, Any]:
    if part.get("type") == "text":
        return part
    source = _source(part)
    data = _download(source) if _is_remote(source) else _read(source, folder, MAX_BYTES)
    url = f"data:image/{image_format(_describe(source), data)};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _source(part: dict[str, Any]) -> str:
    if (kind := part.get("type")) not in IMAGE_PART_TYPES:
        raise Refused(f"a part of type {kind!r} is not supported", f"use text, or an image: {_EXAMPLE}")
    for key in _SIZE_KEYS:
        if part.get(key) is not None:
            raise Refused(f"an image can't set its own `{key}`", "remove it, and set model.max_image_pixels")
    source = next((part[key] for key in IMAGE_SOURCE_KEYS if part.get(key)), None)
    if isinstance(source, dict):
        source = source.get("url") or source.get("path")
    if not (isinstance(source, str) and source.strip()):
        raise Refused("an image part names no image", f"write it as {_EXAMPLE}")
    return source.strip()


def _is_remote(source: str) -> bool:
    scheme = _SCHEME.match(source)
    if not scheme or scheme[1].lower() == "file":
        return False
    try:
        if (url := urlsplit(source)).scheme in ("http", "https") and url.hostname and url.port != 0:
            return True
    except ValueError:
        pass
    raise Refused(f"{_describe(source)} can't be fetched", "use a file's path, an http(s) URL or a data URL")


def _read(source: str, folder: Path, count: int) -> bytes:
    """Return at least the first `count` bytes of a data URL or a file."""
    if source[:5].lower() == "data:":
        return _read_data_url(source, count)
    try:
        file = folder / Path(unquote(source[len("file://") :]) if _SCHEME.match(source) else source).expanduser()
        if file.is_file():
            _check_size(source, file.stat().st_size)
            with file.open("rb") as stream:
                return stream.read(count)
    except PermissionError:
        raise Refused(f"{_describe(source)} may not be read", "check the file's permissions") from None
    except (OSError, RuntimeError):  # a name too long for a file, or an unknown ~user
        pass
    fix = "give its path from the project's folder; base64 needs `data:image/png;base64,` before it"
    raise Refused(f"{_describe(source)} is not a file", fix)


def _read_data_url(source: str, count: int) -> bytes:
    if header := _DATA_URL.match(source):
        _check_size(source, (len(source) - header.end()) * 3 // 4)
        text = "".join(source[header.end() : header.end() + 2 * count].split()).rstrip("=")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), altchars="-_", validate=True)
        except ValueError:
            pass
    raise Refused("an image's data URL is not base64", "write it as data:image/png;base64,BASE64")


def _download(source: str) -> bytes:
    from rnowflow.project.download import download  # importing httpx2 would slow `check` down

    try:
        data = download(source, MAX_BYTES + 1, DOWNLOAD_SECONDS)
    except OSError as error:
        fix = "check the URL, or put the file in the project"
        raise Refused(f"{_describe(source)} can't be fetched: {error}", fix) from None
    _check_size(source, len(data))
    return data


def _check_size(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise Refused(f"{_describe(source)} is larger than {MAX_BYTES / 2**20:g} MiB", "scale it down")


def image_format(subject: str, data: bytes) -> str:
    """Detect an image's format from its content, since file names and declared types are often wrong."""
    for name, signature in _SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return name
    raise Refused(f"{subject} is not a PNG, JPEG, WebP, GIF or BMP", "convert it to one of these")


def _describe(source: str) -> str:
    """Name an image for an error message, without the parts of a URL that may hold keys."""
    if source[:5].lower() == "data:":
        return "the image in a data URL"
    if _SCHEME.match(source):
        source = re.sub(r"(?<=//)[^/]*@|[?#].*", "", source)
    return f"the image {source[:120]!r}"
