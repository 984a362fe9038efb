"""Decode an image file into an array of a given shape and type."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedloom.data.examples import Array
from fedloom.errors import DataError, FedloomError, quoted

MAX_PIXELS = 150_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
SUFFIXES |= {".ppm", ".pgm", ".pbm"}
# Pillow knows many more, one of which starts another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


@dataclass(frozen=True)
class Form:
    """The shape and type of an upright image."""

    height: int
    width: int
    channels: int
    dtype: str


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{quoted(path)} has more than {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and garbles one that has to be turned.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(too_large)
            yield image
    except FedloomError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(too_large) from error
    except Exception as error:  # Each decoder has exceptions of its own.
        raise DataError(
            f"{quoted(path)} cannot be read as an image ({quoted(error)}). Replace or delete it."
        ) from error


def _dtype(image: Image.Image) -> str:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return "uint16"
    return "float32" if image.mode in ("I", "F") else "uint8"


def read_form(path: Path) -> tuple[Form, bool]:
    """What the file's header says, and whether it has more bits than Pillow will decode."""
    with _opened(path) as image:
        width, height = image.size
        # Asking a PNG for EXIF that its header lacks would decode it. A TIFF's size is upright already.
        if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            width, height = height, width
        is_grey = image.mode != "P" and Image.getmodebase(image.mode) == "L"
        tiles = getattr(image, "tile", ())
        loses_bits = image.format != "BMP" and _dtype(image) == "uint8" and ";16" in str(tiles[:1])
        return Form(height, width, 1 if is_grey else 3, _dtype(image)), loses_bits


def decode(path: Path, form: Form) -> Array:
    """The image upright, laid on white where it is transparent, and stretched to the form."""
    with _opened(path) as file:
        dtype = _dtype(file)
        if dtype != form.dtype and "float32" in (dtype, form.dtype):
            raise DataError(
                f"{quoted(path)} has {dtype} pixels, which share no scale with the {form.dtype} of the other "
                "images. Save them all in one type."
            )
        ImageOps.exif_transpose(file, in_place=True)
        image = file
        if dtype != "uint8":
            image = Image.fromarray(np.asarray(image).astype(np.float32))
        else:
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if form.channels == 1 else "RGB")
        if image.size != (form.width, form.height):
            image = image.resize((form.width, form.height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image))
    if dtype != form.dtype:
        pixels = pixels * (np.iinfo(form.dtype).max / np.iinfo(dtype).max)
    if pixels.dtype.kind == "f" and form.dtype != "float32":
        pixels = np.rint(pixels)
    return np.broadcast_to(pixels.astype(form.dtype), (form.height, form.width, form.channels))
