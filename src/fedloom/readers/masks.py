"""Clients from folders of images beside folders of their masks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedloom.data.encodings import encoding_of
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.data.fills import Encoding
from fedloom.data.labels import class_name
from fedloom.data.pixels import pixels_of
from fedloom.data.source import Ids
from fedloom.errors import DataError, SettingError, quoted, real_number
from fedloom.formats.paths import existing_folder
from fedloom.partition import Partitioner
from fedloom.progress import progress
from fedloom.readers.decoding import opened, read_form
from fedloom.readers.images import ImageSource, check_rows_fit, find_images, form_for, refuse_split_folders
from fedloom.readers.listing import PathLike, is_clutter
from fedloom.readers.memory import from_arrays
from fedloom.storage.versioned import VERSION

IGNORED = 255
_IMAGES = ("images", "image", "imgs", "img")
_MASKS = ("masks", "mask", "labels", "label", "annotations")
_ENDING = re.compile(r"[-_. ](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_COLOUR = 1 << 24
"""Is added to a colour's 24 bits, to tell it from a grey."""
_MOST_IDS = 32


def from_mask_folder(
    path: PathLike,
    partition: Partitioner | None = None,
    size: int | tuple[int, int] | None = None,
    like: Federation | Encoding | None = None,
    seed: int = 0,
    *,
    images: str | None = None,
    masks: str | None = None,
    classes: Iterable[int | str] | Mapping[Any, str] | None = None,
    ignore: int | str | None = None,
    threshold: float | None = None,
) -> Federation:
    """Images as `x`, as `from_image_folder` gives them, and each pixel's class as `y`, (height, width) of uint8.

    Args:
        path: A folder that holds a folder of images and one of masks; or one such folder for each client. A mask
            has its image's name, perhaps with `_mask` or the like at the end.
        partition: Partitions the images, by `seed`.
        size: The side, or the (height, width), to stretch every image to. Masks take the nearest pixel.
        like: The training federation or its `encoding`, whose classes, size, channels and type are used again.
        images: The name of the images' folder, if it is not a usual one such as "images". `masks` likewise.
        classes: The masks' values in the order of their classes, or `{value: name}`, where several may share a
            name. A value is a grey, a place in a palette, or "#rrggbb". By default, those found, sorted.
        ignore: The value of pixels that have no class. They become 255, for `fl.Model(..., ignore=255)`.
        threshold: For black and white masks with greys between, as JPEG leaves: those above it are white.
    """
    learned, root = encoding_of(like, "images"), existing_folder(path)
    if learned is not None and "masks" not in learned:
        raise SettingError("like must be a federation that from_mask_folder made, or its .encoding.")
    pairs = {name: _paired(*folders) for name, folders in _clients(root, images, masks).items()}
    files, mask_files = zip(*(pair for own in pairs.values() for pair in own), strict=True)
    form = form_for(files, size, learned, first_frame=False)
    if learned is None:
        cut = None if threshold is None else real_number("threshold", threshold)
        names, coding = _coding(_survey(files, mask_files, cut), classes, ignore)
        learned = {"kind": "images", "version": VERSION, "classes": names, "form": asdict(form)}
        learned |= {"masks": {"values": coding, "threshold": cut}}
    ends = np.cumsum([len(own) for own in pairs.values()])
    rows = dict(zip(pairs, np.split(np.arange(len(files)), ends[:-1]), strict=True))
    if partition is not None:
        parts = from_arrays({"row": np.arange(len(files))}, partition, seed)
        rows = {client_id: part["row"] for client_id, part in parts.items()}
    check_rows_fit(rows, form, root)
    source = _MaskSource(Ids(rows), rows, files, None, form, False, mask_files, **learned["masks"])
    return Federation(source, classes=learned["classes"], encoding=learned)


@dataclass(eq=False, repr=False)
class _MaskSource(ImageSource):
    masks: Sequence[Path]
    values: Mapping[str, int]
    threshold: float | None

    def read(self, client_id: str) -> Examples:
        rows = super().read(client_id)
        y = np.empty(rows["x"].shape[:3], np.uint8)
        try:
            for place, row in enumerate(self.rows[client_id]):
                y[place] = self._classes(self.files[row], self.masks[row])
        except DataError as error:
            raise DataError(f"client {quoted(client_id)}: {error}") from error
        return rows | {"y": y}

    def _classes(self, image: Path, mask: Path) -> Array:
        pixels, _ = _read(image, mask, self.threshold)
        found = _distinct(pixels)
        if new := [name for name in map(_name, found.tolist()) if name not in self.values]:
            raise _no_class(mask, new[0])
        ids = np.array([self.values[_name(value)] for value in found.tolist()], np.uint8)
        whole = Image.fromarray(ids[np.searchsorted(found, pixels)])
        return np.asarray(whole.resize((self.form.width, self.form.height), Image.Resampling.NEAREST))


