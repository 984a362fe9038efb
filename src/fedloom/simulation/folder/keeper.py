"""Holds a run's folder while the run goes: resumes from it, and decides when to save to it."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

from filelock import BaseFileLock

from fedloom.errors import DataError, FedloomError, SettingError, quoted, warn, whole_number
from fedloom.formats import ownership
from fedloom.simulation.folder import checkpoints, comparing, manifest
from fedloom.simulation.folder.checkpoints import Checkpoint
from fedloom.simulation.folder.history import HistoryFile
from fedloom.simulation.folder.manifest import Manifest
from fedloom.simulation.folder.sealing import DamageError
from fedloom.simulation.goal import Goal
from fedloom.simulation.position import Position

# A kill loses at most this wait and one more round: about 30 s, unless a single round is longer.
_SECONDS_BETWEEN_CHECKPOINTS = 15
_SECONDS_BETWEEN_LINES = 1
_TRAINING_TO_SAVING = 25


class Keeper:
    """A context manager. Nothing is written until `resume` has found that the folder is this run's."""

    def __init__(self, path: str | PathLike[str], every: int | None, note: Any) -> None:
        if not isinstance(path, str | PathLike) or path == "":
            raise SettingError(f"out must be the path of a folder, not {path!r}.")
        try:
            self._note = json.loads(json.dumps(note, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise SettingError(f"note must be made of JSON values: {error}.") from error
        self._folder = Path(path).expanduser().absolute()
        self._every = None if every is None else whole_number("checkpoint_every", every)
        self._lock: BaseFileLock | None = None
        self._history = HistoryFile(self._folder)
        self._saved: tuple[Position, Checkpoint] | None = None
        self._may_write = True
        self._checkpoint_due = self._lines_due = 0.0

    def __enter__(self) -> Self:
        with self._writing():
            manifest.read(self._folder)
            if (self._folder / manifest.LOCK).exists():
                self._acquire()
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def resume(
        self, first: Position, describe: Callable[[Manifest | None], Manifest], goal: Goal, rounds: int
    ) -> Position:
        """The furthest that the folder has come towards `rounds`. `describe` is given its manifest."""
        kept = manifest.read(self._folder)
        asked = describe(kept)
        if self._lock is None:
            # Locking makes a file, and a folder that is refused stays as it was.
            comparing.check_same_run(kept, asked, self._folder)
            self._acquire()
            kept = manifest.read(self._folder)
        comparing.check_same_run(kept, asked, self._folder)

        done = checkpoints.rounds_in(self._folder)
        last = self._last_round(done, goal, first.state.round, rounds)
        self._saved = checkpoints.first_intact(
            self._folder, [round for round in done if round <= last], lambda at: (at.position(), at)
        )
        position = first if self._saved is None else self._saved[0]
        will_train = position.state.round < last
        if kept is not None and self._saved is not None:
            comparing.warn_of_changes(kept, asked, self._folder, will_train)
        if done and done[0] > last:
            self._may_write = False
            if will_train:
                message = (
                    f"{quoted(self._folder)} has gone on to round {done[0]} and has no checkpoint of round {last}. "
                    f"It is left as it is, and the rounds after {position.state.round} are trained again."
                )
                warn(message)
            return position

        with self._writing():
            checkpoints.set_aside(self._folder, -1 if self._saved is None else position.state.round)
            self._write_manifest(kept, asked, position.state.round if will_train else None)
        self.save(position)
        return position

    def passed(self, position: Position) -> None:
        """Called after each round."""
        now = time.monotonic()
        if now >= self._checkpoint_due if self._every is None else position.state.round % self._every == 0:
            self.save(position)
        elif self._may_write and now >= self._lines_due:
            with self._writing():
                self._history.write(position)
            self._lines_due = now + _SECONDS_BETWEEN_LINES

    def save(self, position: Position) -> None:
        if not self._may_write:
            return
        began = time.monotonic()
        with self._writing():
            checksum = self._history.write(position, durably=True)
            if self._saved is None or self._saved[0] is not position:
                self._saved = position, checkpoints.write(self._folder, position, checksum, self._saved)
            checkpoints.sweep(self._folder)
        now = time.monotonic()
        self._checkpoint_due = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_TO_SAVING * (now - began))

    def rescue(self, position: Position, cause: BaseException) -> None:
        """Save what is done when Ctrl-C or an error ends the run, and say so beneath its traceback."""
        if self._may_write:
            try:
                self.save(position)
            except FedloomError as error:
                cause.add_note(str(error))
            else:
                cause.add_note(f"Round {position.state.round} is saved in {quoted(self._folder)}.")

    def _last_round(self, done: list[int], goal: Goal, start: int, rounds: int) -> int:
        """Where this call ends. Early stopping may put that among the rounds that are done."""
        for round in done if goal.patience is not None else ():
            with suppress(DamageError):
                return goal.last_round(Checkpoint.read(self._folder, round).records(), start, rounds)
        return rounds

    def _write_manifest(self, kept: Manifest | None, asked: Manifest, training_from: int | None) -> None:
        environment = asked.pop("environment")
        if kept is None or self._saved is None:
            new: Manifest = asked | {"environments": [], "note": kept and kept.get("note")}
        else:
            new = dict(kept)
        used = new["environments"]
        if not used or (training_from is not None and comparing.changes(used[-1], environment)):
            new["environments"] = [*used, {"from_round": training_from or 0} | environment]
        if self._note is not None:
            new["note"] = self._note
        if new != kept:
            manifest.write(self._folder, new)

    def _acquire(self) -> None:
        with self._writing():
            self._lock = ownership.lock(self._folder, manifest.LOCK, "run")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._may_write, mend = False, "Choose a folder that you can write to, with room in it."
            if self._saved is not None:
                checkpoints.sweep(self._folder)
                mend = f"Round {self._saved[0].state.round} is safe there. Mend that, and run again to go on."
            raise DataError(f"Cannot write to {quoted(self._folder)}: {error.strerror}. {mend}") from error
