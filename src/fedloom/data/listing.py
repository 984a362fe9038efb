"""Find the files that hold clients."""

import glob
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from fedloom.data.source import as_id
from fedloom.errors import DataError, SettingError, quoted, warn

PathLike: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = PathLike | Iterable[PathLike] | Mapping[str, PathLike]

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "icon\r"}
_NOTES = re.compile(r"(readme|licen[cs]e|citation|copying|notice)(\.(?!csv|tsv|np[yz]|parquet|xlsx).*)?")


def is_clutter(name: str, *, notes: bool = True) -> bool:
    """Whether a name is that of a hidden file, of what a system leaves behind, or of `notes` to readers."""
    name = name.lower()
    return name.startswith((".", "~$")) or name in _LITTER or (notes and bool(_NOTES.fullmatch(name)))


def split_name(path: Path) -> tuple[str, str]:
    """A file's stem and its suffix in lower case, looking past `.gz`."""
    if path.suffix.lower() == ".gz":
        path = Path(path.stem)
    return path.stem, path.suffix.lower()


def warn_of_skipped(paths: Sequence[Path], reason: str) -> None:
    if paths:
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        warn(f"Skipped {quoted(paths[0])}{more}: {reason}")


def list_files(files: Files, suffixes: Collection[str] | None = None) -> dict[str, Path]:
    """Absolute paths by client id. `suffixes` chooses among the files of a folder."""
    if isinstance(files, Mapping):
        pairs = [(as_id(client_id), existing(path)) for client_id, path in files.items()]
    elif isinstance(files, str | os.PathLike):
        pairs = [(split_name(path)[0], path) for path in _expand(as_path(files), suffixes)]
    elif isinstance(files, Iterable):
        pairs = [(split_name(path)[0], path) for path in map(existing, files)]
        if isinstance(files, set | frozenset):
            pairs.sort()  # A set's order differs from one process to the next.
    else:
        raise SettingError(
            f"Expected a path, a pattern, a list of paths or {{id: path}}, not {type(files).__name__}."
        )
    if not pairs:
        raise DataError("The list of files is empty. Give at least one.")
    found: dict[str, Path] = {}
    for client_id, path in pairs:
        if client_id in found:
            raise DataError(
                f"{quoted(found[client_id])} and {quoted(path)} would both be client {quoted(client_id)}. "
                "Leave one out, or name them yourself with {id: path}."
            )
        found[client_id] = path.absolute()
    return found


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise SettingError(f"Expected the path of a file or a folder, not {type(path).__name__}.")
    return Path(path).expanduser()


def existing(path: object) -> Path:
    found = as_path(path)
    if not found.exists():
        raise DataError(f"There is no file {quoted(found)}. Check the path and the working folder.")
    return found


def _expand(path: Path, suffixes: Collection[str] | None) -> list[Path]:
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises for a name that is too long)
        return _in_folder(path, suffixes)
    if os.path.exists(path):  # noqa: PTH110
        return [path]
    # A folder that exists is taken as it is spelled, so that "data [copy]/*.csv" works.
    root = next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = [root / name for name in sorted(names) if not any(map(is_clutter, Path(name).parts))]
    if files := [match for match in matches if not match.is_dir()]:
        return files
    raise DataError(f"No file matches {quoted(path)}. Check the path and the working folder.")


def _in_folder(folder: Path, suffixes: Collection[str] | None) -> list[Path]:
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if not is_clutter(entry.name) and not entry.is_dir())
    paths = [folder / name for name in names]
    if not paths:
        raise DataError(
            f"The folder {quoted(folder)} holds no data files. For those in folders below it, give a "
            'pattern such as "data/**/*.csv".'
        )
    if suffixes is None:
        return paths
    known = [path for path in paths if split_name(path)[1] in suffixes]
    # Beside data of another kind, a .txt file is a note.
    known = [path for path in known if split_name(path)[1] != ".txt"] or known
    if not known:
        raise DataError(
            f"No file in {quoted(folder)} ends in {', '.join(sorted(suffixes))}. Give a pattern such as "
            '"data/*" for tables with another suffix, or pass load= to from_files.'
        )
    warn_of_skipped(sorted(set(paths) - set(known)), "not a known kind of data. A pattern would include it.")
    return known
