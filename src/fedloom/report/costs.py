"""What the runs took: steps, rows, bytes and privacy."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from rich import filesize

from fedloom.report import words
from fedloom.report.page import Section, Table
from fedloom.report.subject import Record, Subject

_COUNTS = {
    "Client updates": "clients",
    "Local steps": "steps",
    "Rows processed": "processed",
    "Synthetic rows": "synthetic",
}
_BYTES = {"Uploaded": "bytes_up", "Downloaded": "bytes_down"}
_PRIVACY = {
    "": ("Epsilon", "Delta"),
    "row_": ("Row epsilon", "Row delta"),
    "generator_": ("Generator's epsilon", "Generator's delta"),
}
_NOTES = {
    "Synthetic rows": "Synthetic rows are among those processed.",
    "Uploaded": "Bytes are over all clients, after compression, with any generator's training and any calibration.",
    "Generator's bytes": "A generator's bytes are up and down together.",
}


def costs(subject: Subject) -> Section | None:
    found = [
        (cell, _costs(records, subject.is_private))
        for cell in subject.cells
        if (records := [record for record in cell.records if record.history])
    ]
    if not found:
        return None
    columns = list(dict.fromkeys(name for _, each in found for name in each))
    rows = [
        [*subject.names_of(cell).values(), *(each.get(name, words.MISSING) for name in columns)]
        for cell, each in found
    ]
    names = list(subject.names_of(subject.cells[0]))
    is_mean = any(len(cell.records) > 1 for cell in subject.cells)
    text = [f"Totals for one run{', averaged over the seeds' * is_mean}."]
    text += [note for name, note in _NOTES.items() if name in columns]
    if is_mean and {"Epsilon", "Row epsilon"} & {*columns}:
        text.append("Epsilon is the largest that any of them spent.")
    if any({"Epsilon", "Generator's epsilon"} <= each.keys() for _, each in found):
        text.append(
            "A run's epsilon includes its generator's, so an unprotected generator leaves it unbounded."
        )
    if any("Generator's delta" in each and "Epsilon" not in each for _, each in found):
        text.append(
            "A generator's epsilon alone does not cover the model, which also trains on the real rows."
        )
    if any(value.endswith("(simulated)") for _, each in found for value in each.values()):
        text.append("A simulated epsilon protects nobody: its noise came from a seed, and can be subtracted.")
    return Section("Costs", " ".join(text), tables=[Table([*names, *columns], rows, words=len(names))])


def _costs(records: list[Record], is_private: bool) -> dict[str, str]:
    def mean(key: str) -> float:
        return statistics.fmean(sum(record.curve(key).values()) for record in records)

    def once(*keys: str) -> float:
        """What was sent outside the rounds."""
        stored = [record.outcome.costs if record.outcome else {} for record in records]
        return statistics.fmean(sum(each[key] for key in each if key.endswith(keys)) for each in stored)

    found = {"Rounds": words.span([len(record.history) for record in records])}
    if all("time" in record.history[-1] for record in records):
        found["Simulated seconds"] = (
            f"{statistics.fmean(record.history[-1]['time'] for record in records):,.6g}"
        )
    # These counts tell the sizes of clients and cohorts.
    if not is_private:
        found |= {name: f"{mean(key):,.0f}" for name, key in _COUNTS.items()}
        for name, key in _BYTES.items():
            if all(key in record.history[0] for record in records):
                found[name] = filesize.decimal(round(mean(key) + once(f"_{key}")))
    # A protected generator's bytes follow from the settings alone.
    may_show = not is_private or all(record.spent("generator_").get("epsilon") for record in records)
    if may_show and (sent := once("generator_bytes_up", "generator_bytes_down")):
        found["Generator's bytes"] = filesize.decimal(round(sent))
    return found | privacy_spent(records)


def privacy_spent(records: list[Record]) -> dict[str, str]:
    found = {}
    for prefix, (epsilon, delta) in _PRIVACY.items():
        if spent := [each for record in records if (each := record.spent(prefix))]:
            found[epsilon] = epsilon_words(spent)
            if deltas := [each["delta"] for each in spent if each["epsilon"] and each["delta"]]:
                found[delta] = f"{max(deltas):g}"
    return found


def epsilon_words(spent: Sequence[dict[str, Any]]) -> str:
    """The largest epsilon, where None is infinite. With no word on its noise, that came from the seed."""
    if (most := max(math.inf if each["epsilon"] is None else each["epsilon"] for each in spent)) == math.inf:
        return "unbounded"
    return f"{most:.4g}" + " (simulated)" * any(each["guarantee"] != "real" for each in spent)
