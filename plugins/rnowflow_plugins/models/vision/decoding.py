"""Decodes an untrusted data URL into the RGB pixels that a person would see."""

import base64
import io
import warnings

from PIL import Image, ImageOps, UnidentifiedImageError

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 64_000_000

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some of Pillow's other readers run outside programs

# Pillow's own limit is above ours, so its warning would only come before our error.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode(url: str) -> Image.Image:
    """Decode an image. Raise ValueError unless it is complete, in a common format and within the size limits."""
    header, _, payload = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise ValueError("the image is not a base64 data URL")
    if len(payload) * 3 // 4 > MAX_BYTES + 2:  # base64 pads by up to two bytes
        raise ValueError(f"the image is larger than {MAX_BYTES // 2**20} MiB")
    try:
        with Image.open(io.BytesIO(base64.b64decode(payload)), formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _to_upright_rgb(picture)
    except Image.DecompressionBombError:
        raise ValueError(f"the image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError("the image is not a PNG, JPEG, WebP, GIF or BMP") from None
    except Exception as error:  # each decoder has errors of its own
        raise ValueError(f"the image can't be read: {error}") from error


def _to_upright_rgb(picture: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip instead of scale
        return picture.convert("I").point(lambda value: value / 257).convert("RGB")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
