"""What a tf.data pipeline's own structure tells, and a quick way to read a small one."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import tensorflow as tf

from fedloom.data.examples import Array

# Steps that go on for as long as any input does. Others, such as take_while, may end by themselves.
_PASSES_ON = re.compile(
    r"_?(Parallel)?(Filter|Map|FlatMap|Interleave|(Padded)?Batch|Unbatch|Rebatch|Shuffle|Prefetch|Cache|Options"
    r"|Skip|Repeat|Concatenate|Window|GroupByWindow|Scan|Restructured|IgnoreErrors)Dataset"
)


def never_ends(dataset: Any) -> bool:
    """Whether the dataset surely repeats for ever, even behind a step that hides its cardinality."""
    count = int(dataset.cardinality())
    if count != tf.data.UNKNOWN_CARDINALITY:
        return bool(count == tf.data.INFINITE_CARDINALITY)
    step, endless = type(dataset).__name__, map(never_ends, dataset._inputs())
    if step == "_ZipDataset":
        return all(endless)
    return bool(_PASSES_ON.fullmatch(step)) and any(endless)


def was_batched(dataset: Any) -> bool:
    step = type(dataset).__name__
    return "Batch" in step or ("Unbatch" not in step and any(map(was_batched, dataset._inputs())))


def is_regular(spec: Any, first_axis: int = 0) -> bool:
    """Whether every part of an element is a dense tensor whose shape is known from `first_axis` on."""
    return all(
        isinstance(part, tf.TensorSpec)
        and part.shape.rank is not None
        and part.shape.rank >= first_axis
        and part.shape[first_axis:].is_fully_defined()
        for part in tf.nest.flatten(spec)
    )


def named_parts(value: Any, name: str) -> dict[str, Any]:
    """The leaves of a structure by path, such as `x/0` or `x/image`."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if not isinstance(value, Mapping | tuple):
        return {name: value}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    prefix = f"{name}/" if name else ""
    return {path: leaf for key, part in parts for path, leaf in named_parts(part, f"{prefix}{key}").items()}


def drained(dataset: Any, count: int) -> Iterator[list[Array]]:
    """The flattened parts of each of a regular dataset's `count` batches, fetched in one call.

    Making an iterator and asking it for each batch costs several times what a small client's training does.
    """
    rows = tuple((tuple(part.shape[1:]), part.dtype) for part in tf.nest.flatten(dataset.element_spec))
    parts, lengths = _drain(rows)(tf.data.experimental.to_variant(dataset), tf.constant(count, tf.int64))
    padded = [part._numpy() for part in parts]  # `numpy()` would copy.
    for number, sizes in enumerate(lengths.numpy().tolist()):
        yield [part[number, :size] for part, size in zip(padded, sizes, strict=True)]


@lru_cache(maxsize=32)
def _drain(rows: tuple[tuple[tuple[int, ...], Any], ...]) -> Callable[..., Any]:
    """One graph for all datasets with these rows, whatever their steps, structure and batch size."""
    spec = tuple(tf.TensorSpec((None, *shape), dtype) for shape, dtype in rows)

    def with_lengths(*parts: Any) -> Any:
        return parts, tf.stack([tf.shape(part)[0] for part in parts])

    def drain(variant: Any, count: Any) -> Any:
        dataset = tf.data.experimental.from_variant(variant, spec)
        measured = dataset.map(tf.autograph.experimental.do_not_convert(with_lengths))
        return measured.padded_batch(count).get_single_element()

    signature = [tf.TensorSpec((), tf.variant), tf.TensorSpec((), tf.int64)]
    graph: Callable[..., Any] = tf.function(drain, signature, autograph=False).get_concrete_function()
    return graph
