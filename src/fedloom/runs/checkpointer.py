"""Holds a run's folder while the run goes: resumes from it, and decides when to save to it."""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self

from fedloom.errors import DataError, FedloomError, SettingError, quoted, warn, whole_number
from fedloom.runs import checkpoints, comparing, manifest
from fedloom.runs.behaviour import Behaviour, Describe
from fedloom.runs.checkpoints import Checkpoint
from fedloom.runs.folder import SECRETS, read_secrets
from fedloom.runs.history import Goal, HistoryFile, Position, Run
from fedloom.runs.manifest import Manifest
from fedloom.storage import atomic, locks
from fedloom.storage.versioned import DamagedError, encode_record, write_document
from fedloom.training.state import State
from fedloom.training.trainer import Trainer

# A kill loses at most this wait and one more round: about 30 s, unless a single round is longer.
_SECONDS_BETWEEN_CHECKPOINTS = 15
_SECONDS_BETWEEN_LINES = 1
_TRAINING_TO_SAVING = 25


class WriteError(DataError):
    """The folder cannot be written to. If rounds were under way, `run` has those that were finished."""

    run: Run | None = None


class Checkpointer:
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
        self._lock: ExitStack | None = None
        self._history = HistoryFile(self._folder)
        self._saved: tuple[Position, Checkpoint] | None = None
        self._behaviour: Behaviour
        self._parameters: tuple[str, ...] = ()
        self._may_write = True
        self._checkpoint_due = self._lines_due = 0.0

    def __enter__(self) -> Self:
        with self._writing():
            manifest.read(self._folder)
            if (self._folder / manifest.LOCK).exists():
                self._acquire()
        return self

    def __exit__(self, *error: object) -> None:
        if self._may_write and self._saved:
            checkpoints.release_room(self._folder)
        if self._lock:
            self._lock.close()

    def resume(
        self, given: Trainer, first: State, describe: Describe, goal: Goal, rounds: int
    ) -> tuple[Trainer, Position]:
        """The trainer to go on with, and the furthest that the folder has come towards `rounds`."""
        folder, self._parameters = self._folder, given.binding.engine.parameters
        kept, done = manifest.read(folder), checkpoints.rounds_in(folder)
        trainer = self._with_secrets(given, has_trained=bool(done) and done[0] > first.round)
        self._behaviour = Behaviour(folder, trainer, first, describe, kept, done)
        self._behaviour.check()
        if self._lock is None:
            # Only now, since locking makes a file, and a folder that is refused stays as it was.
            self._acquire()
            if (kept, done) != (manifest.read(folder), checkpoints.rounds_in(folder)):
                return self.resume(given, first, describe, goal, rounds)

        last, asked = self._last_round(done, goal, first.round, rounds), self._behaviour.asked
        self._saved = next(
            checkpoints.intact(folder, lambda at: (at.position(first.weights), at), last), None
        )
        position = self._saved[0] if self._saved else Position(first)
        trainer.check_budget(position.state, last)
        round, will_train = position.state.round, position.state.round < last
        if kept and self._saved:
            comparing.warn_of_changes(folder, kept, asked, will_train=will_train)
        if done and done[0] > last:
            self._may_write = False
            if will_train:
                warn(
                    f"{quoted(folder)} has gone on to round {done[0]} and has no checkpoint of round {last}. "
                    f"It is left as it is, and the rounds after {round} are trained again."
                )
            return trainer, position

        with self._writing():
            checkpoints.set_aside(folder, round if self._saved else -1)
            self._update_manifest(kept, asked, round if will_train else None)
            if trainer.secrets and will_train:
                atomic.write(
                    folder / SECRETS, encode_record(trainer.secrets.to_json()).encode(), private=True
                )
        trainer = self._behaviour.record_from(round if self._saved else None)
        self.save(position, is_last=not will_train)
        return trainer, position

    def after_training(self, position: Position) -> None:
        if self._may_write:
            self._behaviour.finish_round(position.state.round - 1)

    def after_callbacks(self, position: Position) -> None:
        now = time.monotonic()
        if now >= self._checkpoint_due if self._every is None else position.state.round % self._every == 0:
            self.save(position, is_last=position.ending is not None)
        elif self._may_write and now >= self._lines_due:
            with self._writing(position):
                self._history.write(position)
            self._lines_due = now + _SECONDS_BETWEEN_LINES

    def after_error(self, position: Position, cause: BaseException) -> None:
        """Save what is done when Ctrl-C or an error ends the run, and say so beneath its traceback."""
        if isinstance(cause, WriteError):
            cause.run = position.as_run()
        elif self._may_write:
            try:
                self.save(position)
                cause.add_note(f"Round {position.state.round} is saved in {quoted(self._folder)}.")
            except FedloomError as error:
                cause.add_note(str(error))

    def save(self, position: Position, *, is_last: bool = True) -> None:
        if not self._may_write:
            return
        began = time.monotonic()
        if is_last:
            checkpoints.release_room(self._folder)
        with self._writing(position):
            self._write_checkpoint(position)
        if not is_last and self._saved:
            checkpoints.reserve_room(self._saved[1])
        now = time.monotonic()
        self._checkpoint_due = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_TO_SAVING * (now - began))

    def _acquire(self) -> None:
        self._lock = ExitStack()
        self._lock.enter_context(locks.locked(self._folder / manifest.LOCK, "run"))

    def _with_secrets(self, trainer: Trainer, *, has_trained: bool) -> Trainer:
        """With the folder's, or new ones."""
        if (own := read_secrets(self._folder)) is not None:
            return trainer.with_secrets(own)
        if has_trained and not trainer.needs_secrets:
            return trainer.with_secrets(None)
        return trainer.renewed()

    def _last_round(self, done: list[int], goal: Goal, start: int, rounds: int) -> int:
        """Where this call ends. Early stopping may put that among the rounds that are done."""
        for round in done if goal.patience is not None else ():
            with suppress(DamagedError):
                return goal.last_round(Checkpoint.read(self._folder, round).records(), start, rounds)
        return rounds

    def _update_manifest(self, kept: Manifest | None, asked: Manifest, training_from: int | None) -> None:
        if kept and self._saved:
            new = dict(kept)
        else:
            new = {
                "settings": asked["settings"],
                "data": self._behaviour.public_data(),
                "start": asked["start"],
            }
            new |= {"environments": [], "note": kept and kept.get("note")}
        used, environment = new["environments"], asked["environment"]
        if not used or (training_from is not None and comparing.changes(used[-1], environment)):
            new["environments"] = [*used, {"from_round": training_from or 0} | environment]
        if self._note is not None:
            new["note"] = self._note
        if new != kept:
            write_document(self._folder / manifest.NAME, "run", new, indent=1)

    def _write_checkpoint(self, position: Position) -> None:
        checksum, state = self._history.write(position, durably=True), position.state
        if not self._saved or self._saved[0].state.round < state.round:
            self._behaviour.add_line(self._saved[0].state.round if self._saved else state.round, state)
        if not self._saved or self._saved[0] is not position:
            written = checkpoints.write(self._folder, position, checksum, self._saved, self._parameters)
            self._saved = position, written
        checkpoints.prune(self._folder)

    @contextmanager
    def _writing(self, position: Position | None = None) -> Iterator[None]:
        """A write that fails ends the run, after a try at saving `position` in the room that was held back."""
        try:
            yield
        except OSError as error:
            self._may_write, fix = False, "Choose a folder that you can write to, with room in it."
            if self._saved:
                checkpoints.release_room(self._folder)
                with suppress(OSError):
                    checkpoints.prune(self._folder)
                    self._write_checkpoint(position or self._saved[0])
                checkpoints.prune(self._folder)
                saved = self._saved[0].state.round
                fix = f"Round {saved} is safe there. Fix that, and run again to go on."
                if position and position.state.round > saved:
                    fix += f" This error's `run` has the state and history of round {position.state.round}."
            raise WriteError(f"Cannot write to {quoted(self._folder)}: {error.strerror}. {fix}") from error
