"""What a finished run is asked while its model and data are still at hand."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.augment import Share, apply
from fedloom.augment.pipeline import schedule
from fedloom.data.describe import Description
from fedloom.data.examples import SYNTHETIC, Array, count_real_rows, count_rows
from fedloom.data.federation import Federation
from fedloom.errors import DataError, ModelError
from fedloom.evaluation.models import Models
from fedloom.evaluation.pooled import tallied
from fedloom.experiments.data import Data, Split, rows_by_client
from fedloom.metrics.counted import ConfusionMatrix
from fedloom.metrics.curves import Ranking
from fedloom.partition import Like
from fedloom.readers.memory import from_arrays
from fedloom.runs.fingerprints import digest, digest_of
from fedloom.runs.history import Run
from fedloom.runs.model_folder import class_names
from fedloom.simulation import Simulation
from fedloom.training.state import State

_SAMPLES = 24
_MOST_CLASSES, _MOST_CURVES = 1000, 12
_ROWS_AT_ONCE = 1024
_LATEST = ("epsilon", "delta", "guarantee", "row_epsilon", "row_delta", "row_guarantee", "time")


def of_run(
    simulation: Simulation, split: Split, run: Run, last: State, paired: tuple[Federation, Data]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Most of `result.json`, and `clients.json`."""
    classes = class_names(simulation)
    counted = _counted(simulation, classes)
    test, kind_of_tests = client_tests(simulation, split.test, counted)
    record = run.history[run.state.round - 1]
    parts = {"test": split.test, "validation": split.validation, "pool": split.pool_rows}
    sizes = {f"{key}_rows": sum(map(count_rows, rows_by_client(parts[key], real=True))) for key in parts}
    result = {
        "seed": simulation.seed,
        "device": simulation.device,
        "test": _after("test_", record),
        "validation": _after("validation_", record),
        "classes": classes,
        **_by_class(simulation, run.state, split.test, classes),
        "data": {
            "clients": counted.clients,
            "rows": counted.rows,
            **sizes,
            "skew": counted.skew if classes else None,
            "client_tests": kind_of_tests,
            **_scored_by(simulation, run.state, split.test),
        },
        "overlap": _overlap(simulation, split),
        "costs": _costs(run.history) | simulation.generators.costs(),
        "pairing": _pairing(simulation, *paired, run.history),
    }
    results = simulation.evaluate_clients(run.state, test) if isinstance(test, Federation) else {}
    # The best round was chosen among all, so it has spent as much as the last.
    spent = simulation.privacy_spent(last)["row"] if simulation.privacy else None
    holdings = counted.holdings.tolist() if classes else []
    return result, {
        "ids": list(counted.sizes),
        "sizes": list(counted.sizes.values()),
        "label_counts": [[client, counted.labels[label], rows] for client, label, rows in holdings],
        "results": {client_id: row for client_id, row in results.items() if row["examples"]},
        **({"row_epsilon": spent["clients"]} if spent else {}),
    }


def client_tests(
    simulation: Simulation, test: Data, counted: Description | None = None
) -> tuple[Data, str | None]:
    """The test rows by client, and whether they are its "own" or "like" its own; or else as they are."""
    if isinstance(test, Federation):
        return test, "own"
    classes = class_names(simulation)
    if not (classes and (counted or _counted(simulation, classes)).labels):
        return test, None
    like = Like(_clients(simulation), label=simulation.model.heads[0].target)
    return from_arrays(test, like, simulation.seed), "like"


