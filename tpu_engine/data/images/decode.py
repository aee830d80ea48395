"""An image file is decoded here into the upright RGB picture that a person sees when they open it."""

import base64
import hashlib
import io
import math
import warnings
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tpu_engine.data.record import BadRow

Picture = Image.Image

FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")  # Some of Pillow's others run a program.
MOST_PIXELS = 150_000_000
WORKING_PIXELS = 2**25  # A larger picture is scaled down before the processor copies it. No model takes so many.
SENT_SIDE = 2048


class ImageFile(NamedTuple):
    content: bytes
    label: str  # A message calls the image this.

    @property
    def name(self) -> str:
        return hashlib.sha256(self.content).hexdigest()[:32]

    def as_url(self) -> str:
        """Return the file as a `data:` URL. A reader finds its format from its content."""
        return "data:image/*;base64," + base64.b64encode(self.content).decode()


def decode(file: ImageFile, most_pixels: int = MOST_PIXELS) -> Picture:
    """Decode an image. One with too many pixels is refused by its header alone."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that the limit here allows.
            picture = Image.open(io.BytesIO(file.content), formats=FORMATS)
            _check_header(picture, most_pixels)
            return _as_seen(picture)
    except Image.DecompressionBombError:
        problem = f"it has more than {most_pixels:,} pixels"
    except UnidentifiedImageError:
        problem = f"it is in none of the formats {', '.join(FORMATS)}"
    except Exception as error:  # Pillow's readers raise many types for a damaged file.
        problem = str(error)
    raise BadRow("bad_image", f"{file.label} cannot be read: {problem}")


def as_png(picture: Picture) -> bytes:
    """Save a picture that a user has opened, so that `decode` gives what it would for that picture's file."""
    content = io.BytesIO()
    _as_seen(picture.copy()).save(content, "PNG", compress_level=1)
    return content.getvalue()


def jpeg_url(picture: Picture, longest_side: int = SENT_SIDE) -> str:
    """Return a picture as a `data:` URL, for an endpoint or a page."""
    smaller = picture.copy()
    smaller.thumbnail((longest_side, longest_side))
    content = io.BytesIO()
    smaller.save(content, "JPEG", quality=90)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _check_header(picture: Picture, most_pixels: int) -> None:
    if picture.width * picture.height > most_pixels:
        raise Image.DecompressionBombError
    if picture.format != "MPO" and getattr(picture, "is_animated", False):  # A phone's JPEG may carry a depth map.
        raise ValueError("it has several frames or pages, and podtune takes no video; save each as an image")
    if picture.mode == "F":
        raise ValueError("its pixels are floating-point numbers of an unknown range; save it with 8 or 16 bits")


def _as_seen(picture: Picture) -> Picture:
    scale = math.sqrt(WORKING_PIXELS / (picture.width * picture.height))
    if scale < 1:
        picture.draft(None, (int(picture.width * scale), int(picture.height * scale)))
    ImageOps.exif_transpose(picture, in_place=True)
    picture = _in_rgb(picture)
    excess = picture.width * picture.height / WORKING_PIXELS
    return picture.reduce(math.ceil(math.sqrt(excess))) if excess > 1 else picture


def _in_rgb(picture: Picture) -> Picture:
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave nearly all of it white.
        picture = Image.fromarray((np.asarray(picture).clip(0, 2**16 - 1) >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    with_alpha = picture.convert("RGBA")
    on_white = Image.new("RGB", picture.size, "white")
    on_white.paste(with_alpha, mask=with_alpha)
    return on_white
