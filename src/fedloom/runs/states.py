"""States as files of arrays: one file for `save_state`, or a run's, which share what has not changed."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from fedloom.data.examples import Array
from fedloom.errors import DataError, SettingError, quoted
from fedloom.storage import arrays, atomic
from fedloom.storage.versioned import DamagedError, checksum, damaged, decode_record, encode_record
from fedloom.training.memory import Memory
from fedloom.training.state import State
from fedloom.trees import Nest, Tree, count_bytes

Index: TypeAlias = dict[str, Any]
"""A state's `round`, and the files that hold its `server` state, its `weights` and its clients' `memory`."""

PART = re.compile(r"round-\d+-([0-9a-f]{16})\.safetensors")
_ENTRY = "fedloom.nest"
_BYTES_A_FILE = 2**25
_LEAST_FROZEN_BYTES = 2**20
_FROZEN_HOME: ContextVar[Path | None] = ContextVar("frozen", default=None)


def save_state(state: State, path: str | PathLike[str]) -> None:
    """Write all of a state to a safetensors file. A file that is there is replaced at once or not at all."""
    if not isinstance(state, State):
        raise SettingError(f"save_state takes a state, such as run.state, not a {type(state).__name__}.")
    atomic.save(Path(path).expanduser(), _encode({"state": vars(state)})[0])


def load_state(path: str | PathLike[str]) -> State:
    """The state that `save_state` wrote."""
    path = Path(path).expanduser()
    if not path.is_file():
        fix = "For a run's folder, use RunFolder(path).state()." if path.is_dir() else "Check the path."
        raise DataError(f"There is no file {quoted(path)}. {fix}")
    try:
        return State(**_decode(path)[0]["state"])
    except (DamagedError, KeyError) as error:
        raise DataError(f"{quoted(path)} is damaged, or was not written by save_state.") from error


@contextmanager
def frozen_in(folder: Path) -> Iterator[None]:
    """Runs that begin meanwhile keep their frozen weights here, and have hard links to them."""
    token = _FROZEN_HOME.set(folder)
    try:
        yield
    finally:
        _FROZEN_HOME.reset(token)


def write_parts(
    folder: Path, state: State, earlier: tuple[State, Index] | None, parameters: Collection[str]
) -> Index:
    """Write what has changed since an `earlier` state of the same run, whose files are still there."""

    def write(home: Path | None = None, **nest: Any) -> str:
        content, digest = _encode(nest)
        name = f"round-{state.round:06}-{digest[:16]}.safetensors"
        if not (home and _linked(home / name, folder / name, content)):
            atomic.write(folder / name, content)
        return name

    weights, memory = _unchanged(state, *earlier) if earlier else ({}, {})
    for frozen in () if earlier else _frozen_batches(state.weights, parameters):
        weights |= dict.fromkeys(frozen, write(_FROZEN_HOME.get(), weights=frozen))
    changed = {name: array for name, array in state.weights.items() if name not in weights}
    main = write(weights=changed, server=state.server, aggregator=state.aggregator)
    held = {client_id for entry in memory.values() for client_id in entry["clients"]}
    for clients in _memory_batches(state, held):
        memory[write(memory=clients)] = {"of": len(clients), "clients": list(clients)}
    weights = {name: weights.get(name, main) for name in state.weights}
    return {"round": state.round, "server": main, "weights": weights, "memory": memory}


def read_parts(folder: Path, index: Index, held: Tree | None = None) -> State:
    """A weight that equals the one in `held` becomes that very array, so a backbone is not in memory twice."""

    def read(name: str) -> Nest:
        if (expected := PART.fullmatch(name)) is None:
            raise damaged(folder, fix="")
        nest, digest = _decode(folder / name)
        if not digest.startswith(expected[1]):
            raise damaged(folder / name, fix="")
        own = nest.get("weights", {})
        own |= {key: held[key] for key in own if held and key in held and _is_equal(own[key], held[key])}
        return nest

    def memories() -> Iterator[tuple[str, Nest]]:
        for name, entry in index["memory"].items():
            stored = read(name)["memory"]
            yield from ((client_id, stored[client_id]) for client_id in entry["clients"])

    files = {name: read(name) for name in dict.fromkeys([index["server"], *index["weights"].values()])}
    weights = {key: files[name]["weights"][key] for key, name in index["weights"].items()}
    main = files[index["server"]]
    return State(index["round"], weights, main["server"], main["aggregator"], Memory(memories()))


def _is_equal(one: Array, other: Array) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other)


def _frozen_batches(weights: Tree, parameters: Collection[str]) -> Iterator[Tree]:
    """A large backbone has files of its own, which are the same in every run. Writing one copies it twice."""
    left = {name: array for name, array in weights.items() if name not in parameters}
    # By shape, which keeps the backbone apart from frozen weights that each seed draws, as FFA-LoRA's.
    batches = dict[tuple[int, ...], Tree]()
    for name, array in left.items() if count_bytes(left) >= _LEAST_FROZEN_BYTES else ():
        if array.shape in batches and count_bytes(batches[array.shape]) + array.nbytes > _BYTES_A_FILE:
            yield batches.pop(array.shape)
        batches.setdefault(array.shape, {})[name] = array
    yield from batches.values()


def _linked(shared: Path, own: Path, content: bytes) -> bool:
    """False where the file system has no hard links."""
    with suppress(OSError):
        shared.parent.mkdir(exist_ok=True)
        if not (shared.is_file() and shared.read_bytes() == content):
            # Linked first, so that such a system is not left with a copy that nothing uses.
            atomic.write(own, content)
            shared.unlink(missing_ok=True)
            shared.hardlink_to(own)
        else:
            own.unlink(missing_ok=True)
            own.hardlink_to(shared)
            atomic.sync_names(own.parent)
        return True
    return False


def _unchanged(state: State, old: State, index: Index) -> tuple[dict[str, str], dict[str, Any]]:
    weights = {key: name for key, name in index["weights"].items() if state.weights[key] is old.weights[key]}
    memory = {}
    for name, entry in index["memory"].items():
        same = [
            client_id
            for client_id in entry["clients"]
            if client_id in state.memory and state.memory.stamp(client_id) == old.memory.stamp(client_id)
        ]
        # A file that is mostly out of date is let go, so that a state takes at most twice its size.
        if 2 * len(same) >= entry["of"]:
            memory[name] = entry | {"clients": same}
    return weights, memory


def _memory_batches(state: State, held: set[str]) -> Iterator[dict[str, Nest]]:
    """The other clients' memory, a little at a time, since all of it may not fit in RAM."""
    batch, size = dict[str, Nest](), 0
    # In order, so that a resumed run writes the same bytes.
    for client_id in sorted(set(state.memory) - held):
        batch[client_id] = state.memory[client_id]
        size += _size(batch[client_id])
        if size >= _BYTES_A_FILE:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _size(value: Any) -> int:
    """About how many bytes a nest takes in a file, names included."""
    if isinstance(value, Mapping):
        return sum(200 + _size(inner) for inner in value.values())
    return int(getattr(value, "nbytes", 0))


