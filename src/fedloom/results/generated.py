"""What an experiment keeps of its generators for the report: their scores, and a few samples."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.errors import DataError
from fedloom.storage import arrays, atomic
from fedloom.storage.versioned import damaged, decode_record, encode_record
from fedloom.training.trainer import Trainer

NAME, _ENTRY = "generated.safetensors", "fedloom.generated"
_ROWS = 2000
_MOST_CLASSES, _OF_A_CLASS = 10, 4


def write_generated(
    folder: Path,
    sim: Trainer,
    pool: Examples | None,
    test: Federation | Examples,
    rows_of: Callable[[Any], Any],
) -> None:
    """A private run keeps no scores, which are exact, and no samples that may be near copies of clients' rows."""
    (folder / NAME).unlink(missing_ok=True)
    assert sim.clients is not None
    is_private, found, samples = sim.is_private, [], {}
    features = (sim.clients.encoding or {}).get("features", ())
    for index, generator in enumerate(sim.generators.all):
        labels, is_public = generator.labels[:_MOST_CLASSES], generator.trained_on == "pool"
        stand_in = pool if is_public and pool is not None else sim.clients
        found.append(
            {key: getattr(generator, key) for key in ("trained_on", "epsilon", "delta", "guarantee")}
            | {"type": type(generator).__name__, "labels": labels}
            | {"features": [{key: f[key] for key in ("name", "categories") if key in f} for f in features]}
            | {"scores": {} if is_private else _scores(generator, rows_of(generator), stand_in, test, sim)}
        )
        if not is_private or is_public or generator.guarantee != "none":
            samples[str(index)] = generator.sample(labels * _OF_A_CLASS, sim.seed)
    if found:
        finite = json.loads(json.dumps(found), parse_constant=lambda _: None)
        record = encode_record({"generators": finite, "arrays": arrays.checksum(samples)})
        atomic.save(folder / NAME, arrays.encode(samples, _ENTRY, record))


def read_generated(folder: Path) -> list[dict[str, Any]]:
    """Each generator's record. Its `samples` go through its `labels` again and again, or are None."""
    if not (path := folder / NAME).is_file():
        return []
    samples, text = arrays.read(path, _ENTRY)
    if (record := decode_record(text, path))["arrays"] != arrays.checksum(samples):
        raise damaged(path)
    return [each | {"samples": samples.get(str(index))} for index, each in enumerate(record["generators"])]


def _scores(generator: Any, own: Any, stand_in: Any, test: Any, sim: Trainer) -> dict[str, float | None]:
    """Nearness to other rows than its `own` would say that it has copied nothing."""
    from fedloom.generative import evaluate  # It loads JAX.
    from fedloom.generative.generator import population_of

    is_known = own is not None or generator.population == population_of(sim.clients or ())
    train, unknown = stand_in if own is None else own, {} if is_known else {"nearer_train": None}
    if sim.model.heads:
        columns = {"column": sim.model.input_columns[0], "label": sim.model.heads[0].target}
        # A step may turn its rows into others, of another range or column. Those cannot be compared.
        with suppress(DataError):
            return asdict(evaluate(generator, train, test, rows=_ROWS, seed=sim.seed, **columns)) | unknown
    return {}
