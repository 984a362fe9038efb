"""Whether each client gains by joining."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure

from fedloom.data.describe import short_name
from fedloom.report import page, words
from fedloom.report.page import Picture, Section, Table
from fedloom.report.subject import Subject
from fedloom.results.gains import interval, is_share, mean_of
from fedloom.results.joining import KINDS, Comparison, comparisons
from fedloom.results.outcome import Outcome

_MOST_LISTED = 30


def joining(subject: Subject) -> Section | None:
    cells = [
        cell for cell in subject.cells if cell.outcomes and all(each.baselines for each in cell.outcomes)
    ]
    if not cells:
        return None
    metric, first = subject.metric, cells[0].outcomes[0]
    kinds = [kind for kind in KINDS if all(kind in _pooled(cell.outcomes[0]) for cell in cells)]
    names, header = list(subject.names_of(cells[0])), [KINDS[kind] for kind in kinds]
    rows = [
        [
            *subject.names_of(cell).values(),
            name,
            *(
                words.value(mean_of(_pooled(run)[kind].get(name) for run in cell.outcomes), name)
                for kind in kinds
            ),
        ]
        for cell in cells
        for name in ([metric] if subject.study else _pooled(first)["federated"])
    ]
    budget = "; ".join(f"{KINDS[kind].lower()}, {(first.baselines or {})['budget'][kind]}" for kind in kinds)
    tables = [
        Table([*names, "Metric", *header], rows, "All test rows", len(names) + 1, note=f"Training: {budget}.")
    ]
    text = (
        "Every model is scored on the same test rows. A client alone has its own rows, and central has all."
    )
    if first.threshold:
        text += " All are compared at a threshold of 0.5, and not at the chosen one."
    cell = next((each for each in cells if each.condition == subject.focus), cells[0])
    found = _over_seeds(cell.outcomes, metric) if "local" in kinds else []
    if not found:
        return Section("Baselines", text, tables=tables)
    answers = [each.answer(subject.sign) for each in found]
    text = (
        f"Of {words.counted(len(found), 'client')}, {answers.count('yes')} clearly gain in {metric} and "
        f"{answers.count('no')} clearly lose. {text} "
        + (
            "An interval is 95%, over the seeds."
            if len(cell.outcomes) > 1
            else "An interval is 95%, from resampling the client's test rows. It leaves out the luck of the training."
        )
    )
    if not any(each.interval for each in found):
        text = "No client has an interval, so no gain is clear. That takes ten test rows of a client's own."
    shown = sorted(found, key=lambda each: subject.sign * (each.gain or 0))[:_MOST_LISTED]
    whose = words.listed([words.named(name) for name in subject.names_of(cell).values()])
    caption = f"Each client's {metric}" + (f", under {whose}" if whose else "")
    caption += f": the {len(shown)} that gain least" * (len(shown) < len(found))
    columns = ["Client", "Test rows", *header, "Federated minus alone", "Interval", "Gains by joining"]
    tables.insert(0, Table(columns, [_row(each, kinds, metric, subject.sign) for each in shown], caption))
    picture = Picture("joining", _figure(shown, metric), "Each client's gain over training alone")
    return Section("Does each client gain by joining?", text, [picture], tables)


def _pooled(outcome: Outcome) -> dict[str, dict[str, float | None]]:
    return dict((outcome.baselines or {})["pooled"])


def _over_seeds(outcomes: Sequence[Outcome], metric: str) -> list[Comparison]:
    """A partition makes other clients under each seed, so only the data's own can be followed."""
    if len(outcomes) == 1:
        return comparisons(outcomes[0], metric)
    by_client: dict[str, list[Comparison]] = {}
    for outcome in outcomes if all(each.data["client_tests"] == "own" for each in outcomes) else ():
        for each in comparisons(outcome, metric):
            by_client.setdefault(each.client, []).append(each)
    found = []
    for client, runs in by_client.items():
        gains = [run.gain for run in runs if run.gain is not None]
        values = {kind: mean_of(run.values[kind] for run in runs) for kind in runs[0].values}
        low, high = interval(gains)
        ends = None if low is None or high is None else (low, high)
        found.append(Comparison(client, runs[0].rows, values, mean_of(gains), ends))
    return found


def _row(each: Comparison, kinds: Sequence[str], metric: str, sign: int) -> list[str]:
    return [
        each.client,
        f"{each.rows:,}",
        *(words.value(each.values[kind], metric) for kind in kinds),
        words.MISSING if each.gain is None else words.gap(each.gain, metric),
        " to ".join(words.gap(end, metric) for end in each.interval or ()) or words.MISSING,
        each.answer(sign),
    ]


def _figure(shown: Sequence[Comparison], metric: str) -> Figure:
    figure, axes = page.panel("", 1.2 + 0.3 * len(shown))
    scale, colour = 100 if is_share(metric) else 1, page.style(0)["color"]
    for place, each in enumerate(shown):
        axes.plot(
            [scale * end for end in each.interval or ()], [place] * len(each.interval or ()), color=colour
        )
        axes.plot(math.nan if each.gain is None else scale * each.gain, place, "o", color=colour)
    axes.axvline(0, color="0.15", linewidth=1)
    axes.set_yticks(range(len(shown)), [short_name(each.client) for each in shown], parse_math=False)
    axes.set_ylim(len(shown) - 0.5, -0.5)
    unit = ", in points" * is_share(metric)
    axes.set_xlabel(f"{short_name(metric)}: federated minus alone{unit}", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="x", alpha=0.25)
    return figure
