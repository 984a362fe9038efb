"""An experiment's folder, which is written once its run ends."""

import io
import zlib
from collections.abc import Iterable
from dataclasses import MISSING, dataclass, field, fields
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fedloom.data.examples import SYNTHETIC, Array
from fedloom.errors import DataError, quoted
from fedloom.runs import RunFolder, manifest
from fedloom.runs.documents import read_json, write_json
from fedloom.storage import atomic
from fedloom.storage.versioned import DamagedError, damaged
from fedloom.tables import csv_bytes

RESULT, TRAINING = "result.json", "training"
OVERLAPS = {"training": "in training", "pool": "in a pool"}
"""The keys of `Outcome.overlap`, each with its words."""
_SCORED_BY = {
    "server": "the test metrics are the server's model's, and not the personal models'",
    "clients": "each client's personal model is scored on all of them, and not on rows like its own",
}
_CLIENTS, _SAMPLES = "clients.json", "samples.npz"
_NPZ_ERRORS = (BadZipFile, EOFError, NotImplementedError, OSError, TypeError, ValueError, zlib.error)


@dataclass(frozen=True)
class Outcome:
    """A finished experiment. The fields are those of `result.json`, which docs/formats.md describes."""

    folder: Path
    seed: int
    rounds: int
    patience: int | None = field(repr=False)
    device: str = field(repr=False)
    test: dict[str, Any]
    validation: dict[str, Any] | None
    classes: list[str] | None = field(repr=False)
    confusion_matrix: list[list[int]] | None = field(repr=False)
    data: dict[str, Any] = field(repr=False)
    overlap: dict[str, int]
    costs: dict[str, Any] = field(repr=False)
    pairing: dict[str, str] = field(repr=False)
    file: dict[str, Any] | None = field(repr=False)
    calibration: dict[str, Any] | None = field(default=None, repr=False)
    best_round: int | None = field(default=None, repr=False)
    threshold: dict[str, float] | None = field(default=None, repr=False)
    baselines: dict[str, Any] | None = field(default=None, repr=False)
    curves: dict[str, Any] | None = field(default=None, repr=False)
    ending: dict[str, Any] | None = field(default=None, repr=False)

    def training(self) -> RunFolder:
        """The run: its `manifest` with the settings, its `history()` and its `state()`."""
        return RunFolder(self.folder / TRAINING)

    def clients(self) -> dict[str, Any]:
        """The clients' `ids`, `sizes`, `label_counts` and held-out `results`."""
        return read_json(self.folder / _CLIENTS, "clients", ["ids", "sizes", "label_counts", "results"])

    def samples(self) -> dict[str, Array]:
        """Some rows before and after augmentation; none if the inputs are not numbers."""
        if not (path := self.folder / _SAMPLES).is_file():
            return {}
        try:
            with path.open("rb") as file:
                found = np.load(file, allow_pickle=False)
                return {name: found[name] for name in ("x", "y", "augmented_x", "augmented_y", SYNTHETIC)}
        except (LookupError, *_NPZ_ERRORS) as error:
            raise damaged(path) from error


def read_outcome(folder: str | PathLike[str]) -> Outcome:
    """The finished experiment in this folder."""
    folder, keys = Path(folder).expanduser(), fields(Outcome)[1:]
    if (folder / TRAINING).is_dir() and not (folder / RESULT).exists():
        raise DataError(f"The experiment in {quoted(folder)} has not finished. Run it again to go on.")
    found = read_json(folder / RESULT, "experiment", [key.name for key in keys if key.default is MISSING])
    return Outcome(folder, **{key.name: found[key.name] for key in keys if key.name in found})


def scoring_notes(outcomes: Iterable[Outcome], where: str = "") -> list[str]:
    """What to know about the test metrics of personal models."""
    kinds = dict.fromkeys(each.data["scored_by"] for each in outcomes if "scored_by" in each.data)
    return [f"The test rows belong to no client, so {where}{_SCORED_BY[kind]}." for kind in kinds]


def has_begun(folder: Path) -> bool:
    return (folder / TRAINING / manifest.NAME).is_file()


def is_finished(folder: Path, rounds: int, patience: int | None) -> bool:
    """Whether the run went this far, and its results can be read. Damaged ones are made again from the run."""
    if not (folder / RESULT).exists():
        return False
    try:
        outcome = read_outcome(folder)
        if not all((folder / name).is_file() for name in (_CLIENTS, "history.csv", "clients.csv")):
            return False
        outcome.clients(), outcome.samples()
    except DamagedError:
        return False
    return (outcome.rounds, outcome.patience) == (rounds, patience)


def write_outcome(
    folder: Path,
    result: dict[str, Any],
    clients: dict[str, Any],
    history: list[dict[str, Any]],
    samples: dict[str, Any],
) -> None:
    sizes, results = dict(zip(clients["ids"], clients["sizes"], strict=True)), clients["results"]
    rows = [
        {"client": key, "training_rows": sizes.get(key, 0), **results.get(key, {})} for key in sizes | results
    ]
    for row in rows if "row_epsilon" in clients else ():
        row["row_epsilon"] = clients["row_epsilon"].get(row["client"])
    for row, kind in product(rows, ("local", "central")):
        theirs = clients.get("baselines", {}).get(kind, {}).get(row["client"], {})
        row |= {f"{kind}_{name}": value for name, value in theirs.items() if name != "examples"}
    atomic.save(folder / "history.csv", csv_bytes(history))
    atomic.save(folder / "clients.csv", csv_bytes(rows))
    write_json(folder / _CLIENTS, "clients", clients)
    (folder / _SAMPLES).unlink(missing_ok=True)
    if samples:
        packed = io.BytesIO()
        np.savez_compressed(packed, **samples)
        atomic.save(folder / _SAMPLES, packed.getvalue())
    write_json(folder / RESULT, "experiment", result)
