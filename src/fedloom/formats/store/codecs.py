"""How a flat NumPy array becomes Arrow buffers, and comes back.

Between the two lie *pieces*: plain arrays of bytes that hold one client's values and nothing of its
neighbours. They are what the checksum covers. Reading slices Arrow's buffers with NumPy, which checks bounds,
so a damaged offset gives a wrong checksum and never a crash.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from fedloom.data.examples import Array
from fedloom.formats.features import cells

Pieces: TypeAlias = Iterator[Array]

_LENGTH = np.dtype("<i8")


class UnstorableError(ValueError):
    """The message says what a column holds that no codec can keep, and the mend."""


@dataclass(frozen=True)
class Fixed:
    """Values of one width: booleans, numbers, times and records."""

    dtype: np.dtype[Any]

    @cached_property
    def _stored(self) -> np.dtype[Any]:
        return self.dtype.newbyteorder("<") if self.dtype.byteorder == ">" else self.dtype

    def describe(self) -> dict[str, Any]:
        return {"kind": "fixed", "dtype": _describe_dtype(self.dtype)}

    def pack(self, values: Array) -> Pieces:
        # A boolean made by view() can be any byte; Arrow keeps one bit.
        yield _bytes_of(values.view(np.uint8) != 0 if self.dtype == bool else values, self._stored)

    def build(self, pieces: Pieces) -> Any:
        piece = next(pieces)
        if self.dtype == bool:
            return pa.array(piece.view(bool))
        if self.dtype.kind in "iuf" and self.dtype.isbuiltin != 2:
            kind = pa.from_numpy_dtype(self._stored)
        else:
            kind = pa.int64() if self.dtype.kind in "mM" else pa.binary(self.dtype.itemsize)
        return pa.Array.from_buffers(kind, len(piece) // self.dtype.itemsize, [None, pa.py_buffer(piece)])

    def cut(self, buffers: Pieces, start: int, stop: int) -> Pieces:
        _validity, data = next(buffers), next(buffers)
        if self.dtype == bool:
            yield np.unpackbits(data[start // 8 : (stop + 7) // 8], bitorder="little")[start % 8 :][
                : stop - start
            ]
        else:
            yield data[start * self.dtype.itemsize : stop * self.dtype.itemsize]

    def unpack(self, pieces: Pieces) -> Array:
        return next(pieces).view(self._stored).astype(self.dtype, copy=False)


@dataclass(frozen=True)
class Strings:
    """Values of `kind` "text", "bytes" or "json", in an array of the dtype `held_as`."""

    kind: str
    held_as: str = "O"

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "dtype": self.held_as}

    def pack(self, values: Array) -> Pieces:
        items = values.tolist()
        if self.kind != "bytes":
            items = [(_as_json(item) if self.kind == "json" else item).encode() for item in items]
        yield _bytes_of([len(item) for item in items], _LENGTH)
        yield np.frombuffer(b"".join(items), np.uint8)

    def build(self, pieces: Pieces) -> Any:
        offsets, data = _offsets(next(pieces)), next(pieces)
        kind = pa.large_binary() if self.kind == "bytes" else pa.large_string()
        return pa.Array.from_buffers(kind, len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])

    def cut(self, buffers: Pieces, start: int, stop: int) -> Pieces:
        lengths, first, last = _cut_offsets(buffers, start, stop)
        yield lengths
        yield next(buffers)[first:last]

    def unpack(self, pieces: Pieces) -> Array:
        offsets, data = _offsets(next(pieces)).tolist(), next(pieces).tobytes()
        items: list[Any] = [data[start:stop] for start, stop in pairwise(offsets)]
        if self.kind != "bytes":
            items = [json.loads(item) if self.kind == "json" else item.decode() for item in items]
        return cells(items) if self.held_as == "O" else np.array(items, self.held_as)


@dataclass(frozen=True)
class Lists:
    """One-dimensional arrays of any lengths."""

    of: "Codec"

    def describe(self) -> dict[str, Any]:
        return {"kind": "lists", "of": self.of.describe()}

    def pack(self, values: Array) -> Pieces:
        yield _bytes_of([row.size for row in values], _LENGTH)
        yield from self.of.pack(_joined(values))

    def build(self, pieces: Pieces) -> Any:
        return pa.LargeListArray.from_arrays(_offsets(next(pieces)), self.of.build(pieces))

    def cut(self, buffers: Pieces, start: int, stop: int) -> Pieces:
        lengths, first, last = _cut_offsets(buffers, start, stop)
        yield lengths
        yield from self.of.cut(buffers, first, last)

    def unpack(self, pieces: Pieces) -> Array:
        offsets, values = _offsets(next(pieces)).tolist(), self.of.unpack(pieces)
        return cells([values[start:stop] for start, stop in pairwise(offsets)])


@dataclass(frozen=True)
class Tensors:
    """Arrays of any shapes: a list of shapes beside a list of flat values."""

    of: "Codec"

    def describe(self) -> dict[str, Any]:
        return {"kind": "tensors", "of": self.of.describe()}

    def pack(self, values: Array) -> Pieces:
        yield from _SHAPES.pack(cells([np.array(row.shape, _LENGTH) for row in values]))
        yield from Lists(self.of).pack(values)

    def build(self, pieces: Pieces) -> Any:
        fields = [_SHAPES.build(pieces), Lists(self.of).build(pieces)]
        return pa.StructArray.from_arrays(fields, ["shape", "values"])

    def cut(self, buffers: Pieces, start: int, stop: int) -> Pieces:
        _validity = next(buffers)
        yield from _SHAPES.cut(buffers, start, stop)
        yield from Lists(self.of).cut(buffers, start, stop)

    def unpack(self, pieces: Pieces) -> Array:
        shapes, rows = _SHAPES.unpack(pieces), Lists(self.of).unpack(pieces)
        return cells([row.reshape(shape) for row, shape in zip(rows, shapes, strict=True)])


Codec: TypeAlias = Fixed | Strings | Lists | Tensors
_SHAPES = Lists(Fixed(_LENGTH))


def codec_for(values: Array, *, keep_width: bool = True) -> Codec:
    """The codec that gives these flat values back as they are."""
    code = values.dtype.kind
    if code not in "OUST":
        return _fixed(values.dtype)
    items, held_as = values.tolist(), values.dtype.str if code in "US" and keep_width else code
    if all(isinstance(item, str) for item in items) and code != "S" and all(map(is_unicode, items)):
        return Strings("text", held_as)
    if all(isinstance(item, bytes) for item in items):
        return Strings("bytes", held_as)
    if all(isinstance(item, np.ndarray) for item in items):
        if any(map(np.ma.is_masked, items)):
            raise UnstorableError("masked values. Fill them first")
        # Each row of fixed-width strings has a width of its own, which says nothing about the data.
        inner = codec_for(_joined(values), keep_width=False)
        return Lists(inner) if all(row.ndim == 1 for row in items) else Tensors(inner)
    return Strings("json", held_as)


def described(description: dict[str, Any]) -> Codec:
    """The codec whose `describe()` is this."""
    match description:
        case {"kind": "fixed", "dtype": dtype}:
            return _fixed(_described_dtype(dtype))
        case {"kind": "text" | "bytes" | "json" as kind, "dtype": str(held_as)}:
            return Strings(kind, held_as)
        case {"kind": "lists" | "tensors" as kind, "of": inner}:
            return (Lists if kind == "lists" else Tensors)(described(inner))
    raise ValueError(f"unknown column type {description}")


def is_unicode(text: str) -> bool:
    """False for text with lone surrogates, as in a file name that is not UTF-8. Arrow's text has none."""
    return text.isascii() or text.encode(errors="replace").decode() == text


