"""Clients from the datasets of tf.data, PyTorch and Hugging Face. None of those libraries is imported."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedloom.data.classes import as_classes, class_name, holds_text
from fedloom.data.examples import Array, Examples, as_examples, column_of, count_rows
from fedloom.data.federation import Federation
from fedloom.data.memory import from_arrays, from_clients
from fedloom.data.table.plain import arrow_column, typed_columns
from fedloom.data.table.read import is_frame, read_frame
from fedloom.data.table.sheet import Reading
from fedloom.errors import DataError, SettingError, quoted, user_code
from fedloom.partition import Partitioner
from fedloom.progress import progress

_TF_INFINITE = -1


def from_dataset(
    dataset: object,
    partition: Partitioner | None = None,
    seed: int = 0,
    *,
    x: str | None = None,
    y: str | None = None,
    classes: Iterable[object] | None = None,
    batched: bool | None = None,
) -> Federation:
    """Read a dataset through once, into memory.

    Args:
        dataset: A `tf.data.Dataset`, a torch `Dataset` or `DataLoader`, a Hugging Face dataset, a DataFrame,
            or any iterable of examples: dicts, pairs `(x, y)` or arrays. `{id: dataset}` names clients.
        partition: Deals the rows out, by `seed`. Without it, one dataset is the client "all".
        x: The column to rename `x`, such as "image".
        y: The column to rename `y`, such as "label".
        classes: The labels, in the order of their numbers. By default text labels are sorted, so give a
            test set the training federation's `classes`.
        batched: Whether each element is a batch of examples. It is needed only where shapes leave a doubt.
    """
    is_many = isinstance(dataset, Mapping)
    datasets: Mapping[Any, Any] = dataset if isinstance(dataset, Mapping) else {"all": dataset}
    if is_many and hasattr(dataset, "column_names"):
        raise SettingError(f'This holds the splits {list(datasets)}. Choose one, as in dataset["train"].')
    if any(isinstance(one, np.ndarray) for one in datasets.values()):
        raise SettingError("from_dataset takes datasets. For arrays, use from_arrays or from_clients.")
    if is_many and partition is not None:
        raise SettingError("{id: dataset} has its clients already. Leave partition= out.")
    clients = {}
    for key, one in datasets.items():
        where = f"client {quoted(key)}" if is_many else "from_dataset"
        clients[key] = _rename(_Reader(where, batched).read(one), {"x": x, "y": y}, where)
    if not any(map(count_rows, clients.values())):
        raise DataError("from_dataset: there are no examples. An iterator can be read only once.")

    given, own = as_classes(classes), _class_labels(datasets.values(), y or "y")
    if given and own and given != own:
        raise SettingError(f"classes= differs from the dataset's own ClassLabel, {own}. Leave it out.")
    names = given or own or _text_labels(clients.values())
    if partition is None:
        return from_clients(clients, classes=names)
    return from_arrays(clients["all"], partition, seed, classes=names)


def _text_labels(clients: Iterable[Examples]) -> list[str] | None:
    columns = [examples["y"] for examples in clients if "y" in examples and holds_text(examples["y"])]
    names = sorted({class_name(label) for column in columns for label in column.flat})
    if "" in names:
        raise DataError("from_dataset: a label is empty. Give every example one, or drop those rows.")
    return names or None


def _class_labels(datasets: Iterable[Any], column: str) -> list[str] | None:
    """The names that Hugging Face's ClassLabel gives to a column's numbers."""
    features = [getattr(dataset, "features", None) for dataset in datasets]
    found = {tuple(getattr(f.get(column), "names", ())) for f in features if isinstance(f, Mapping)}
    if len(found) > 1:
        raise DataError(
            f"The datasets number the classes of {quoted(column)} differently. Give them one ClassLabel."
        )
    return list(next(iter(found), ())) or None


def _rename(examples: Examples, sources: Mapping[str, str | None], where: str) -> Examples:
    names = {old: new for new, old in sources.items() if old is not None and examples}
    for old, new in names.items():
        column_of(examples, old, where, new)
        if new in examples and new not in names:
            raise SettingError(
                f"{where}: there is a column {quoted(new)} already. Remove or rename it first."
            )
    return {names.get(name, name): column for name, column in examples.items()}


@dataclass(frozen=True)
class _Reader:
    where: str
    batched: bool | None

    def read(self, dataset: Any) -> Examples:
        if hasattr(dataset, "with_format") and hasattr(dataset, "num_rows"):
            return self._hugging_face(dataset)
        if is_frame(dataset):
            return typed_columns(read_frame(dataset, Reading(), self.where))
        if hasattr(dataset, "as_numpy_iterator"):
            if int(dataset.cardinality()) == _TF_INFINITE:
                raise DataError(f"{self.where}: the dataset never ends. Take out .repeat(), or add .take(n).")
            return self._collect(dataset.as_numpy_iterator(), None, self._is_batched(dataset.element_spec))
        batched = (
            getattr(dataset, "batch_sampler", None) is not None if self.batched is None else self.batched
        )
        if isinstance(dataset, Iterable) and not isinstance(dataset, str | bytes | tuple):
            return self._collect(dataset, None, batched)
        if (
            hasattr(dataset, "__getitem__")
            and hasattr(dataset, "__len__")
            and not isinstance(dataset, Iterable)
        ):
            return self._collect(map(dataset.__getitem__, range(len(dataset))), len(dataset), batched)
        raise SettingError(
            f"{self.where}: expected a dataset or a list of examples, not {type(dataset).__name__}. "
            "For arrays, use from_arrays; for a path, from_files or from_table."
        )

    def _hugging_face(self, dataset: Any) -> Examples:
        if dataset.format["type"] == "custom":
            return self._collect(dataset, len(dataset), batched=False)
        columns: Examples = {}
        for name, feature in dataset.features.items():
            # Its NumPy format would narrow float64 to float32. Arrow keeps the types, but decodes no image.
            if hasattr(feature, "decode_example") or isinstance(feature, Mapping):
                columns |= self._collect(dataset.select_columns(name).with_format(None), len(dataset), False)
            else:
                cells = dataset.with_format("arrow", columns=[name])[:].column(name)
                columns[name] = arrow_column(cells, f"{self.where}: {quoted(name)}")
        return columns

    def _is_batched(self, spec: Any) -> bool:
        if self.batched is not None:
            return self.batched
        shapes: list[Any] = [getattr(leaf, "shape", None) for leaf in _leaves(spec).values()]
        lengths = [shape[0] if getattr(shape, "rank", 0) else 0 for shape in shapes]
        # A column of single values, such as a label, shows that an element is one example.
        if 0 in lengths or len(set(lengths)) > 1 or (len(lengths) == 1 and lengths[0] is not None):
            return False
        raise SettingError(
            f"{self.where}: an element has the shapes {', '.join(map(str, shapes))}, so it may be a batch or "
            "one example. Pass batched=True or batched=False."
        )

    def _collect(self, elements: Iterable[Any], total: int | None, batched: bool) -> Examples:
        columns: dict[str, list[Any]] = {}
        with progress("Reading the dataset", total) as advance:
            for number, element in enumerate(self._as_numpy(elements)):
                if number and element.keys() != columns.keys():
                    raise DataError(
                        f"{self.where}: element {number} has the columns {list(element)}, but the first has "
                        f"{list(columns)}. Give every example the same columns."
                    )
                if batched:
                    element = as_examples(element, f"{self.where}, batch {number}")
                for name, value in element.items():
                    columns.setdefault(name, []).extend(value if batched else [value])
                advance()
        return {name: self._stack(name, rows) for name, rows in columns.items()}

    def _as_numpy(self, elements: Iterable[Any]) -> Iterator[dict[str, Any]]:
        with user_code(f"{self.where}: reading the dataset"):
            for element in elements:
                yield {name: _as_value(leaf) for name, leaf in _leaves(element).items()}

    def _stack(self, name: str, rows: list[Any]) -> Array:
        for number, row in enumerate(rows):
            if row is None:
                raise DataError(
                    f"{self.where}: {quoted(name)} is missing in row {number}. Fill it or drop the row."
                )
        is_text = any(isinstance(row, str | bytes) for row in rows)
        return (
            np.fromiter(rows, object, len(rows))
            if is_text or len(set(map(np.shape, rows))) > 1
            else np.array(rows)
        )


def _leaves(element: Any, path: str = "") -> dict[str, Any]:
    """An element's values by column. A pair is `x` and `y`, and what is nested is named by its path."""
    parts: Iterable[tuple[Any, Any]]
    if isinstance(element, Mapping):
        parts = element.items()
    elif hasattr(element, "_asdict"):
        parts = element._asdict().items()
    # A DataLoader gives a list where its dataset gave a tuple.
    elif isinstance(element, tuple) or (
        not path and isinstance(element, list) and not all(map(np.isscalar, element))
    ):
        names = [*(() if path else ("x", "y")), *map(str, range(0 if path else 2, len(element)))]
        parts = zip(names, element, strict=False)
    else:
        return {path or "x": element}
    prefix = f"{path}/" if path else ""
    return {name: leaf for key, part in parts for name, leaf in _leaves(part, f"{prefix}{key}").items()}


def _as_value(value: Any) -> Any:
    """A value of our own, since a dataset may fill the same buffer again."""
    if value is None or np.isscalar(value):
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu().numpy()
    elif getattr(value, "mode", None) == "P":
        value = value.convert("RGB")  # The array of a palette image would hold places in its palette.
    array = np.array(value)
    if array.dtype == object and not holds_text(array) and array.size:
        raise TypeError(f"{type(value).__name__} is not numbers, text or bytes. Turn it into an array first.")
    return array[()] if array.ndim == 0 else array
