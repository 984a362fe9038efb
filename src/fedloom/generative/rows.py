"""The rows that a generator learns from, in a pool or on the clients, and the form of those that it makes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fedloom.augment import ranges
from fedloom.augment.adders.base import features_of, row_classes
from fedloom.data.examples import Array, Examples, as_examples, count_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.data.limits import MAX_CLASSES
from fedloom.data.views import Changed
from fedloom.errors import DataError, SettingError, quoted, whole_number
from fedloom.generative.scaling import SCALINGS, ImageScaling, Part, Scaling, TableScaling
from fedloom.trees import count_bytes

Kind: TypeAlias = Literal["image", "table"]

_FLAT_IMAGE_PIXELS = 256


class Form(NamedTuple):
    """All of a generator that is settled before training."""

    labels: tuple[int, ...]
    row_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    scaling: Scaling


def read_pool(
    pool: object, column: str, label: str, kind: Kind | None, where: str
) -> tuple[Form, Array, Array]:
    """The pool's form, its flat rows, and the place of each one's class among the form's labels."""
    if isinstance(pool, Federation):
        raise DataError(
            f"{where} must be examples, not a federation. If its rows are public, pass .pooled(); if not, "
            "give it to train_federated as the clients."
        )
    examples = as_examples(pool, where)
    if len(rows := features_of(examples, column, where)) < 2 or not rows.size:
        raise DataError(f"{where}: {quoted(column)} has shape {rows.shape}, too little to learn from.")
    flat, row_labels = _flat_rows(examples, column, label, where)
    labels, classes = np.unique(row_labels, return_inverse=True)
    scaling = _scaling_for(rows, kind).fit([(flat, classes)])
    return Form(tuple(labels.tolist()), rows.shape[1:], rows.dtype, scaling), flat, classes


