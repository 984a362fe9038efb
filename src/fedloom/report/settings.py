"""The settings, from the runs' manifests and the experiment file."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fedloom.report import words
from fedloom.report.page import Section, Table
from fedloom.report.subject import Cell, Subject
from fedloom.runs.fingerprints import digest
from fedloom.runs.settings import LINE

_ARRAY = re.compile(r"(.*), ([0-9a-f]{6})[0-9a-f]{10}")
_FITTED = ("preprocess", "class_weight", "loss_weights", "target_scale")
"""A model's arguments that may hold statistics of the clients."""
_BY_CLIENT = {"batch_size", "epochs", "steps", "rate_scale", "clients", "weights"}
"""Arguments that may list clients, or give each a value, such as its size."""
_BY_CLIENT |= {"speed", "bandwidth", "available"}  # A clock's.
_HIDDEN = "not shown under privacy"


def settings(subject: Subject) -> Section:
    found = {cell: _settings(cell, subject.is_private) for cell in subject.cells if cell.records}
    if subject.study:
        for each in found.values():
            each["seed"] = ", ".join(map(str, subject.study.seeds))
    keys = dict.fromkeys(key for each in found.values() for key in each)
    shared, varied = [], []
    for key in keys:
        values = {cell: each.get(key, "the default") for cell, each in found.items()}
        if len(set(values.values())) == 1:
            shared.append([key, next(iter(values.values()))])
        else:
            varied += [[key, *pair] for pair in _by_least_name(subject, values).items()]
    tables = [
        Table(["Setting", "Where", "Value"], varied, "What varies", words=3),
        Table(["Setting", "Value"], shared, "What all runs share" if subject.study else "", words=2),
        Table(["Part", "Version or kind"], _environment(subject), "Software and hardware", 2, is_folded=True),
    ]
    text = "Whatever is not listed has its default. An Algorithm's defaults are those of FedAvg."
    if subject.study and len(subject.study.seeds) > 1:
        text += " Whatever follows from the data is shown for the first seed."
    return Section("Settings", text, tables=[table for table in tables if table.rows])


def _by_least_name(subject: Subject, values: Mapping[Cell, str]) -> dict[str, str]:
    """By arm or by condition alone, if that is all that the value depends on."""
    for part in "arm", "condition":
        short = {getattr(cell, part): value for cell, value in values.items()}
        if all(short[getattr(cell, part)] == value for cell, value in values.items()):
            return short
    return {", ".join(subject.names_of(cell).values()): value for cell, value in values.items()}


def _settings(cell: Cell, is_private: bool) -> dict[str, str]:
    record, found = cell.records[0], dict[str, Any]()
    if record.outcome and record.outcome.file:
        # The rest of the file is in the manifest.
        tables = record.outcome.file["tables"]
        found |= {name: tables[name] for name in ("data", "partition") if name in tables}
    if record.outcome and record.outcome.calibration:
        found["calibrate"] = record.outcome.calibration["settings"] or True
    if record.outcome and "threshold" in (ending := record.outcome.ending or {}):
        found["threshold"] = ending["threshold"]
    if record.training:
        own = dict(record.training.manifest["settings"])
        model = {name: value for name, value in own.pop("model").items() if name != "weights"}
        if is_private:
            model |= {name: _HIDDEN for name in _FITTED if name in model}
        found |= {f"model: {name}": value for name, value in model.items()} | own
        if (note := record.training.manifest.get("note")) is not None:
            found["note"] = note
        found.setdefault("seed", 0)
    return {name: _written(value) for name, value in (_without_ids(found) if is_private else found).items()}


def _without_ids(value: Any, *, in_objective: bool = False) -> Any:
    """An objective keeps its name and single values. A list in it may be of the clients' statistics."""
    if isinstance(value, list):
        return _HIDDEN if in_objective else list(map(_without_ids, value))
    if not isinstance(value, dict):
        return value
    if value.get("kind") == "fedloom.Standardize":
        return _HIDDEN
    return {
        key: _HIDDEN
        if key in _BY_CLIENT and _may_name_clients(each)
        else _without_ids(each, in_objective=in_objective or key == "objective")
        for key, each in value.items()
    }


def _may_name_clients(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and value.get("kind") != "fedloom.LogNormal")


def _written(value: Any) -> str:
    """Much as it would be written in Python. Digests are cut short, and still tell two things apart."""
    if isinstance(value, list):
        return f"[{', '.join(map(_written, value))}]"
    if isinstance(value, str):
        array = _ARRAY.fullmatch(value)
        return f"<{array[1]} #{array[2]}>" if array else json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict):
        return repr(float(f"{value:.6g}")) if isinstance(value, float) else str(value)
    parts = dict(value)
    kind = re.sub(r"^(fedloom|keras)\.", "", str(parts.pop("kind" if "kind" in parts else "type", "")))
    parts.pop("<code>", None)  # In folders of 0.1.
    if line := parts.pop(LINE, None):
        kind += f" at line {line}"  # Nothing else tells one lambda from another.
    inside = ", ".join(
        f"{key}="
        + (f"#{digest(each)[:6]}" if key == "weights" and isinstance(each, dict) else _written(each))
        for key, each in parts.items()
    )
    if not kind:
        return f"{{{inside}}}"
    return f"{kind}({inside})" if inside or kind[0].isupper() else kind


def _environment(subject: Subject) -> list[list[str]]:
    seen: dict[str, dict[str, None]] = {}
    for manifest in subject.manifests:
        for environment in manifest["environments"]:
            for name, value in environment.items():
                seen.setdefault(name, {})[str(value)] = None
    return [[name, words.listed(list(values))] for name, values in seen.items() if name != "from_round"]
