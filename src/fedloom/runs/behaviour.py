"""A run's record of what its program did, and the check that a resumed program does the same."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from fedloom.data.examples import Examples
from fedloom.errors import quoted, warn
from fedloom.runs import checkpoints, comparing, settings
from fedloom.runs.comparing import Difference
from fedloom.runs.fingerprints import digest, spread
from fedloom.runs.manifest import Manifest
from fedloom.runs.probes import Probes
from fedloom.runs.program import Probe
from fedloom.storage.versioned import DamagedError, decode_record, encode_record, read_bytes
from fedloom.training.state import State
from fedloom.training.trainer import Trainer
from fedloom.trees import Tree

NAME = "behaviour.jsonl"
Describe: TypeAlias = Callable[[Trainer, dict[str, Any]], Manifest]
"""From a trainer and the folder's fingerprints so far to the manifest that the program would have."""

Line: TypeAlias = dict[str, Any]
"""Covers the rounds `from` one checkpoint `to` the next. docs/formats.md has its keys; `end` is where it ends."""

_REPLAYED_LINES = 32


class Behaviour:
    """`kept` is the folder's manifest, and `done` the rounds that have a checkpoint, latest first.

    Attributes:
        asked: The manifest that this program would have.
    """

    def __init__(
        self,
        folder: Path,
        trainer: Trainer,
        first: State,
        describe: Describe,
        kept: Manifest | None,
        done: list[int],
    ) -> None:
        self._folder, self._trainer, self._first, self._done = folder, trainer, first, done
        self._lines = _read(folder / NAME, done[0]) if done else []
        if kept and self._lines:
            kept = kept | {"data": self._lines[0].get("data", kept["data"])}
        self._kept, self.asked = kept, describe(trainer, kept["data"] if kept else {})
        self._is_private = trainer.is_private
        self._declared = settings.of_trainer(trainer)
        self._probes = Probes(trainer, self.asked["settings"], self.asked["data"]["clients"]["clients_read"])
        self._clients = self._probes.clients
        self._is_same_start = not kept or kept["start"].get("weights") == self.asked["start"]["weights"]
        self._start = first.weights if self._is_same_start else self._weights_at(first.round)
        """The weights that the folder's run began from, unless its first checkpoint is damaged."""
        self._recorded: set[str] = set()
        self._trained: dict[str, str] = {}
        self._training: dict[str, str] = {}

    def check(self) -> None:
        """Refuse the folder of another run."""
        if self._kept is None:
            return
        found = self._differences(self._kept)
        if not found and not self._is_same_start and self._done:
            found = comparing.of_weights(self._kept, self.asked, self._start, self._first.weights)
        if found:
            raise comparing.refusal(found, self._folder)
        path, starts = self._folder / NAME, [line["from"] for line in self._lines[1:]] + self._done[:1]
        if path.exists() and starts != [line["to"] for line in self._lines]:
            warn(f"{quoted(path)} is damaged, so an edit to the program may go unnoticed.")

    def public_data(self) -> dict[str, Any]:
        """The fingerprints for the manifest. A private run's digests are in the first line, for its owner."""
        return {
            name: {
                k: v for k, v in part.items() if not self._is_private or k in ("count", "columns", "classes")
            }
            for name, part in self.asked["data"].items()
        }

    def record_from(self, round: int | None) -> Trainer:
        """Forget the later rounds, or with None all. Gives the trainer, noting the rows that it trains on."""
        self._lines = [line for line in self._lines if round is not None and line["to"] <= round]
        self._recorded = {client_id for line in self._lines for client_id in line["rows"]}
        self._start = self._first.weights if round is None else self._start
        trainer = self._trainer = self._trainer.with_secrets(self._trainer.secrets)
        # Digests of the clients that are trained on would give away secret cohorts. All have a fingerprint then.
        if self.asked["data"]["clients"]["clients_read"] < len(self._clients) and trainer.secrets is None:
            trainer.loader = replace(trainer.loader, watch=self._note_rows)
        return trainer

    def finish_round(self, round: int) -> None:
        """Rows count only now, so that a client which broke a round can be fixed."""
        if self._trainer.loader.watch and self._trainer.cluster:  # Its workers read their own clients.
            with self._probes.program.undisturbed():
                present = self._probes.present(round)
            for client_id in present.keys() - self._recorded:
                self._note_rows(client_id, self._clients.peek(client_id))
        self._recorded.update(self._training)
        self._trained |= self._training
        self._training = {}

    def add_line(self, since: int, state: State) -> None:
        """For a checkpoint of `state`. The one before it was of round `since`."""
        last = self._lines[-1] if self._lines else {"to": since, "end": 0}
        if self._lines and last["to"] == state.round:
            return
        line = {"from": last["to"], "to": state.round, "rows": dict(sorted(self._trained.items()))}
        line |= self._probed(range(last["to"], state.round), state)
        if self._is_private and not self._lines:
            line["data"] = self.asked["data"]
        text, flags = f"{encode_record(line)}\n".encode(), os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        with os.fdopen(
            os.open(self._folder / NAME, flags, 0o600 if self._is_private else 0o666), "r+b"
        ) as file:
            file.seek(last["end"])
            file.write(text)
            file.truncate()
            os.fsync(file.fileno())
        self._lines.append({"to": state.round, "end": last["end"] + len(text)})
        self._trained = {}

    def _weights_at(self, round: int) -> Tree | None:
        return checkpoints.weights_at(self._folder, round, self._first.weights)

    def _note_rows(self, client_id: str, rows: Examples) -> None:
        if client_id not in self._recorded:
            self._training[client_id] = digest(rows)

    def _probed(self, rounds: range, state: State) -> Line:
        """What has changed by itself during the run, as a counter does, cannot be held against a later one."""
        probes, results, varying = self._probes, {}, []
        if has_changed := probes.program.has_changed():
            now = settings.of_trainer(self._trainer)
            varying = [each.path for each in comparing.differences(self._declared, now)]
        groups = (
            probes.of_schedules(rounds),
            probes.of_model(state.weights),
            probes.of_rounds(rounds, self._start),
        )
        for probe in chain(*map(_possible, groups)):
            results[probe.name] = probes.program.record(probe)
            if has_changed and probes.program.varies(probe, results[probe.name]):
                varying.append(probe.name)
        return {"probes": results, "varying": varying}

    def _differences(self, kept: Manifest) -> list[Difference]:
        """Other names are no difference, if every probe could tell that they do the same."""
        varying = [name for line in self._lines for name in line["varying"]]
        found = comparing.of_manifests(kept, self.asked, varying)
        if not all(each.is_rename for each in found):
            return found
        if changed := list(islice(self._changed_rows(), 9)):
            return changed
        has_told = bool(self._lines) and not varying and not self._probes.unprobed
        for line, probes in self._replays():
            used = [each for each in kept["environments"] if each["from_round"] <= line["from"] < line["to"]]
            there: dict[str, Any] = used[-1] if used else next(iter(kept["environments"]), {})
            changes = set(comparing.changes(there, self.asked["environment"]))
            for probe in _possible(probes):
                recorded = None if probe.name in varying else line["probes"].get(probe.name)
                verdict = self._probes.program.compare(probe, recorded, changes)
                if isinstance(verdict, str):
                    return [*found, Difference(probe.name, verdict)]
                has_told &= verdict
        return [] if has_told else found

    def _changed_rows(self) -> Iterator[Difference]:
        for line in self._lines:
            for client_id, there in line["rows"].items():
                # A client that is never the same twice has no digest to go by.
                if there != digest(self._clients.peek(client_id)) == digest(self._clients.peek(client_id)):
                    yield Difference(f"client {quoted(client_id)}", "it was trained on other rows there")

    def _replays(self) -> Iterator[tuple[Line, Iterator[Probe]]]:
        """The schedules of every line, and the costly probes of some, so that a long run resumes soon."""
        lines = self._lines
        for line in lines:
            yield line, self._probes.of_schedules(range(line["from"], line["to"]))
        for line in lines[:1] + lines[1:][-1:]:
            is_first = line["to"] == self._first.round
            if (weights := self._start if is_first else self._weights_at(line["to"])) is not None:
                yield line, self._probes.of_model(weights)
        for line in (lines[-1 - at] for at in islice(spread(len(lines)), _REPLAYED_LINES)):
            yield line, self._probes.of_rounds(range(line["from"], line["to"]), self._start)


def _read(path: Path, last: int) -> list[Line]:
    """The lines up to that of round `last`. After a kill, more may follow."""
    lines, end = list[Line](), 0
    for text in read_bytes(path).splitlines(keepends=True) if path.exists() else ():
        if lines and lines[-1]["to"] == last:
            break
        end += len(text)
        with suppress(DamagedError):
            if (line := decode_record(text, path))["to"] <= last and text.endswith(b"\n"):
                lines.append(line | {"end": end})
    return lines


def _possible(probes: Iterator[Probe]) -> Iterator[Probe]:
    """Those whose inputs can be made."""
    with suppress(Exception):
        yield from probes
