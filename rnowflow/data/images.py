"""Moves the images of a record's columns into its messages."""

import base64
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rnowflow.data.columns import BadRecord, Record, parse_cell
from rnowflow.types import Message

_COLUMNS = re.compile(r"(?:image|img|picture|photo)s?(?:_?(?:paths?|urls?|files?|\d+))?")
_PLACEHOLDER = re.compile(r"\n?<image(?: \d+)?>\n?")
_LOOKS_LIKE_IMAGE = re.compile(r"^data:image|^https?://|\.(?:png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
_OTHER_MEDIA = re.compile(r"(?:video|audio)s?")


def place_images(record: Record, messages: list[Message], folders: Sequence[Path], project: Path) -> list[Message]:
    """Put each image at its placeholder, or at the start of the first user turn if there are none.

    A relative path is looked up in `folders`, and rewritten so that it resolves from `project`.
    """
    for name in record.matching(_OTHER_MEDIA):
        raise BadRecord(f"`{name}` can't be shown to a model", f"add --ignore {name} if the text is enough")
    message_parts = [_split_at_placeholders(message) for message in messages]
    placeholders = [part for parts in message_parts for part in parts if _is_placeholder(part)]
    sources = []
    for name in record.matching(_COLUMNS):
        images = images if isinstance(images := parse_cell(record.values[name]), list) else [images]
        if placeholders or all(not isinstance(image, str) or _LOOKS_LIKE_IMAGE.search(image) for image in images):
            sources += [_image_url(image, name, folders, project) for image in images]
            record.take(name, "images")
    if not sources:
        return messages
    if not placeholders:
        placeholders = [{} for _ in sources]
        message_parts[next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)][
            :0
        ] = placeholders
    if len(placeholders) != len(sources):
        cause = "the row's images and its <image> placeholders differ in number"
        raise BadRecord(cause, "give each image one placeholder")
    for placeholder, source in zip(placeholders, sources, strict=True):
        placeholder.clear()
        placeholder.update(type="image_url", image_url={"url": source})
    return [
        message | {"content": parts} if any(part.get("type") != "text" for part in parts) else message
        for message, parts in zip(messages, message_parts, strict=True)
    ]


def _split_at_placeholders(message: Message) -> list[dict[str, Any]]:
    content = message.get("content")
    parts: list[dict[str, Any]] = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        if message["role"] == "assistant" or part.get("type") != "text" or not isinstance(part["text"], str):
            parts.append(dict(part))
            continue
        for index, text in enumerate(_PLACEHOLDER.split(part["text"])):
            parts += [{"type": "image"}] if index else []
            parts += [part | {"text": text}] if text else []
    return parts


def _is_placeholder(part: dict[str, Any]) -> bool:
    return part.get("type") == "image" and not any(map(part.get, ("image", "image_url", "url", "path")))


def _image_url(image: Any, column: str, folders: Sequence[Path], project: Path) -> str:
    if isinstance(image, dict):
        image = next(filter(None, map(image.get, ("bytes", "path", "url", "image"))), None)
    if isinstance(image, bytes):
        return f"data:image/*;base64,{base64.b64encode(image).decode()}"
    if not isinstance(image, str):
        raise BadRecord(f"`{column}` holds no image", f"give a path or a URL, or add --ignore {column}")
    if re.match(r"data:|\w+://", image):
        return image
    candidates = ((folder / image).absolute() for folder in folders)
    if len(image) > 255 or not (file := next(filter(Path.is_file, candidates), None)):
        fix = "name the folder that its path is relative to with --image-folder"
        raise BadRecord(f"the image {image[:120]!r} is not a file", fix)
    file, project = file.parent.resolve() / file.name, project.resolve()
    return str(file.relative_to(project) if file.is_relative_to(project) else file)
