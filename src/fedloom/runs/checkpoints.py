"""Checkpoints: JSON files, each of which names a round's arrays and vouches for the history up to it."""

import hashlib
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fedloom.errors import warn
from fedloom.runs import history, states
from fedloom.runs.history import Ending, Position, Record
from fedloom.storage import atomic
from fedloom.storage.versioned import DamagedError, damaged, encode_record, read_bytes, read_record
from fedloom.training.state import State
from fedloom.trees import Tree

_FOLDER, _SET_ASIDE, _RESERVE = "checkpoints", "damaged", ".reserve"
_NAME = re.compile(r"round-(\d+)\.json")
_KEPT = 3
_LEAST_RESERVE, _MOST_RESERVE, _BLOCK = 2**17, 2**30, 2**20

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """The run's."""
    contents: dict[str, Any]

    @classmethod
    def read(cls, folder: Path, round: int) -> "Checkpoint":
        return cls(folder, read_record(_path(folder, round)))

    def records(self) -> list[Record]:
        """The history without the ending. Lines after this round's, whole or not, are passed over."""
        said, path = self.contents["history"], self.folder / history.NAME
        if said is None:
            return []
        lines = read_bytes(path).splitlines()[: said["lines"]] if said["lines"] else []
        if hashlib.sha256(b"".join(line + b"\n" for line in lines)).hexdigest() != said["sha256"]:
            raise damaged(path, fix="")
        return [history.decode(line) for line in (*lines, said["last"])]

    def ending(self) -> Ending | None:
        said = self.contents["ending"]
        return None if said is None else Ending(history.decode(said["metrics"]), said["is_best"])

    def state(self, which: str = "state", held: Tree | None = None) -> State:
        return states.read_parts(self.folder / _FOLDER, self.contents[which], held)

    def position(self, held: Tree) -> Position:
        records, state, best = self.records(), self.state(held=held), None
        if self.contents["best"] is not None:
            best = state if self.contents["best"]["round"] == state.round else self.state("best", held)
        return Position(state, records, len(records), best, self.ending())

    def indexes(self) -> dict[int, states.Index]:
        """By round."""
        return {index["round"]: index for index in (self.contents["best"], self.contents["state"]) if index}


def rounds_in(folder: Path) -> list[int]:
    """The rounds that have a checkpoint, latest first."""
    found = (_NAME.fullmatch(path.name) for path in (folder / _FOLDER).glob("*.json"))
    return sorted((int(match[1]) for match in found if match), reverse=True)


def intact(folder: Path, read: Callable[[Checkpoint], T], until: int | None = None) -> Iterator[T]:
    """What `read` makes of each checkpoint that is not damaged, latest first."""
    for round in (round for round in rounds_in(folder) if until is None or round <= until):
        try:
            yield read(Checkpoint.read(folder, round))
        except DamagedError as error:
            warn(f"{error} The checkpoint of round {round} is passed over for what came before it.")


def weights_at(folder: Path, round: int, held: Tree) -> Tree | None:
    """None unless that round has a checkpoint whose weights are intact."""
    with suppress(DamagedError):
        index = Checkpoint.read(folder, round).contents["state"]
        return states.read_parts(folder / _FOLDER, index | {"memory": {}}, held).weights
    return None


def write(
    folder: Path,
    position: Position,
    history_checksum: str,
    earlier: tuple[Position, Checkpoint] | None,
    parameters: Collection[str],
) -> Checkpoint:
    """Write the arrays that `earlier`, the latest checkpoint, lacks; and then the file that makes them count."""
    indexes = earlier[1].indexes() if earlier else {}
    latest = earlier and (earlier[0].state, earlier[1].contents["state"])
    (folder / _FOLDER).mkdir(exist_ok=True)
    for state in filter(None, (position.best, position.state)):
        if state.round not in indexes:
            indexes[state.round] = states.write_parts(folder / _FOLDER, state, latest, parameters)
            latest = state, indexes[state.round]

    best, ending, lines = position.best, position.ending, None
    if position.count:
        last = history.encode(position.record_of(position.state))
        lines = {"lines": position.count - 1, "sha256": history_checksum, "last": last}
    contents = {
        "state": indexes[position.state.round],
        "best": best and indexes[best.round],
        "history": lines,
        "ending": ending and {"metrics": history.encode(ending.metrics), "is_best": ending.is_best},
    }
    atomic.write(_path(folder, position.state.round), encode_record(contents).encode())
    return Checkpoint(folder, contents)


def prune(folder: Path) -> None:
    """Remove our files that neither the first checkpoint nor the last few need."""
    rounds = rounds_in(folder)
    for path in _unneeded(folder, rounds[:_KEPT] + rounds[_KEPT:][-1:]):
        with suppress(OSError):  # Windows keeps a file that a reader has open. It goes the next time.
            path.unlink()


def set_aside(folder: Path, after: int) -> None:
    """Move later checkpoints out of the way. They are damaged, but someone may yet want what is in them."""
    rounds, aside = rounds_in(folder), folder / _SET_ASIDE
    if rounds and rounds[0] > after:
        aside.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copyfile(folder / history.NAME, aside / f"round-{rounds[0]:06}-{history.NAME}")
        for path in _unneeded(folder, [round for round in rounds if round <= after]):
            atomic.replace(path, aside / path.name)


def reserve_room(latest: Checkpoint) -> None:
    """Hold room for twice what this checkpoint wrote, so that a full disk costs no finished round."""
    folder, index = latest.folder, latest.contents["state"]
    frozen = set(index["weights"].values()) - {index["server"]}
    paths = (folder / _FOLDER).glob(f"round-{index['round']:06}[-.]*")
    written = sum(path.stat().st_size for path in paths if path.name not in frozen)
    size = min(_LEAST_RESERVE + 2 * written, _MOST_RESERVE)
    with suppress(OSError), (folder / _RESERVE).open("ab", buffering=0) as file:
        held = file.tell()
        try:
            while file.tell() < size:
                file.write(bytes(min(_BLOCK, size - file.tell())))
        except OSError:
            file.truncate(held)  # The run may need the rest.


def release_room(folder: Path) -> None:
    with suppress(OSError):
        (folder / _RESERVE).unlink()


def _unneeded(folder: Path, kept: list[int]) -> list[Path]:
    needed: set[str] = set()
    for round in kept:
        with suppress(DamagedError):
            for index in Checkpoint.read(folder, round).indexes().values():
                needed |= {
                    _path(folder, round).name,
                    index["server"],
                    *index["weights"].values(),
                    *index["memory"],
                }
    # A checkpoint goes before its arrays, or a kill between the two would look like damage.
    ours = [_path(folder, round) for round in rounds_in(folder)]
    ours += [path for path in (folder / _FOLDER).glob("*") if states.PART.fullmatch(path.name)]
    ours += [path for place in (folder, folder / _FOLDER) for path in place.glob(f".*{atomic.UNFINISHED}")]
    return [path for path in ours if path.name not in needed]


def _path(folder: Path, round: int) -> Path:
    return folder / _FOLDER / f"round-{round:06}.json"