def _clients(root: Path, images: str | None, masks: str | None) -> dict[str, tuple[Path, Path]]:
    """Each client's two folders."""

    def inside(folder: Path) -> list[Path]:
        return sorted(each for each in folder.iterdir() if each.is_dir() and not is_clutter(each.name))

    def matching(folder: Path, name: str | None, usual: Sequence[str]) -> list[Path]:
        return [
            each for each in inside(folder) if (each.name == name if name else each.name.lower() in usual)
        ]

    def one(folder: Path, argument: str, name: str | None, usual: Sequence[str]) -> Path:
        if len(found := matching(folder, name, usual)) != 1:
            held = ", ".join(quoted(each.name) for each in inside(folder)[:8]) or "none"
            raise DataError(
                f"{quoted(folder)} must hold one folder of {argument}, and its folders are {held}. Name it with "
                f"{argument}=."
            )
        return found[0]

    has_clients = any(matching(each, images, _IMAGES) for each in inside(root))
    sites = {class_name(each.name): each for each in inside(root)}
    if matching(root, images, _IMAGES) or not has_clients:
        sites = {"all": root}
    else:
        refuse_split_folders(root, [(each.name, "") for each in sites.values()])
    return {
        name: (one(site, "images", images, _IMAGES), one(site, "masks", masks, _MASKS))
        for name, site in sites.items()
    }


def _paired(images: Path, masks: Path) -> list[tuple[Path, Path]]:
    def by_name(folder: Path) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for file in find_images(folder):
            name = class_name(file.relative_to(folder).with_suffix("").as_posix())
            if found.setdefault(name, file) != file:
                raise DataError(f"{quoted(found[name])} and {quoted(file)} have one name. Keep one of them.")
        return found

    pictures, owners = by_name(images), dict[str, Path]()
    refuse_split_folders(images, [(*name.split("/")[:-1], "") for name in pictures])
    for name, mask in by_name(masks).items():
        name = name if name in pictures else _ENDING.sub("", name)
        if name not in pictures:
            raise DataError(f"The mask {quoted(mask)} has no image of its name in {quoted(images)}.")
        if owners.setdefault(name, mask) != mask:
            raise DataError(
                f"{quoted(owners[name])} and {quoted(mask)} are masks of one image. Keep one of them."
            )
    if lone := [file for name, file in pictures.items() if name not in owners]:
        raise DataError(
            f"{quoted(lone[0])} has no mask of its name in {quoted(masks)}. Such images: {len(lone):,}."
        )
    return [(file, owners[name]) for name, file in pictures.items()]


def _read(image: Path, mask: Path, threshold: float | None) -> tuple[Array, list[int] | None]:
    """Each pixel's value, and the palette if there is one."""
    with opened(mask) as file:
        if file.format == "JPEG" and threshold is None:
            raise DataError(
                f"{quoted(mask)} is a JPEG, which blurs a mask's values. For black and white, pass threshold=127. "
                "Otherwise save the masks as PNG."
            )
        palette = file.getpalette() if file.mode == "P" and threshold is None else None
        is_drawn = file.has_transparency_data and palette is None and file.mode[0] not in "IF"
        pixels = _on_black(file, mask) if is_drawn else pixels_of(file, is_target=palette is not None)
    form = read_form(image, first_frame=False)
    if pixels.shape[:2] != (size := (form.height, form.width)):
        raise DataError(
            f"{quoted(mask)} has size {pixels.shape[:2]}, but its image has {size}. Give them one."
        )
    if threshold is not None:
        if pixels.max() == 1 <= threshold:
            raise DataError(
                f"{quoted(mask)} has only 0 and 1, which threshold={threshold:g} would make all black. If some masks "
                'have 1 where others have 255, pass classes={0: "0", 1: "1", 255: "1"} in its place.'
            )
        return np.where(np.atleast_3d(pixels).mean(-1) > threshold, 255, 0), None
    if pixels.ndim == 3:
        is_grey = (pixels == pixels[..., :1]).all(-1)
        return np.where(is_grey, pixels[..., 0], _COLOUR + pixels @ [1 << 16, 1 << 8, 1]), None
    if (pixels % 1).any() or not 0 <= pixels.min() <= pixels.max() < _COLOUR:
        raise DataError(
            f"{quoted(mask)} holds values that are no class numbers. For two classes, pass threshold=."
        )
    return pixels.astype(np.intp), palette


