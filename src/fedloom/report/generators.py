"""The generators' scores, and some of their samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fedloom.augment.picture import class_name, displayable
from fedloom.data.examples import Array
from fedloom.report import page, words
from fedloom.report.clients import are_images
from fedloom.report.costs import epsilon_words
from fedloom.report.page import Section, Table
from fedloom.report.subject import Record, Subject
from fedloom.results.gains import mean_of
from fedloom.results.generated import read_generated

_SCORES = {"Usefulness": "accuracy", "Variety": "recall", "Realism": "precision"}
_SOURCES = {"pool": ", of the pool", "clients": ", of the clients", None: ""}
_ROWS_LISTED, _COLUMNS_LISTED = 6, 10
_EXPLAINED = (
    "Usefulness is the test accuracy, with classes counted equally, of a fixed small network that was trained on "
    "samples alone. Variety and realism are recall and precision by nearest neighbours. In brackets is what as many "
    "real rows give. The last column is the share of samples that are closer to a row that the generator learned "
    "from than to any test row, with the two sets weighted alike: about 50% for new rows, and 100% for copies. "
    "It is left out where those rows are not at hand. No epsilon covers these figures."
)


def generators(subject: Subject) -> Section | None:
    rows, drawn, tables, is_open = [], [], [], False
    for cell in subject.cells:
        kept = [read_generated(outcome.folder) for outcome in cell.outcomes]
        for seeds in zip(*filter(None, kept), strict=False):
            first, names = seeds[0], subject.names_of(cell)
            kind = first["type"] + _SOURCES[first["trained_on"]]
            scores = [] if subject.is_private else _scores([each["scores"] for each in seeds])
            rows.append([*names.values(), kind, _epsilon(seeds), *scores])
            if cell.condition != subject.focus or not _may_show(first, cell.records[0], subject):
                continue
            is_open |= first["trained_on"] != "pool" and first["guarantee"] == "none"
            labels = [class_name(label, cell.outcomes[0].classes) for label in first["labels"]]
            title = cell.arm or first["type"]
            if are_images(first["samples"]):
                drawn.append((_grid(first["samples"], labels, title), f"Samples of {title}"))
            else:
                tables.append(_table(first["samples"], labels, first["features"], f"Samples of {title}"))
    if not rows:
        return None
    header = [*subject.names_of(subject.cells[0]), "Generator", "Its epsilon"]
    left = len(header) - 1
    if subject.is_private:
        text = "Under privacy, the exact scores are left out, and so are an unprotected generator's samples."
    else:
        header += [*_SCORES, "Nearer its training rows"]
        text = _EXPLAINED + " They are means over the seeds." * any(
            len(c.outcomes) > 1 for c in subject.cells
        )
    if (drawn or tables) and subject.under(subject.focus):
        text += f" The samples are from {words.named(subject.focus)}."
    text += " Samples of an unprotected generator can be near copies of clients' rows." * is_open
    scored = Table(header, rows, words=left)
    return Section("Generators", text, page.numbered("generated", drawn), [scored, *tables])


def _may_show(generator: dict[str, Any], record: Record, subject: Subject) -> bool:
    """A private run kept only what it may show. Another arm's pool may have the clients' means in its gaps."""
    is_safe = not subject.is_private or record.is_private or generator["guarantee"] != "none"
    return is_safe and generator["samples"] is not None


def _epsilon(seeds: Sequence[dict[str, Any]]) -> str:
    return "not needed" if seeds[0]["trained_on"] == "pool" else epsilon_words(seeds)


def _scores(seeds: list[dict[str, float | None]]) -> list[str]:
    def mean(key: str) -> str:
        value = mean_of(each.get(key) for each in seeds)
        return words.MISSING if value is None else f"{value:.1%}"

    return [*(f"{mean(key)} ({mean(f'real_{key}')})" for key in _SCORES.values()), mean("nearer_train")]


def _grid(samples: Array, labels: list[str], title: str) -> Figure:
    """A column for each class."""
    images = np.stack([displayable(row, None) for row in samples])
    low, high = min(images.min(), 0), max(images.max(), 1)
    margins = [(0, 0), (1, 1), (1, 1), (0, 0)][: images.ndim]
    images = np.pad((images - low) / (high - low), margins, constant_values=1)
    columns = [np.vstack(list(images[place :: len(labels)])) for place in range(len(labels))]
    figure, axes = page.panel(title, 3.0)
    axes.imshow(np.hstack(columns), cmap="gray", vmin=0, vmax=1, interpolation="none")
    slant: dict[str, Any] = {"rotation": 40, "ha": "right"} if max(map(len, labels)) > 6 else {}
    axes.set_xticks(
        (np.arange(len(labels)) + 0.5) * images.shape[2], labels, size=8, parse_math=False, **slant
    )
    axes.set_yticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _table(samples: Array, labels: list[str], features: list[dict[str, Any]], caption: str) -> Table:
    flat = samples.reshape(len(samples), -1)[: max(_ROWS_LISTED, len(labels))].astype(float)
    if sum(len(each.get("categories", "x")) for each in features) != flat.shape[1]:
        features = [{"name": f"x[{place}]"} for place in range(flat.shape[1])]
    columns, start = [], 0
    for feature in features[:_COLUMNS_LISTED]:
        if categories := feature.get("categories"):
            flags = flat[:, start : start + len(categories)]
            columns.append([str(categories[row.argmax()]) if row.any() else words.MISSING for row in flags])
        else:
            columns.append([words.value(number, "") for number in flat[:, start]])
        start += len(categories or "x")
    if len(features) > _COLUMNS_LISTED:
        caption += f": the first {_COLUMNS_LISTED} of {len(features):,} columns"
    rows = [[labels[index % len(labels)], *row] for index, row in enumerate(zip(*columns, strict=True))]
    return Table(["Class", *(each["name"] for each in features[:_COLUMNS_LISTED])], rows, caption)
