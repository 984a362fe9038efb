"""Whether a folder holds the run that is asked for, and if not, how the two differ."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.errors import SettingError, quoted, warn
from fedloom.simulation.folder import code
from fedloom.simulation.folder.manifest import Manifest

_SHOWN = 8
_ABSENT = object()


def check_same_run(kept: Manifest | None, asked: Manifest, folder: Path) -> None:
    if kept is None:
        return
    found = [line for part in ("settings", "data") for line in _differences(kept[part], asked[part], "")]
    # Under other libraries, the same function and seed may give other weights.
    if not found and asked["start"]["repeatable"] and not _environment_changes(kept, asked):
        found += _differences(kept["start"].get("weights"), asked["start"]["weights"], "the starting weights")
    if found:
        more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        listed = "".join(f"\n  {line}" for line in found[:_SHOWN] + more)
        raise SettingError(
            f"{quoted(folder)} holds another run, and was left as it was:{listed}\n"
            "To go on with that run, use its settings and data. For a new one, choose another folder."
        )


def warn_of_changes(kept: Manifest, asked: Manifest, folder: Path, will_train: bool) -> None:
    if kept["start"].get("weights") != asked["start"]["weights"]:
        message = (
            f"The run in {quoted(folder)} began from other weights than the model has now, and goes on from its "
            "own. That is right if the network just drew new random weights; if not, choose another folder."
        )
        warn(message)
    if edited := code.edited(kept["settings"], asked["settings"]):
        message = (
            f"{', '.join(map(quoted, edited))} has changed since the run in {quoted(folder)} began, and the rounds "
            "that are done are kept. If the change bears on the result, choose another folder."
        )
        warn(message)
    if will_train and (found := _environment_changes(kept, asked)):
        message = (
            f"The run in {quoted(folder)} goes on with {'; '.join(found)}. "
            "It may differ from an uninterrupted run in its last digits."
        )
        warn(message)


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Between two environments. A library that only one of them had loaded is no change."""
    return [
        f"{name} {_shown(value)} in place of {_shown(before[name])}"
        for name, value in now.items()
        if before.get(name, value) != value
    ]


def _environment_changes(kept: Manifest, asked: Manifest) -> list[str]:
    return [line for before in kept["environments"][-1:] for line in changes(before, asked["environment"])]


def _differences(kept: Any, asked: Any, path: str) -> Iterator[str]:
    if isinstance(kept, dict) and isinstance(asked, dict) and kept.get("kind") == asked.get("kind"):
        for key in (key for key in kept | asked if key != code.KEY):
            name = key if key.isidentifier() else quoted(key)
            yield from _differences(
                kept.get(key, _ABSENT), asked.get(key, _ABSENT), f"{path}.{name}".lstrip(".")
            )
    elif isinstance(kept, list) and isinstance(asked, list) and len(kept) == len(asked):
        for index, pair in enumerate(zip(kept, asked, strict=True)):
            yield from _differences(*pair, f"{path}[{index}]")
    # The type counts: as a count of rows, 1 is one row and 1.0 is as many as the client has.
    elif kept != asked or type(kept) is not type(asked):
        yield f"{path}: {_shown(kept)} there, {_shown(asked)} now"


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "not set"
    if isinstance(value, list):
        text = f"[{', '.join(map(_shown, value))}]"
    elif isinstance(value, dict) and "kind" in value:
        text = quoted(value["kind"])[1:-1]
    else:
        text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:97]}..."