def _on_black(file: Image.Image, mask: Path) -> Array:
    """What is transparent is the background, 0. A drawing in black alone becomes white."""
    values = np.array(ImageOps.exif_transpose(file).convert("RGBA"))
    is_drawn = values[..., 3] > values[..., 3].max() / 2
    colours = np.where(is_drawn[..., None], values[..., :3], 0)
    if is_drawn.all() or not (is_drawn & ~colours.any(-1)).any():
        return colours
    if colours.any():
        raise DataError(
            f"{quoted(mask)} has both black and transparent pixels beside its colours. Give it one background."
        )
    return np.where(is_drawn, 255, 0)


def _survey(images: Sequence[Path], masks: Sequence[Path], threshold: float | None) -> dict[int, Path]:
    """The masks' values, each with a file that has it."""
    found: dict[int, Path] = {}
    colours: dict[int, tuple[list[int], Path]] = {}
    with progress("Reading masks", len(masks)) as advance:
        for image, mask in zip(images, masks, strict=True):
            pixels, palette = _read(image, mask, threshold)
            for value in _distinct(pixels).tolist():
                found.setdefault(value, mask)
                colour = palette and palette[3 * value : 3 * value + 3]
                if colour and (first := colours.setdefault(value, (colour, mask)))[0] != colour:
                    raise DataError(
                        f"{quoted(first[1])} and {quoted(mask)} have different palettes, so their numbers may not "
                        "mean the same. Save the masks as RGB, or with one palette."
                    )
            if len(found) > IGNORED + 1:
                raise DataError(
                    f"With {quoted(mask)} the masks have over {IGNORED} values, which is the limit. If they are "
                    "black and white with smooth edges, pass threshold=127."
                )
            advance()
    return dict(sorted(found.items()))


def _coding(found: dict[int, Path], classes: Any, ignore: object) -> tuple[list[str], dict[str, int]]:
    """The classes' names, and each value's class."""
    void = {} if ignore is None else {_spelled(ignore): IGNORED}
    if classes is None:
        if not void and 255 in found and any(0 < value < _MOST_IDS for value in found):
            raise DataError(
                f"{quoted(found[255])} has the value 255, beside small numbers. If it marks pixels with no class, "
                "pass ignore=255. If the masks are black and white with smooth edges, pass threshold=127. "
                "Otherwise list the values in classes=."
            )
        classes = [name for name in map(_name, found) if name not in void]
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise SettingError(
            f'classes must list the values, or be as in {{0: "cell", 255: "wall"}}, not {classes!r}.'
        )
    named = {_spelled(v): str(classes[v]) if isinstance(classes, Mapping) else _spelled(v) for v in classes}
    names = list(dict.fromkeys(named.values()))
    if not 2 <= len(names) <= IGNORED:
        raise DataError(
            f"The masks need 2 to {IGNORED} classes, and have {len(names)}. List them in classes=."
        )
    coding = {value: names.index(name) for value, name in named.items()} | void
    for value, mask in found.items():
        if _name(value) not in coding:
            raise _no_class(mask, _name(value))
    return names, coding


def _distinct(pixels: Array) -> Array:
    return np.flatnonzero(np.bincount(pixels.ravel())) if pixels.max() < 1 << 16 else np.unique(pixels)


def _name(value: int) -> str:
    return str(value) if value < _COLOUR else f"#{value - _COLOUR:06x}"


def _spelled(value: object) -> str:
    """A value that the user gave, as `_name` writes it."""
    grey = re.fullmatch(r"#([0-9a-f]{2})\1\1", text := class_name(value).lower())
    return str(int(grey[1], 16)) if grey else text


def _no_class(mask: Path, value: str) -> DataError:
    return DataError(
        f"{quoted(mask)} has the value {value}, which is no class. List it in classes=, or as ignore=."
    )
