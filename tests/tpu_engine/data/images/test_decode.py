"""Images as people have them are decoded into what a person sees."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from tpu_engine.data.images import decode as decoding
from tpu_engine.data.images.decode import as_png, decode
from tpu_engine.data.images.patches import ImagePatches
from tpu_engine.data.record import BadRow

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = PIXELS[..., :1].repeat(3, axis=-1)
HALF_CLEAR = np.where(np.arange(10)[:, None] < 5, 255, PIXELS)


def saved(picture, kind="PNG", **options):
    content = io.BytesIO()
    picture.save(content, kind, **options)
    return content.getvalue()


def decoded(content, **options):
    return np.asarray(decode(decoding.ImageFile(content, "a.png"), **options))


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(Image.fromarray(np.rot90(PIXELS)), kind, exif=exif, lossless=True)


def with_alpha(colours):
    alpha = np.broadcast_to(np.where(np.arange(10) < 5, 0, 255).astype(np.uint8)[:, None], (6, 10, 1))
    return Image.fromarray(np.concatenate([colours, alpha], axis=-1))


def with_palette():
    picture = Image.fromarray((np.arange(60).reshape(6, 10) % 10 >= 5).astype(np.uint8), "P")
    picture.putpalette([0, 0, 0, 9, 8, 7])
    return saved(picture, "GIF", transparency=0)


FILES = {
    "turned": (turned("PNG"), PIXELS),
    "turned webp": (turned("WEBP"), PIXELS),
    "turned tiff": (turned("TIFF"), PIXELS),
    "transparent": (saved(with_alpha(PIXELS)), HALF_CLEAR),
    "transparent grey": (saved(with_alpha(GREY[..., :1])), np.where(np.arange(10)[:, None] < 5, 255, GREY)),
    "transparent palette": (
        with_palette(),
        np.where(np.arange(10)[:, None] < 5, 255, np.full_like(PIXELS, (9, 8, 7))),
    ),
    "grey": (saved(Image.fromarray(GREY[..., 0])), GREY),
    "cmyk": (saved(Image.fromarray(PIXELS).convert("CMYK"), "TIFF"), PIXELS),
    "16 bits": (saved(Image.fromarray(GREY[..., 0].astype(np.uint16) * 257)), GREY),
    "16 bits, big-endian": (saved(Image.fromarray((GREY[..., 0].astype(np.uint16) * 257).astype(">u2")), "TIFF"), GREY),
    "bmp": (saved(Image.fromarray(PIXELS), "BMP"), PIXELS),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_its_open_picture_give_what_a_person_sees(name):
    content, expected = FILES[name]
    np.testing.assert_array_equal(decoded(content), expected)
    np.testing.assert_array_equal(decoded(as_png(Image.open(io.BytesIO(content)))), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_very_large_image_is_scaled_down_first(monkeypatch, kind):
    monkeypatch.setattr(decoding, "WORKING_PIXELS", 1000)
    found = decoded(saved(Image.new("RGB", (400, 200), (200, 0, 0)), kind))
    assert 250 <= found[..., 0].size <= 1100 and found.shape[1] / found.shape[0] == pytest.approx(2, abs=0.1)
    np.testing.assert_allclose(found[5, 5], (200, 0, 0), atol=3)


def claiming(side):
    content = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_bomb_is_refused_by_its_header(monkeypatch, side):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(BadRow, match="more than 150,000,000 pixels"):
        decoded(claiming(side))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "in none of the formats"),
        (saved(Image.fromarray(PIXELS))[:120], "truncated"),
        (saved(Image.fromarray(PIXELS), "GIF", save_all=True, append_images=[Image.fromarray(GREY)]), "no video"),
        (saved(Image.new("F", (2, 2)), "TIFF"), "floating-point"),
    ],
    ids=["postscript", "cut short", "animated", "floats"],
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(BadRow, match=f"a.png cannot be read: .*{message}"):
        decoded(content)


@pytest.mark.parametrize(("patch", "merge"), [(1, 2), (2, 1), (2, 3)])
def test_patches_make_up_their_picture_again(patch, merge):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 12, 18), np.uint8)
    patches = ImagePatches.of("name", pixels, patch, merge, np.zeros((2, 3)))
    np.testing.assert_array_equal(np.asarray(patches.picture), pixels.transpose(1, 2, 0))