class ClientRows(Changed):
    """Each client's real rows of the classes in `form`: flat in "x", with their classes' places in "y"."""

    form: Form

    def __init__(self, clients: Federation, column: str, label: str) -> None:
        if not isinstance(clients, Federation):
            raise SettingError(
                f"train_federated needs a federation, not {type(clients).__name__}. For a public pool of "
                "examples, use train."
            )
        super().__init__(clients.source)
        self._column, self._label, self._asked = column, label, 0
        self._has_categories = any(
            "categories" in each for each in (clients.encoding or {}).get("features", ())
        )
        held = ((client_id, real_rows(clients.peek(client_id))) for client_id in clients)
        if (first := next((each for each in held if count_rows(each[1])), None)) is None:
            raise DataError("No client has any real rows, so there is nothing to learn from.")
        self._first = features_of(first[1], column, f"client {quoted(first[0])}")

    def settle(
        self, labels: Any, value_range: Any, like: Any, kind: Kind | None, *, private: bool, fit: bool = True
    ) -> Form:
        """What the arguments leave open is asked of every client, unless that would go around the privacy.

        Without `fit` no scaling is asked for, and the form's may be empty.
        """
        labels = None if labels is None else _class_ids(labels)
        scaling = self._given_scaling(value_range, like, kind)
        if private and labels is None:
            raise SettingError(
                "Under differential privacy the classes cannot be read from the clients: one that a single client "
                "holds would give it away. List them, as in labels=range(10)."
            )
        if private and scaling is None:
            raise SettingError(
                "Under differential privacy the scaling cannot be read from the clients: the generator would keep "
                "their extreme values without noise. Give value_range=(low, high) for images, or like=public_examples."
            )
        if scaling is None and not fit:
            scaling = TableScaling(*np.empty((3, 0)))
        if labels is None or scaling is None:
            held = Counter[int]()
            for _, classes in self._parts():
                held.update(classes.tolist())
            if missing := sorted(set(labels or ()) - held.keys()):
                raise SettingError(f"labels= asks for {missing}, but the clients have only {sorted(held)}.")
            labels = labels or tuple(sorted(held))
            if scaling is None:
                scaling = _scaling_for(self._first, kind).fit(self._parts(), held)
                self._asked = len(self.ids) * count_bytes(vars(scaling))
        self.form = Form(labels, self._first.shape[1:], self._first.dtype, scaling)
        return self.form

    def with_bytes(self, record: dict[str, Any]) -> dict[str, Any]:
        """A generator's record, with each client's own scaling on the way up, and the common one on the way down."""
        return record | {key: record[key] + self._asked for key in ("bytes_up", "bytes_down")}

    def read(self, client_id: str) -> Examples:
        if (part := self._checked(client_id)) is None:
            return {}
        (rows, labels), scaling = part, self.form.scaling
        if isinstance(scaling, ImageScaling) and ranges.refute(rows, ends := tuple(scaling.ends)):
            raise DataError(
                f"client {quoted(client_id)}: {quoted(self._column)} runs {ranges.span(rows)}, but the range "
                f"is {ends[0]:g} to {ends[1]:g}. Put all clients on one scale, and give that as value_range=."
            )
        wanted = np.isin(labels, self.form.labels)
        classes = np.searchsorted(self.form.labels, labels[wanted])
        return {"x": rows if wanted.all() else rows[wanted], "y": classes}

    def _given_scaling(self, value_range: Any, like: Any, kind: Kind | None) -> Scaling | None:
        if value_range is not None:
            if like is not None or kind not in (None, "image"):
                raise SettingError("value_range is one range for all values, so leave out like= and kind=.")
            if self._has_categories:
                raise SettingError(
                    "value_range cannot describe this table's categories. Give like=public_examples."
                )
            return ImageScaling(np.sort(ranges.checked_range(value_range, either_way=True)))
        if like is None:
            return None
        form, rows, _ = read_pool(like, self._column, self._label, kind, "like")
        self._check_shape(form.row_shape, "like")
        ranges.check_same_range(rows, self._first, "like", "Prepare it as the clients' rows are prepared.")
        return form.scaling

    def _parts(self) -> Iterator[Part]:
        return filter(None, map(self._checked, self.ids))

    def _checked(self, client_id: str) -> Part | None:
        examples, where = real_rows(self.parent.read(client_id)), f"client {quoted(client_id)}"
        if not count_rows(examples):
            return None
        self._check_shape(features_of(examples, self._column, where).shape[1:], where)
        return _flat_rows(examples, self._column, self._label, where)

    def _check_shape(self, shape: tuple[int, ...], where: str) -> None:
        if shape != self._first.shape[1:]:
            raise DataError(
                f"{where}: {quoted(self._column)} has rows of shape {shape}, but the first client's have "
                f"{self._first.shape[1:]}. Make them alike, with clients.map."
            )


def _flat_rows(examples: Examples, column: str, label: str, where: str) -> Part:
    rows = examples[column].reshape(count_rows(examples), -1)
    if not (finite := np.isfinite(rows)).all():
        row, feature = divmod(int(finite.argmin()), rows.shape[1])
        raise DataError(
            f"{where}: {quoted(column)} is missing or infinite in row {row}, feature {feature}. "
            "Fill them in, or drop those rows."
        )
    if (labels := row_classes(examples, label, where)).dtype.kind != "i":
        raise DataError(f"{where}: {quoted(label)} holds text. Give it the class ids that the clients use.")
    return rows, labels


def _scaling_for(rows: Array, kind: Kind | None) -> type[Scaling]:
    if kind not in (None, *SCALINGS):
        raise SettingError(f'kind must be "image" or "table", not {kind!r}.')
    if kind:
        return SCALINGS[kind]
    # A wide table of flags is in 0..1 too, but an image has shades.
    is_flat = (
        rows[0].size >= _FLAT_IMAGE_PIXELS and ranges.usual_range(rows) and len(np.unique(rows[:64])) > 2
    )
    return ImageScaling if rows.ndim > 2 or is_flat else TableScaling


def _class_ids(labels: Any) -> tuple[int, ...]:
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str)
    if not (listed := list(islice(labels, MAX_CLASSES + 1)) if is_list else []):
        raise SettingError(f"labels must list class ids, such as range(10), not {labels!r}.")
    return tuple(sorted({whole_number("Each of labels", each, 0, MAX_CLASSES - 1) for each in listed}))
