"""How a table or an image folder became columns, so that `like=` can read more of them in the same way."""

from collections.abc import Mapping
from copy import deepcopy
from typing import TypeVar

import numpy as np

from fedloom.data import fills
from fedloom.data.federation import Federation
from fedloom.data.fills import Encoding
from fedloom.errors import DataError, SettingError, quoted
from fedloom.storage.versioned import check_version

_Data = TypeVar("_Data")

NEWEST = 2
"""The version of an encoding that has dates, ids for embeddings or several labels."""
_READERS = {"table": "from_table", "images": "from_image_folder"}
_KEYS = {
    "table": ("label", "classes", "features", "fills_by_mean", "names", "has_header"),
    "images": ("classes", "form"),
}


def encoding_of(like: object, kind: str) -> Encoding | None:
    """The encoding of the user's `like=`, which is a federation or that encoding itself."""
    if like is None:
        return None
    encoding = like.encoding if isinstance(like, Federation) else like
    if not isinstance(encoding, Mapping) or str(encoding.get("kind")) != kind:
        raise SettingError(
            f"like must be a federation that {_READERS[kind]} made, a view or saved copy of one, or its "
            ".encoding. Open a saved federation with fl.load first."
        )
    check_version(encoding.get("version", 1), "The encoding in like=", NEWEST)
    if missing := [key for key in _KEYS[kind] if key not in encoding]:
        raise DataError(f"The encoding in like= has no {quoted(missing[0])}. Save it again, whole.")
    return deepcopy(dict(encoding))


def check_read_alike(data: object, training: Federation | None) -> None:
    """Refuse rows in which the same numbers stand for other things than in the training clients'."""
    if not isinstance(data, Federation) or training is None:
        return
    for what, ours, theirs, fix in (
        ("class", data.classes or (), training.classes or (), ", or give it the same classes="),
        ("id", _ids(data), _ids(training), ""),
        ("column", fills.features_in(data.encoding), fills.features_in(training.encoding), ""),
    ):
        if set(ours).isdisjoint(theirs):
            continue  # They are named in another way, and may well mean the same.
        for place, (here, there) in enumerate(zip(ours, theirs, strict=False)):
            if here != there:
                raise DataError(
                    f"In this data {what} {place} is {quoted(here)}, but in the training clients it is "
                    f"{quoted(there)}. Read it with like= the training federation{fix}."
                )


def as_trained(data: _Data, training: Federation | None) -> _Data | Federation:
    """Data to score: checked by `check_read_alike`, and with the training clients' means in its gaps."""
    check_read_alike(data, training)
    if not isinstance(data, Federation) or training is None or training.encoding is None:
        return data
    filled = fills.filling_of(data.source)
    if (
        filled is None
        or not filled.own
        or fills.features_in(data.encoding) != fills.features_in(training.encoding)
    ):
        return data
    means = fills.fills_in(training.encoding)
    if means.shape != filled.means.shape or np.array_equal(means, filled.means):
        return data
    if not fills.holds_features(filled):
        return data
    source = fills.rebuilt(data.source, lambda old: fills.Filled(old.parent, means, own=False))
    return Federation(source, classes=data.classes, encoding=data.encoding)


def _ids(federation: Federation) -> list[str]:
    embedded = (federation.encoding or {}).get("embed", {})
    return [f"{name}={value}" for name, values in embedded.items() for value in values]
