"""Class weights. Balanced ones give every class the same say: `rows / (classes * rows of the class)`."""

from collections import Counter
from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import numpy as np

from fedloom.data.examples import Array, column_of, count_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.engines.engine import Batches, Engine, Feed
from fedloom.engines.layout import aligned_labels, are_distributions
from fedloom.errors import DataError, ModelError, quoted


def pooled_class_weights(
    clients: Federation, label: str = "y", *, ignore: int | None = None
) -> dict[int, float]:
    """A `class_weight` for `Model` that balances the classes over all clients' real rows.

    Labels are class ids, one a row or one a position, or else one-hot. Negative ids and `ignore` are not counted.
    It reads every client once. In a real federation, the clients would have to share their counts.
    """
    by_id: Counter[int] = Counter()
    one_hot: dict[int, Any] = {-1: 0, 1: 0}  # The counts along each axis that has held only distributions.
    fractions = None
    for client_id in clients:
        rows, where = real_rows(clients.peek(client_id)), f"client {quoted(client_id)}"
        if not count_rows(rows):
            continue
        labels = column_of(rows, label, where, "label")
        if labels.dtype == object and np.ndim(labels[0]):
            labels = np.concatenate([row for row in labels if len(row)] or [[]])
        wrong = DataError(
            f"{where}: {quoted(label)} must hold class ids or one-hot rows, to count the classes by."
        )
        if labels.dtype.kind not in "biuf":
            raise wrong
        for axis in list(one_hot):
            shares = np.moveaxis(labels, axis, -1) if labels.ndim > 1 else labels[:, None]
            counts = shares.sum(tuple(range(shares.ndim - 1)), dtype=np.float64)
            if len(counts) > 1 and np.size(one_hot[axis]) in (1, len(counts)) and are_distributions(shares):
                one_hot[axis] += counts
            else:
                del one_hot[axis]
        if (labels % 1 != 0).any():
            fractions = fractions or wrong
        else:
            ids, found = np.unique(labels[labels >= 0].astype(np.int64), return_counts=True)
            by_id.update(dict(zip(ids.tolist(), found.tolist(), strict=True)))
    if one_hot:
        by_id = Counter(dict(enumerate(np.atleast_1d(next(iter(one_hot.values()))).tolist())))
    elif fractions:
        raise fractions
    present = sorted(id for id, count in by_id.items() if count and id != ignore)
    return dict(zip(present, _balanced(np.array([by_id[id] for id in present])).tolist(), strict=True))


def with_class_weights(engine: Engine, rows: Feed, given: Mapping[int, float]) -> Feed:
    if max(given) >= (classes := _class_shares(engine, rows)[1]):
        raise ModelError(
            f"class_weight names the class {max(given)}, but the model has {classes} classes. If that id marks "
            "positions to ignore, leave it out: pooled_class_weights takes ignore=."
        )
    table = np.ones(classes)
    table[list(given)] = list(given.values())
    return _weighted(engine, rows, table)


def locally_balanced(engine: Engine, blocks: list[Batches]) -> list[Batches]:
    """A client's batches, with its classes balanced over them."""
    if not blocks:
        return blocks
    table = _balanced(np.sum([class_counts(engine, block) for block in blocks], axis=0))
    return [block._replace(rows=_weighted(engine, block.rows, table)) for block in blocks]


def class_counts(engine: Engine, batches: Batches) -> Array:
    """The rows or positions of each class, without those that are ignored, masked or padding."""
    rows = batches.rows
    shares, classes = _class_shares(engine, rows)
    shares = shares[batches.order]
    has_positions = shares.ndim > (1 if shares.dtype.kind == "i" else 2)
    if has_positions and engine.may_mask and (mask := _mask(engine, batches)) is not None:
        shares = shares[mask]
    elif rows.real is not None:
        shares = shares[rows.real[batches.order]]
    if shares.dtype.kind == "i":
        counted = (shares != engine.labels[0].ignored) & (shares >= 0) & (shares < classes)
        return np.bincount(shares[counted], minlength=classes)
    return np.asarray(shares.reshape(-1, classes).sum(0))


def _mask(engine: Engine, batches: Batches) -> Array | None:
    """The positions that count. Only a call of the network shows its mask."""
    order, size, masks = batches.order, batches.batch_size or int(batches.lengths.max()), []
    for start in range(0, len(order), size):
        rows = batches.rows.map(itemgetter(np.resize(order[start : start + size], size)))
        if (mask := engine.evaluate(engine.initial_weights, rows, 0)[0].mask) is None:
            return None
        masks.append(mask)
    return np.concatenate(masks)[: len(order)].astype(bool)


def _class_shares(engine: Engine, rows: Feed) -> tuple[Array, int]:
    """The labels as class ids or as distributions over the classes, and the number of classes."""
    found, outputs = aligned_labels(engine, rows)
    if found is not None:
        target = found.labels
        if found.are_ids:
            return target.astype(np.int32, copy=False), outputs
        target = target.astype(np.float32, copy=False)
        counted = target != engine.labels[0].ignored
        target = np.where(counted, target, 0)
        if outputs == 1 and (found.kind == "binary" or np.isin(target, (0, 1)).all()):
            target = np.concatenate([1 - target, target], axis=-1)
        if target.shape[-1] > 1 and are_distributions(target):
            return target * counted, target.shape[-1]
    raise ModelError("class_weight needs one class for each row. Use sample_weight for other labels.")


def _weighted(engine: Engine, rows: Feed, table: Array) -> Feed:
    """`rows`, with their weights multiplied by the table's entry for their class."""
    shares, table = _class_shares(engine, rows)[0], table.astype(engine.float_type)
    by_class = np.take(table, shares, mode="clip") if shares.dtype.kind == "i" else shares @ table
    return rows._replace(weights=by_class if rows.weights is None else (by_class.T * rows.weights.T).T)


def _balanced(counts: Array) -> Array:
    """A class that is absent has no part in it."""
    weights = np.ones(len(counts))
    np.divide(counts.sum(), np.count_nonzero(counts) * counts, out=weights, where=counts > 0)
    return weights
