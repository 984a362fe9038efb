"""A seed's data: the held-out rows and the pool are cut first, and what is left is dealt to the clients."""

import math
import numbers
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fedloom import seeds
from fedloom.data.examples import Examples, as_examples, count_real_rows, count_rows
from fedloom.data.federation import Federation
from fedloom.data.memory import from_arrays, from_clients
from fedloom.errors import DataError, SettingError, quoted, warn
from fedloom.experiments.pool import Pool
from fedloom.experiments.task import Task
from fedloom.partition import Partitioner

Data: TypeAlias = Federation | Examples
Part: TypeAlias = Data | float | None
"""Rows of its own; or a fraction or a count of the training rows, to take away from them."""

_CACHED_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Split:
    """All that does not depend on how the clients are dealt."""

    task: Task
    test: Data
    validation: Data | None
    pool_rows: Examples | None
    pool: Pool
    seed: int
    overlap: dict[tuple[str, ...], int] = field(default_factory=dict)
    """Test rows that are in training, by the columns that were compared."""

    def deal(self, partition: Partitioner | None) -> Federation:
        rows = self.task.rows
        if partition is None:
            return rows
        dealt = from_arrays(rows.pooled(), partition, self.seed).source
        return Federation(dealt, classes=rows.classes, encoding=rows.encoding)


def split(train: Data, test: Part, validation: Part, pool: Part, seed: int, generators: Path | None) -> Split:
    rest = train if isinstance(train, Federation) else from_clients({"all": train})
    total = sum(rest.sizes().values())
    first = next((rows for rows in map(rest.peek, rest) if count_rows(rows)), None)
    if first is None:
        raise DataError("The training data has no rows.")
    has_classes = "y" in first and first["y"].dtype.kind in "biu" and first["y"].size == len(first["y"])
    is_small = total * sum(column[:1].nbytes for column in first.values()) < _CACHED_BYTES
    rest = rest.cache() if is_small else rest

    parts: dict[str, Any] = {"test": test, "validation": validation, "pool": pool}
    left = float(total)
    for name, part in parts.items():
        if isinstance(part, numbers.Real):
            count = _count(name, part, total, left)
            rest, cut = rest.split_examples(count / left, seeds.integer(seed, f"split/{name}"), has_classes)
            rest, parts[name] = (rest.cache(), cut.cache()) if is_small else (rest, cut)
            left -= count
        elif part is not None and not isinstance(part, Federation):
            parts[name] = as_examples(part, name)
    if (rest.encoding or {}).get("kind") == "table":
        rest, parts = _gaps_filled(rest, parts)
    for name, part in parts.items():
        # Rows with no clients of their own are one client, and a pool has none.
        if isinstance(part, Federation) and (name == "pool" or len(part) == 1):
            parts[name] = part.pooled()
    public = Pool(parts["pool"], seed, generators)
    return Split(Task(rest), parts["test"], parts["validation"], parts["pool"], public, seed)


def count_real(data: Data | None) -> int:
    parts = map(data.peek, data) if isinstance(data, Federation) else [data or {}]
    return sum(map(count_real_rows, parts))


def _count(name: str, part: Any, total: int, left: float) -> float:
    count = float(part if isinstance(part, numbers.Integral) else part * total)
    if isinstance(part, bool) or not 1 <= count <= left - 1:
        raise SettingError(
            f"{name} = {part!r} must be a fraction or a count that takes at least one of the {total:,} rows, "
            f"and leaves some of the {left:,.0f} that remain to train on."
        )
    return count


def _gaps_filled(rows: Federation, parts: dict[str, Any]) -> tuple[Federation, dict[str, Any]]:
    """Fill a table's gaps with the training rows' means, which `from_table` cannot know before the split."""
    assert rows.encoding is not None
    features, names, means = [], [], list[float]()
    x = rows.pooled()["x"]
    if x.shape[1:] != (sum(len(each.get("categories", "_")) for each in rows.encoding["features"]),):
        return rows, parts  # The user has mapped the table to something else.
    for feature in rows.encoding["features"]:
        if "categories" in feature:
            means += [0.0] * len(feature["categories"])
        else:
            known = (column := x[:, len(means)])[~np.isnan(column)]
            means.append(math.fsum(known) / max(len(known), 1))
            names += [f"{quoted(feature['name'])} ({len(x) - len(known):,})"] * (len(known) < len(x))
            feature = feature | {"fill": means[-1]} if feature["fill"] is None else feature
        features.append(feature)
    if names:
        message = f"Missing values in {', '.join(names[:12])} were filled with the training rows' mean."
        warn(message)

    def fill(data: Any) -> Any:
        if isinstance(data, Federation):
            return data.map(fill).cache()
        return data and data | {"x": np.where(np.isnan(data["x"]), means, data["x"]).astype(x.dtype)}

    encoding = {**rows.encoding, "features": features, "fills_by_mean": True}
    filled = Federation(fill(rows).source, classes=rows.classes, encoding=encoding)
    return filled, {name: fill(part) for name, part in parts.items()}