@cache
def _fixed(dtype: np.dtype[Any]) -> Fixed:
    try:
        # A long double means something else on each kind of processor.
        portable = dtype.itemsize > 0 and not dtype.hasobject and dtype.char not in "gG"
        if portable and _described_dtype(json.loads(json.dumps(_describe_dtype(dtype)))) == dtype:
            return Fixed(dtype)
    except (TypeError, ValueError, AttributeError):
        pass
    raise UnstorableError(f"values of type {dtype}. Convert them to a plain type with astype")


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    # NumPy knows bfloat16 and its kin only as so many bytes.
    return f"ml_dtypes.{dtype.name}" if dtype.isbuiltin == 2 else np.lib.format.dtype_to_descr(dtype)


def _described_dtype(description: Any) -> np.dtype[Any]:
    if isinstance(description, str) and description.startswith("ml_dtypes."):
        import ml_dtypes

        scalar: type[np.generic] = getattr(ml_dtypes, description.removeprefix("ml_dtypes."))
        return np.dtype(scalar)
    return np.lib.format.descr_to_dtype(description)


def _joined(rows: Array) -> Array:
    """The values of uneven rows, end to end. An empty row has no say in the type: `[]` is float64."""
    filled = [row.reshape(-1) for row in rows if row.size] or [rows[0].reshape(-1)]
    types = {row.dtype.kind if row.dtype.kind in "US" else str(row.dtype) for row in filled}
    if len(types) > 1:
        raise UnstorableError(f"rows of the types {' and '.join(sorted(types))}. Give them one type")
    dtype = filled[0].dtype
    return np.concatenate(filled, dtype=None if dtype.kind in "US" else dtype)


def _as_json(value: object) -> str:
    try:
        text = json.dumps(value)
        if repr(json.loads(text)) == repr(str.__str__(value) if isinstance(value, str) else value):
            return text
    except (TypeError, ValueError):
        pass
    raise UnstorableError(
        f"a {type(value).__name__} that cannot be kept exactly. A column of objects can hold text, bytes, "
        "NumPy arrays or plain JSON values, one of these throughout: convert it with map"
    )


def _bytes_of(values: Any, dtype: np.dtype[Any]) -> Array:
    return np.ascontiguousarray(values, dtype).view(np.uint8)


def _offsets(lengths: Array) -> Array:
    return np.concatenate([[0], np.cumsum(lengths.view(_LENGTH))])


def _cut_offsets(buffers: Pieces, start: int, stop: int) -> tuple[Array, int, int]:
    _validity, data = next(buffers), next(buffers)
    if start == stop:
        return data[:0], 0, 0
    offsets = data[start * _LENGTH.itemsize : (stop + 1) * _LENGTH.itemsize].view(_LENGTH)
    return np.diff(offsets).view(np.uint8), int(offsets[0]), int(offsets[-1])
