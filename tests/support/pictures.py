"""Small images, as files' bytes and as message parts."""

import base64
import io
import random

from PIL import Image


def noise(seed=0, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def encoded(picture, kind="png", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    """Return a user message made of texts and Pillow images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(data_url(encoded(part)))
        for part in parts
    ]
    return {"role": "user", "content": content}
