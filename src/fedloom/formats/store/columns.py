"""A stored column: a name, the shape of a row, and a codec for the values."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import repeat
from typing import Any, TypeAlias

import google_crc32c
import numpy as np
import pyarrow as pa

from fedloom.data.examples import Array, Examples
from fedloom.errors import DataError, quoted
from fedloom.formats.store.codecs import Codec, Pieces, UnstorableError, codec_for, described

MAX_DIMENSIONS = 32
NO_BYTES = np.zeros(0, np.uint8)


@dataclass(frozen=True)
class Column:
    name: str
    shape: tuple[int, ...]
    codec: Codec

    @classmethod
    def described(cls, description: dict[str, Any]) -> "Column":
        return cls(str(description["name"]), tuple(map(int, description["shape"])), described(description))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "shape": list(self.shape), **self.codec.describe()}

    def build(self, pieces: Pieces, rows: int) -> Any:
        """An Arrow array with a fixed-size list for each dimension of a row."""
        array = self.codec.build(pieces)
        if 0 in self.shape:
            return pa.nulls(rows)  # polars cannot read a fixed-size list of nothing.
        for depth in reversed(range(len(self.shape))):
            length, kind = rows * math.prod(self.shape[:depth]), pa.list_(array.type, self.shape[depth])
            array = pa.Array.from_buffers(kind, length, [None], children=[array])
        return array

    def cut(self, buffers: list[Array], start: int, stop: int) -> Pieces:
        """The pieces of some rows, from all the buffers of an array that `build` made."""
        width = math.prod(self.shape)
        if width == 0 or start == stop:
            return self.codec.cut(repeat(NO_BYTES), 0, 0)
        return self.codec.cut(iter(buffers[len(self.shape) :]), start * width, stop * width)

    def unpack(self, pieces: Pieces, rows: int) -> Array:
        return self.codec.unpack(pieces).reshape(rows, *self.shape)


Layout: TypeAlias = tuple[Column, ...]


def pack(examples: Examples, client_id: str) -> tuple[Layout, list[Array]]:
    """One client's columns, and their pieces in order."""
    layout: list[Column] = []
    pieces: list[Array] = []
    for name, values in examples.items():
        try:
            if values.ndim > MAX_DIMENSIONS:
                raise UnstorableError(f"more than {MAX_DIMENSIONS} dimensions. Reshape it")
            flat = values.reshape(-1)
            codec = codec_for(flat)
            pieces.extend(codec.pack(flat))
        except (UnstorableError, RecursionError) as error:
            what = error if isinstance(error, UnstorableError) else "values nested too deeply. Flatten them"
            raise DataError(
                f"client {quoted(client_id)} cannot be saved: {quoted(name)} holds {what}."
            ) from None
        layout.append(Column(name, values.shape[1:], codec))
    return tuple(layout), pieces


def checksum(pieces: Iterable[Array]) -> int:
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, piece)
    return crc