def samples(simulation: Simulation) -> dict[str, Array]:
    """Rows of the largest client, and the same rows after augmentation, beside some that were added."""
    clients, model = _clients(simulation), simulation.model
    sizes = clients.sizes()
    largest = max(sizes, key=sizes.__getitem__)
    columns = {"x": model.input_columns[0], "y": model.heads[0].target if model.heads else ""}
    before = clients.peek(largest)
    if any(name not in before or before[name].dtype.kind not in "biuf" for name in columns.values()):
        return {}
    steps, seed, classes = simulation.settings()["augment"], simulation.seed, simulation.binding.num_classes
    roles: dict[str, Any] = {"inputs": model.input_columns, "masks": model.masks, "ignore": model.ignore}
    after = apply(clients, steps, seed, label=columns["y"], num_classes=classes, **roles).peek(largest)
    if simulation.is_private:
        return {}  # The steps have been tried, and no row is kept.
    draws = seeds.rng(seed, "samples")
    own = draws.permutation(count_rows(before))[:_SAMPLES]
    kept = count_rows(before) - count_real_rows(before) + count_real_rows(after)  # Undersampling keeps fewer.
    added = draws.permutation(np.arange(kept, count_rows(after)))[: _SAMPLES // 2]
    shown = np.concatenate([own[own < kept][: _SAMPLES - len(added)], added])
    return (
        {key: before[name][own] for key, name in columns.items()}
        | {f"augmented_{key}": after[name][shown] for key, name in columns.items()}
        | {SYNTHETIC: after[SYNTHETIC][shown]}
    )


def _clients(simulation: Simulation) -> Federation:
    assert simulation.clients is not None
    return simulation.clients


def _after(prefix: str, record: dict[str, Any]) -> dict[str, Any] | None:
    return {key.removeprefix(prefix): record[key] for key in record if key.startswith(prefix)} or None


def _counted(simulation: Simulation, classes: Sequence[str] | None) -> Description:
    # Several labels a row, as in a sequence, are not counted.
    with suppress(DataError):
        return _clients(simulation).describe(simulation.model.heads[0].target if classes else None)
    return _clients(simulation).describe()


def _scored_by(simulation: Simulation, state: State, test: Data) -> dict[str, str]:
    """Personal models are for their own clients' rows, so say what was scored where the rows are nobody's."""
    if isinstance(test, Federation) or not simulation.algorithm.is_personal:
        return {}
    return {"scored_by": "server" if Models.of(simulation, state).trained is None else "clients"}


def _by_class(
    simulation: Simulation, state: State, test: Data, classes: Sequence[str] | None
) -> dict[str, Any]:
    """The confusion matrix, and the curves of a few classes."""
    if classes is None or len(classes) > _MOST_CLASSES:
        return {"confusion_matrix": None}
    ranking = Ranking("curves", "pr_auc", "binary" if len(classes) == 2 else "per_class")
    metrics = ConfusionMatrix("matrix"), *[ranking] * (len(classes) <= _MOST_CURVES)
    heads = [replace(simulation.model.heads[0], key=None, metrics=metrics)]
    try:
        tally, _ = tallied(Models.of(simulation, state), test, heads)
    except ModelError:  # The loss does not say how to read the outputs.
        return {"confusion_matrix": None}
    matrix, *ranked = tally.totals
    if np.ndim(matrix) != 2 or not np.isfinite(matrix).all():
        return {"confusion_matrix": None}
    found: dict[str, Any] = {"confusion_matrix": matrix.tolist()}
    if ranked and matrix.any():
        curves = ranking.curves(ranked[0])
        named = zip(classes[-len(curves) :], curves, strict=True)
        found["curves"] = {
            "precision": {name: each.precisions().round(4) for name, each in named if each.positives.any()},
            "calibration": np.sum([each.calibration() for each in curves], 0).round(4),
        }
    return found


def _overlap(simulation: Simulation, split: Split) -> dict[str, int]:
    inputs = simulation.model.input_columns
    if inputs not in split.overlap:
        split.overlap[inputs] = count_overlap(split.test, [split.task.rows], inputs)
    steps = [each.step for each in schedule(simulation.settings()["augment"])]
    pools = [split.pool_rows or {}, *(step.pool for step in steps if isinstance(step, Share))]
    in_pool = count_overlap(split.test, pools, inputs) if any(pools) else 0
    return {"training": split.overlap[inputs], "pool": in_pool}


def count_overlap(test: Data, others: Iterable[Data], inputs: Sequence[str]) -> int:
    """The test rows whose inputs, as float32, are those of a real row in `others`. Labels do not count."""
    unmet = Counter(_row_keys(test, inputs))
    return sum(unmet.pop(key, 0) for other in others for key in _row_keys(other, inputs))


def _row_keys(data: Data, inputs: Sequence[str]) -> Iterator[bytes]:
    for rows in rows_by_client(data, real=True):
        for start in range(0, count_rows(rows), _ROWS_AT_ONCE):
            columns = (rows[name][start : start + _ROWS_AT_ONCE] for name in inputs if name in rows)
            for parts in zip(*map(_as_bytes, columns), strict=True):
                yield hashlib.sha256(b"".join(parts)).digest()


def _as_bytes(column: Array) -> list[bytes]:
    if column.dtype.kind not in "biuf":
        return [digest(row).encode() for row in column]
    # One type for all, and no negative zero, so that rows which a model cannot tell apart are equal.
    return [row.tobytes() for row in column.astype(np.float32) + np.float32(0)]


def _costs(history: list[dict[str, Any]]) -> dict[str, Any]:
    keys = dict.fromkeys(key for record in history for key in record)
    summed = [key for key in keys if key in ("steps", "processed", "synthetic") or "bytes" in key.split("_")]
    latest = {key: each[key] for each in history for key in _LATEST if key in each}
    # A run that began under an earlier release did not count these in its first rounds.
    summed = [key for key in summed if key in history[0] or key not in ("bytes_up", "bytes_down")]
    totals = {key: sum(record.get(key, 0) for record in history) for key in summed}
    return totals | latest


def _pairing(
    simulation: Simulation, clients: Federation, test: Data, history: list[dict[str, Any]]
) -> dict[str, str]:
    """Two runs are a fair pair where these agree."""
    algorithm = simulation.algorithm
    # Under the other weightings, a client's weight follows from the partition.
    processed = [record["processed"] for record in history] if algorithm.weighting == "processed" else []
    is_timed = simulation.timing and simulation.timing.changes_draws
    cohorts = [
        [each["time"] if is_timed else digest(list(simulation.cohort(r))), each.get("dropped", [])]
        + ([each["late"]] if each.get("late") else [])
        for r, each in enumerate(history)
    ]
    # A few clients have so few possible cohorts that a plain digest would name them.
    secret = simulation.secrets and simulation.secrets.cohorts
    is_known = secret in (None, simulation.seed) or simulation.clients_per_round in (None, len(clients))
    salt: list[Any] = [] if is_known else [f"{secret:x}"]
    return {
        "partition": digest_of(clients),
        "test data": digest_of(test),
        "starting weights": digest(list(simulation.init().weights.values())),
        "cohorts": digest(salt + cohorts),
        "local steps": digest([record["steps"] for record in history]),
        "client weights": digest([algorithm.weighting, processed]),
    }
