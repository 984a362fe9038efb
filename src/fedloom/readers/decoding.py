"""Decode an image file into an array of a given shape and type."""

import re
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fedloom.data.examples import Array
from fedloom.data.pixels import is_grey, pixels_of
from fedloom.errors import DataError, FedloomError, quoted

MAX_PIXELS = 150_000_000
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".pbm", ".pnm"}
OWN_LOADER = "with a function of your own, through from_files(files, load=...)"
# Pillow knows many more, one of which starts another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")


@dataclass(frozen=True)
class Form:
    """The shape and type of an upright image."""

    height: int
    width: int
    channels: int
    dtype: str


class UnreadableError(DataError):
    """A file that is damaged, or is no image."""


@contextmanager
def opened(path: Path) -> Iterator[Any]:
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
        raise UnreadableError(
            f"{quoted(path)} cannot be read as an image ({quoted(error)}). If it is damaged, replace or delete "
            f"it. If not, read such files {OWN_LOADER}."
        ) from error


def is_image(path: Path) -> bool:
    """Whether the file begins as an image does, whatever its name."""
    try:
        with opened(path):
            return True
    except UnreadableError:
        return False


def read_form(path: Path, first_frame: bool) -> Form:
    """What the file's header says."""
    with opened(path) as image:
        dtype = _dtype(image, path)
        _check_frames(image, path, first_frame)
        width, height = image.size[::-1] if _lies_on_its_side(image) else image.size
        return Form(height, width, 1 if is_grey(image) else 3, dtype)


def decode(path: Path, form: Form, first_frame: bool) -> Array:
    """The image upright, laid on white where it is transparent, and stretched to the form."""
    with opened(path) as image:
        dtype = _dtype(image, path)
        if dtype != form.dtype and "float32" in (dtype, form.dtype):
            raise DataError(
                f"{quoted(path)} has {dtype} pixels, which share no scale with the {form.dtype} of the other "
                "images. Save them all in one type."
            )
        _check_frames(image, path, first_frame)
        is_deep_colour = dtype == "uint16" and not is_grey(image)
        pixels = _fitted(_deep_colour(path) if is_deep_colour else pixels_of(image), form)
    if dtype != form.dtype:
        pixels = pixels * (np.iinfo(form.dtype).max / np.iinfo(dtype).max)
    if pixels.dtype.kind == "f" and form.dtype != "float32":
        pixels = np.rint(pixels)
    return np.broadcast_to(pixels.astype(form.dtype), (form.height, form.width, form.channels))


def _fitted(pixels: Array, form: Form) -> Array:
    """At the form's size, with an axis of no more channels than it has."""
    size, to_grey = (form.width, form.height), pixels.ndim == 3 and form.channels == 1
    if pixels.shape[:2] == size[::-1] and not to_grey:
        return np.atleast_3d(pixels)
    if pixels.dtype == np.uint8:
        planes = [Image.fromarray(pixels).convert("L") if to_grey else Image.fromarray(pixels)]
    else:
        deep = np.atleast_3d(pixels @ [0.299, 0.587, 0.114] if to_grey else pixels)
        planes = [Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(deep, 2, 0)]
    return np.dstack([np.asarray(plane.resize(size, Image.Resampling.BILINEAR)) for plane in planes])


def _raw_mode(tile: Any) -> str:
    """How the file lays out a pixel, such as "RGB;16B"."""
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _dtype(image: Any, path: Path) -> str:
    """The type that holds the file's pixels. One of which Pillow would decode only a part is refused."""
    if image.format == "TIFF" and 0 in image.tag_v2.get(ExifTags.Base.ExtraSamples, ()):
        raise DataError(f"{quoted(path)} has bands besides its colours. Read such files {OWN_LOADER}.")
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        return "uint16"
    if image.mode in ("I", "F"):
        return "float32"
    if image.format not in ("PNG", "TIFF", "PPM"):
        return "uint8"
    tile = image.tile[0]
    if _DEEP_COLOUR.fullmatch(_raw_mode(tile)):
        return "uint16"
    is_scaled_down = tile.codec_name.startswith("ppm") and image.mode == "RGB" and tile.args[-1] > 255
    is_deep_tiff = image.format == "TIFF" and max(image.tag_v2.get(ExifTags.Base.BitsPerSample, [1])) > 8
    if is_scaled_down or is_deep_tiff or ";16" in _raw_mode(tile):
        raise DataError(
            f"{quoted(path)} has 16 bits a channel, in a layout of which Pillow reads only 8. "
            f"Read such files {OWN_LOADER}."
        )
    return "uint8"


def _deep_colour(path: Path) -> Array:
    """Pillow keeps one byte of each 16-bit sample. Told that they are in the other order, it keeps the other."""

    def swapped(tile: Any) -> Any:
        mode = _raw_mode(tile)
        is_little = mode[-1] == "L" or (mode[-1] == "N" and sys.byteorder == "little")
        mode = mode[:-1] + ("B" if is_little else "L")
        return tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)

    with opened(path) as high, opened(path) as low:
        low.tile = list(map(swapped, low.tile))
        upper, lower = (np.asarray(ImageOps.exif_transpose(half), np.float32) for half in (high, low))
        samples = 256 * upper + lower
        opacity = samples[..., 3:] / 65_535 if high.mode == "RGBA" else 1
    return np.asarray(samples[..., :3] * opacity + 65_535 * (1 - opacity))


def _check_frames(image: Any, path: Path, first_frame: bool) -> None:
    # A camera's JPEG may carry a preview as a second frame.
    if not first_frame and image.format != "MPO" and getattr(image, "is_animated", False):
        raise DataError(
            f"{quoted(path)} has several frames or pages. Pass first_frame=True to read the first alone, or "
            f"read them all {OWN_LOADER}."
        )


def _lies_on_its_side(image: Any) -> bool:
    if image.format == "TIFF" and ExifTags.Base.Orientation in image.tag_v2:
        return False  # Pillow gives its upright size already.
    # A PNG's own getexif decodes all of it, to reach what follows the pixels.
    is_in_header = image.format == "PNG" and not _has_trailing_chunks(image)
    exif = Image.Image.getexif(image) if is_in_header else image.getexif()
    return exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def _has_trailing_chunks(png: Any) -> bool:
    """Whether any chunk stands between a PNG's pixels and its end."""
    png.fp.seek(png.tile[0].offset - 8)
    while len(head := png.fp.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind != b"IDAT":
            return bool(kind != b"IEND")
        png.fp.seek(length + 4, 1)
    return False
