"""`fedloom init`: an experiment file to start from."""

import json
import os
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated, Any

import typer

from fedloom.cli.sources import flag, given_options, kind_of, open_source, table_arguments, with_options
from fedloom.errors import SettingError, quoted

_READERS = {
    "table": ("from_table", "source"),
    "images": ("from_image_folder", "path"),
    "files": ("from_files", "files"),
    "format": ("load", "path"),
}
_SAMPLE = """type = "fashion_mnist_sample"  # it comes with its own test rows
# For your own table, write these lines instead; or see `fedloom init --help`.
# type = "from_table"
# source = "patients.csv"
# label = "diagnosis"
# test = 0.2"""
_PARTITION = """[partition]  # how the rows are partitioned among clients; see fl.partition
type = "IID"
num_clients = {count}
# For label skew: type = "Dirichlet", with alpha = 0.1 (strong) to 100 (slight)."""
_HOLDING_OUT = [
    '# group = "patient"  # hold out whole patients',
    '# order = "admitted"  # or the latest rows',
]
_OWN_CLIENTS = "# The data has clients of its own. A [partition] table would partition the rows afresh."

File = Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")]
Data = Annotated[str | None, typer.Option(metavar="PATH", help="Your table, folder of images, or store.")]
_OPTIONS = "label client separator skip header decimal charset sheet drop categorical missing relabel replace"
_OPTIONS += " positive dates date_format"


@with_options(_OPTIONS.split())
def init(file: File = Path("experiment.toml"), data: Data = None, **options: Any) -> None:
    """Write a commented experiment file that runs as it is."""
    given = given_options(options)
    file = file.expanduser()
    if file.exists():
        raise SettingError(f"{quoted(file)} is there already, and was left alone. Name another file.")
    if data is not None:
        tables = _tables_for(data, file.absolute().parent, given)
    elif given:
        raise SettingError(f"{flag(next(iter(given)))} is about a table. Give it with --data.")
    else:
        tables = {
            "data": _SAMPLE,
            "partition": _PARTITION.format(count=10),
            "model": "MLP",
            "step": '"Flip"',
            "generator": "ClassGaussian",
        }
    text = Template((files("fedloom.cli") / "experiment.toml").read_text("utf-8")).substitute(tables)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    typer.echo(f"Wrote {quoted(file)}. Next: fedloom run {quoted(file)}")


def _tables_for(data: str, folder: Path, options: dict[str, Any]) -> dict[str, str]:
    kind = kind_of(data)
    if kind == "table" and "label" not in options:
        raise SettingError("Name the table's column to predict with --label.")
    keys: dict[str, object] = {"type": _READERS[kind][0], _READERS[kind][1]: _seen_from(folder, data)}
    size = 64 if kind == "images" else None
    clients = open_source(data, kind, size=size, **options)
    lines = [f"{name} = {_as_toml(value)}" for name, value in (keys | table_arguments(options)).items()]
    lines += [f"size = {size}  # every image is stretched to this side"] * (size is not None)
    lines.append("test = 0.2  # a fraction to hold out, or the path of test data")
    lines += _HOLDING_OUT * (kind == "table")
    partition = _PARTITION.format(count=max(1, min(10, sum(clients.sizes().values()) // 20)))
    return {
        "data": "\n".join(lines),
        "partition": _OWN_CLIENTS if len(clients) > 1 else partition,
        "model": "CNN" if kind == "images" else "MLP",
        "step": '"Flip"' if kind == "images" else '"MixUp"',
        "generator": "Copula" if kind == "table" else "ClassGaussian",
    }


def _as_toml(value: object) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_as_toml(str(key))} = {_as_toml(each)}" for key, each in value.items())
        return f"{{ {pairs} }}"
    return json.dumps(value, ensure_ascii=False)


def _seen_from(folder: Path, data: str) -> str:
    path = Path(data).expanduser()
    try:
        return path.as_posix() if path.is_absolute() else Path(os.path.relpath(path, folder)).as_posix()
    except ValueError:  # They are on different drives.
        return path.absolute().as_posix()
