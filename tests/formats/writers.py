"""Write other tools' formats from their specifications, sharing no code with the readers."""

import sqlite3
import struct
from contextlib import closing

import numpy as np

from fedloom.data.federation import Federation
from fedloom.data.source import Ids, Source


def varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(**features):
    """A serialized tf.train.Example."""
    entries = b""
    for name, values in features.items():
        if values and isinstance(values[0], bytes):
            feature = field(1, b"".join(field(1, value) for value in values))
        elif values and isinstance(values[0], float):
            feature = field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
        else:
            feature = field(3, field(1, b"".join(map(varint, values))))
        entries += field(1, field(1, name.encode()) + field(2, feature))
    return field(1, entries)


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def framed(*records):
    """The bytes of a TFRecord file."""
    lengths = [struct.pack("<Q", len(record)) for record in records]
    return b"".join(n + masked_crc(n) + r + masked_crc(r) for n, r in zip(lengths, records, strict=True))


def write_sqlite(path, rows, empty=()):
    """`rows` are (split, id, record), and `empty` are the (split, id) of clients without any."""
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
        db.execute("CREATE TABLE client_metadata (client_id TEXT, split_name TEXT, num_examples INTEGER)")
        db.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        db.execute(
            "INSERT INTO client_metadata SELECT client_id, split_name, count(*) FROM examples GROUP BY 1, 2"
        )
        db.executemany("INSERT INTO client_metadata VALUES (?, ?, 0)", [pair[::-1] for pair in empty])
    return path


class _AsGiven(Source):
    def __init__(self, clients):
        self._clients, self._ids = clients, Ids(clients)

    @property
    def ids(self):
        return self._ids

    def read(self, client_id):
        return self._clients[client_id]


def as_given(clients, **more):
    """A federation of just these arrays. from_clients would tidy their types first."""
    return Federation(_AsGiven(clients), **more)


def objects(*rows):
    return np.fromiter(rows, object, len(rows))


def assert_same(got, expected):
    """Equal in type, shape and every bit, all the way down."""
    if isinstance(expected, Federation):
        assert list(got) == list(expected)
        for client_id in expected:
            assert_same(got.peek(client_id), expected.peek(client_id))
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        for name in expected:
            assert_same(got[name], expected[name])
    elif not isinstance(expected, np.ndarray):
        assert (type(got), got) == (type(expected), expected)
    else:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "OT":
            for one, other in zip(got.flat, expected.flat, strict=True):
                assert_same(one, other)
        else:
            assert got.tobytes() == expected.tobytes()


def mutations(data, count, seed=0):
    """Copies of `data` that are cut short, or have a few bytes changed, lost or doubled."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        at, span = int(rng.integers(len(data))), int(rng.integers(1, 5))
        middle = [rng.bytes(span), b"", data[at : at + span] * 2, b"\xff" * span][rng.integers(4)]
        yield data[:at] if rng.random() < 0.1 else data[:at] + middle + data[at + span :]
