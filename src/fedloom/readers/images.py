"""Clients from folders of images, decoded when they are asked for."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from fedloom.data.encodings import encoding_of
from fedloom.data.examples import Array, Examples
from fedloom.data.federation import Federation
from fedloom.data.fills import Encoding
from fedloom.data.labels import class_name, number_by, rows_by_code
from fedloom.data.limits import check_fits
from fedloom.data.source import Ids, Source
from fedloom.errors import DataError, SettingError, quoted, warn, whole_number
from fedloom.formats.paths import existing_folder
from fedloom.partition import Partitioner
from fedloom.progress import progress
from fedloom.readers.decoding import (
    IMAGE_SUFFIXES,
    MAX_PIXELS,
    OWN_LOADER,
    Form,
    UnreadableError,
    decode,
    is_image,
    read_form,
)
from fedloom.readers.listing import PathLike, is_clutter, split_in, split_name, warn_of_skipped
from fedloom.readers.memory import from_arrays
from fedloom.storage.versioned import VERSION

_LAYOUTS = "Lay the images out as class/image or as client/class/image."
_OTHER_PICTURES = {".heic", ".heif", ".jxl", ".svg", ".psd", ".tga", ".exr", ".hdr", ".dcm", ".dicom", ".nii"}
_OTHER_PICTURES |= {".avif", ".jp2", ".j2k", ".mha", ".nrrd", ".czi", ".ndpi"}
_OTHER_PICTURES |= {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svs", ".fits", ".eps", ".ico", ".pcx"}


def from_image_folder(
    path: PathLike,
    partition: Partitioner | None = None,
    size: int | tuple[int, int] | None = None,
    like: Federation | Encoding | None = None,
    seed: int = 0,
    *,
    first_frame: bool = False,
) -> Federation:
    """Images as `x`, with channels last and at the files' bit depth, and their classes as `y`.

    Args:
        path: A folder of `class/image` or of `client/class/image`. With `like`, it may be a folder of
            images alone, which are read in the order of their names and have no `y`.
        partition: Partitions the images, by `seed`. Without it, `class/image` is the one client "all".
        size: The side, or the (height, width), to stretch every image to. Mixed sizes need it.
        like: The training federation or its `encoding`, whose classes, size, channels and type are used again.
        first_frame: Read only the first frame of an animation, or the first page of a TIFF file.
    """
    learned, root = encoding_of(like, "images"), existing_folder(path)
    files = find_images(root)
    folders = [file.relative_to(root).parts[:-1] for file in files]
    at_depth = {len(folder): file for file, folder in zip(files, folders, strict=True)}
    if (depth := min(at_depth)) != (deepest := max(at_depth)):
        shallow, deep = quoted(at_depth[depth]), quoted(at_depth[deepest])
        raise DataError(f"{shallow} and {deep} are at different depths. {_LAYOUTS}")
    if depth == 0 and learned is None:
        raise DataError(f"{quoted(files[0])} is in no class's folder. {_LAYOUTS} For new images, pass like=.")
    names = [class_name(folder[-1]) for folder in folders if folder]
    refuse_split_folders(root, folders)
    if {"images", "masks"} <= {name.lower() for name in names}:
        raise DataError(
            f"{quoted(root)} holds images beside masks, which are no classes. Use from_mask_folder."
        )

    classes = _classes(names, root) if learned is None else learned["classes"]
    form = form_for(files, size, learned, first_frame)
    labels = number_by(classes, np.array(names, object), quoted(root)) if depth else None

    everyone = np.arange(len(files))
    if partition is not None:
        index = {"row": everyone} if labels is None else {"row": everyone, "y": labels}
        rows = {key: part["row"] for key, part in from_arrays(index, partition, seed).items()}
    elif depth == 2:
        ids, owners = np.unique([folder[0] for folder in folders], return_inverse=True)
        rows = dict(zip(ids.tolist(), rows_by_code(owners, len(ids)), strict=True))
    else:
        rows = {"all": everyone}
    check_rows_fit(rows, form, root)
    encoding = {"kind": "images", "version": VERSION, "classes": classes, "form": asdict(form)}
    source = ImageSource(Ids(rows), rows, files, labels, form, first_frame)
    return Federation(source, classes=classes, encoding=encoding)


@dataclass(eq=False, repr=False)
class ImageSource(Source):
    """Clients that are lists of image files."""

    ids: Ids
    rows: Mapping[str, Array]
    files: Sequence[Path]
    labels: Array | None
    form: Form
    first_frame: bool

    def read(self, client_id: str) -> Examples:
        rows, form = self.rows[client_id], self.form
        x = np.empty((len(rows), form.height, form.width, form.channels), form.dtype)
        try:
            for place, row in enumerate(rows):
                x[place] = decode(self.files[row], form, self.first_frame)
        except DataError as error:
            raise DataError(f"client {quoted(client_id)}: {error}") from error
        return {"x": x} if self.labels is None else {"x": x, "y": self.labels[rows]}

    def size(self, client_id: str) -> int:
        return len(self.rows[client_id])


def form_for(files: Sequence[Path], size: object, learned: Encoding | None, first_frame: bool) -> Form:
    wanted = _as_size(size)
    if learned is None:
        return _common_form(files, wanted, first_frame)
    form = Form(**learned["form"])
    if wanted not in (None, (form.height, form.width)):
        raise SettingError(f"like= has images of size {(form.height, form.width)}. Leave size= out.")
    return form


def check_rows_fit(rows: Mapping[str, Array], form: Form, root: Path) -> None:
    most = max(map(len, rows.values()), default=0)
    check_fits(
        most * form.height * form.width * form.channels * np.dtype(form.dtype).itemsize,
        f"{quoted(root)}: a client's {most:,} images of size {(form.height, form.width)}",
        "Pass a smaller size=, or a partition= with more clients.",
    )


def _as_size(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (whole_number("size, or each of its two sides,", side) for side in sides)
    if height * width > MAX_PIXELS:
        raise SettingError(f"size={size!r} is more than the limit of {MAX_PIXELS:,} pixels.")
    return height, width


def find_images(root: Path) -> list[Path]:
    images: list[Path] = []
    others: list[Path] = []

    def visit(folder: Path, depth: int) -> None:
        try:
            with os.scandir(folder) as listing:
                entries = sorted((entry.name, entry.is_dir()) for entry in listing)
        except OSError as error:
            raise DataError(f"The folder {quoted(folder)} cannot be read: {error.strerror}.") from error
        for name, is_folder in entries:
            # A class or an image may well be called "license" or "notice".
            is_named = not is_folder and (folder / name).suffix.lower() in IMAGE_SUFFIXES
            if is_clutter(name, notes=not (is_folder or is_named)):
                continue
            if is_folder and depth == 2:
                raise DataError(f"{quoted(folder / name)} is a third level of folders. {_LAYOUTS}")
            if is_folder:
                visit(folder / name, depth + 1)
            elif is_named or ((folder / name).is_file() and is_image(folder / name)):
                images.append(folder / name)
            elif depth or not any(is_folder for _, is_folder in entries):
                others.append(folder / name)

    visit(root, 0)
    if unread := [file for file in others if split_name(file)[1] in _OTHER_PICTURES]:
        raise DataError(
            f"{quoted(unread[0])} is an image of a kind that is not read here. Such files: {len(unread):,}. "
            f"Save them as PNG, or read them {OWN_LOADER}."
        )
    if not images:
        raise DataError(f"{quoted(root)} holds no file that ends in {', '.join(sorted(IMAGE_SUFFIXES))}.")
    warn_of_skipped(others, "not an image.")
    return images


def refuse_split_folders(root: Path, folders: Sequence[tuple[str, ...]]) -> None:
    """Taken for clients or classes, the folders of a test set would be trained on."""
    distinct = sorted(set(folders))
    for level, names in enumerate(zip(*distinct, strict=True)):
        splits = {split_in(name) for name in names}
        holds_classes = level == len(distinct[0]) - 1
        # One class may well be "train", and another "test tube".
        all_are_splits = None not in splits and (len(splits) > 1 or not holds_classes)
        if all_are_splits or (not holds_classes and "train" in splits and len(splits - {None}) > 1):
            example = root.joinpath(*next(each for each in distinct if split_in(each[level]))[: level + 1])
            raise DataError(
                f"The folders in {quoted(example.parent)} are splits, not {'classes' if holds_classes else 'clients'}. "
                f"Read each by itself, such as {quoted(example)}, and pass the training federation as like= for "
                "the others."
            )


def _classes(names: Sequence[str], root: Path) -> list[str]:
    classes = sorted(set(names))
    spellings: dict[str, str] = {}
    for name in classes:
        # Single letters are classes of their own in either case, as in handwriting.
        if (other := spellings.setdefault(name.strip().casefold(), name)) != name and len(name) > 1:
            raise DataError(
                f"{quoted(root)} has class folders {quoted(other)} and {quoted(name)}. Spell them alike, or "
                "give them names that differ by more than letter case."
            )
    return classes


def _common_form(files: Sequence[Path], size: tuple[int, int] | None, first_frame: bool) -> Form:
    """The form that loses nothing of any image. Only headers are read."""
    forms: dict[Form, Path] = {}
    faults = []
    with progress("Reading image headers", len(files)) as advance:
        for file in files:
            try:
                forms.setdefault(read_form(file, first_frame), file)
            except UnreadableError as error:
                faults.append(error)
            advance()
    if not forms:
        raise faults[0]
    if faults:
        warn(f"{faults[0]} Its client cannot be read until then. Such files: {len(faults):,}.")

    sizes = {(form.height, form.width): file for form, file in forms.items()}
    if size is None and len(sizes) > 1:
        (one, file), (other, other_file) = list(sizes.items())[:2]
        raise DataError(
            f"{quoted(file)} has size {one} but {quoted(other_file)} has {other}. "
            "Pass size=(height, width) to bring every image to one size."
        )
    dtype = max((form.dtype for form in forms), key=lambda name: np.dtype(name).itemsize)
    return Form(*(size or next(iter(sizes))), max(form.channels for form in forms), dtype)