def _encode(nest: Nest) -> tuple[bytes, str]:
    """A file whose metadata has the nest's form and a checksum of its arrays; and a digest of both."""
    found: dict[str, Array] = {}
    contents = {"form": _form(nest, "", found), "arrays": arrays.checksum(found)}
    return arrays.encode(found, _ENTRY, encode_record(contents)), checksum(contents)


def _decode(path: Path) -> tuple[Nest, str]:
    found, text = arrays.read(path, _ENTRY)
    contents = decode_record(text, path)
    if contents["arrays"] != arrays.checksum(found):
        raise damaged(path, fix="")
    for array in found.values():
        array.flags.writeable = False
    return _filled(contents["form"], found), checksum(contents)


def _form(value: Any, path: str, found: dict[str, Array]) -> Any:
    """`value` as JSON. Its arrays go into `found`, each under its path in the nest."""
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _form(inner, f"{path}/{key}", found) for key, inner in value.items()}
    if hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biufcV":
        name = path[1:].encode("ascii", "backslashreplace").decode()
        while name in found:
            name += "+"
        found[name] = np.asarray(value, order="C")
        return ["scalar" if isinstance(value, np.generic) else "array", name]
    if isinstance(value, float):
        return ["float", repr(value)]
    if value is None or isinstance(value, int | str):
        return value
    kind = "dict with a key that is not text" if isinstance(value, dict) else type(value).__name__
    raise SettingError(
        f"The state cannot be saved: {quoted(path[1:])} is a {kind}. "
        "Keep state as numeric arrays, numbers, and dicts of them with text keys."
    )


def _filled(form: Any, found: dict[str, Array]) -> Any:
    match form:
        case dict():
            return {key: _filled(inner, found) for key, inner in form.items()}
        case ["array", name]:
            return found[name]
        case ["scalar", name]:
            return found[name][()]
        case ["float", text]:
            return float(text)
    return form
