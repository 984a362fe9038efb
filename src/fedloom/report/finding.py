"""What came out, in sentences, and what a reader must know before trusting it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from fedloom.report import page, words
from fedloom.report.costs import privacy_spent
from fedloom.report.page import Picture, Section, Table
from fedloom.report.subject import PARTS, Record, Subject
from fedloom.results.figure import plot_gains
from fedloom.results.gains import Gain, is_share
from fedloom.results.outcome import OVERLAPS, scoring_notes
from fedloom.results.study import StudyResult
from fedloom.results.tables import Listing, other_measures, tuned_settings

_NO_OVERLAP = "No test row also appears in training or in a pool."
_VOID = "A run adds noise but has no privacy guarantee, since its generator of the clients has none."
_OWN_VIEW = (
    "Under privacy this page has no client's rows, ids or counts. Its curves and metrics are the simulator's own "
    "view: epsilon does not cover them, so leave them out of anything that has to be private."
)


@dataclass(frozen=True)
class Finding:
    """The top of the page."""

    headline: str
    more: Sequence[str]
    cautions: list[str]
    checks: Sequence[str]
    """What was looked for, and found to be in order."""
    facts: dict[str, str]


def finding(subject: Subject) -> Finding:
    found = _of_study(subject, subject.study) if subject.study else _of_run(subject)
    is_void = any(
        each.is_private and each.spent("generator_").get("guarantee") == "none" for each in subject.records
    )
    return replace(
        found,
        cautions=[
            *found.cautions,
            *_calibrated(subject),
            *_endings(subject),
            *[_VOID] * is_void,
            *[_OWN_VIEW] * subject.is_private,
        ],
    )


def _endings(subject: Subject) -> list[str]:
    notes = []
    if any(each.best_round for each in subject.outcomes):
        notes.append(
            "The final figures are of the round that did best on the validation data. The curves go on."
        )
    if cuts := [each.threshold["value"] for each in subject.outcomes if each.threshold]:
        notes.append(
            f"The final figures are at a threshold of {words.span(cuts, '.3g')}. The curves are at 0.5."
        )
    return notes


def _calibrated(subject: Subject) -> list[str]:
    arms = dict.fromkeys(
        cell.arm for cell in subject.cells if any(each.calibration for each in cell.outcomes)
    )
    who = words.listed([words.named(arm) for arm in arms]) if subject.study and arms else "the model"
    return [f"The final figures of {who} are after calibration (CCVR). The curves end before it."] * bool(
        arms
    )


def results(subject: Subject) -> Section | None:
    return _gains(subject, subject.study) if subject.study else _metrics(subject.records[0])


def _of_study(subject: Subject, study: StudyResult) -> Finding:
    order = sorted(study.conditions, key=lambda condition: condition != subject.focus)
    sentences = [sentence for condition in order if (sentence := _sentence(subject, study, condition))]
    outcomes, checks = subject.outcomes, []
    if sentences and not any(gain.differs for gain in study.gains):
        checks.append(f"Within a seed, every arm has the same {words.listed(list(outcomes[0].pairing))}.")
    if outcomes and not any(count for outcome in outcomes for count in outcome.overlap.values()):
        checks.append(_NO_OVERLAP)
    # There may be many failures, and they must not bury the rest.
    notes = study.notes()
    if subject.is_private:
        # An error may name a client of the cohort, and quote its values.
        notes = [f"Failed: {run}." for run in study.failed] + [
            re.sub(r"^Up to [\d,]+ of", "Some of", note) for note in notes[len(study.failed) :]
        ]
    cautions = sorted(notes + _rejections(subject), key=lambda note: note.startswith("Failed"))
    headline, *more = sentences or ["No arm can be compared with the baseline yet."]
    runs = {"Seeds": f"{len(study.seeds):,}", "Runs finished": f"{len(outcomes):,} of {len(study.runs):,}"}
    return Finding(headline, more, cautions, checks, _facts(subject) | runs)


def _sentence(subject: Subject, study: StudyResult, condition: str) -> str | None:
    gains = {gain.arm: gain for gain in study.gains if gain.condition == condition}
    base = gains.pop(study.baseline)
    if not any(gain.pairs for gain in gains.values()):
        return None
    where = "On one seed, " * (len(study.seeds) == 1)
    if subject.under(condition):
        skew = "" if base.skew is None or subject.is_private else f" (label skew {base.skew:.2f})"
        where = f"Under {words.named(condition)}{skew}, {where.lower()}"
    clauses = [
        f"{words.named(arm)} {_effect(gain, study.metric)}"
        + " (one seed, so no interval)" * (gain.pairs == 1 < len(study.seeds))
        + f", but differs in its {words.listed(gain.differs)}" * bool(gain.differs)
        for arm, gain in gains.items()
    ]
    lines = ",\n".join(clauses[:-1]) + ", and\n" * (len(clauses) > 1) + clauses[-1]
    reached = f"{words.value(base.mean, study.metric)} test {study.metric}"
    return f"{where}{words.named(base.arm)} reached {reached}. Against that,\n{lines}."


def _effect(gain: Gain, metric: str) -> str:
    if gain.gain is None:
        return "has no result"
    unit = " points" * is_share(metric)
    moved = f"was {words.gap(abs(gain.gain), metric, '')}{unit} {'higher' if gain.gain > 0 else 'lower'}"
    if gain.low is None or gain.high is None:
        return moved if gain.gain else "was the same"
    interval = f"95% interval {_interval(gain, metric)}"
    if gain.low <= 0 <= gain.high:
        return f"made no clear difference ({words.gap(gain.gain, metric)}{unit}, {interval})"
    return f"{moved} ({interval})"


def _interval(gain: Gain, metric: str) -> str:
    if gain.low is None or gain.high is None:
        return words.MISSING
    return f"{words.gap(gain.low, metric)} to {words.gap(gain.high, metric)}"


def _verdict(gain: Gain, sign: int) -> str:
    if gain.low is None or gain.high is None:
        return "one seed only" if gain.pairs else "no result"
    if gain.low <= 0 <= gain.high:
        return "no clear difference"
    if sign:
        return "better" if sign * gain.low > 0 else "worse"
    return "higher" if gain.low > 0 else "lower"


def _gains(subject: Subject, study: StudyResult) -> Section:
    metric, rows, has_conditions = study.metric, [], len(study.conditions) > 1
    for gain in study.gains:
        mean = words.MISSING if gain.mean is None else words.value(gain.mean, metric)
        if gain.arm == study.baseline:
            cells = [mean, "", "", f"{gain.runs}", "baseline"]
        else:
            difference = words.MISSING if gain.gain is None else words.gap(gain.gain, metric)
            differs = f"; differs in {words.listed(gain.differs)}" if gain.differs else ""
            cells = [
                mean,
                difference,
                _interval(gain, metric),
                f"{gain.pairs}",
                _verdict(gain, study.sign) + differs,
            ]
        rows.append([gain.condition] * has_conditions + [gain.arm, *cells])
    unit = ", points" * is_share(metric)
    header = ["Arm", f"Test {metric}", f"Difference{unit}", "95% interval", "Seeds", "Reading"]
    table = Table(["Condition"] * has_conditions + header, rows, words=1 + has_conditions)
    text = "A difference is the arm's final result minus the baseline's for the same seed."
    if has_intervals := any(gain.low is not None for gain in study.gains):
        text += (
            " Intervals are Student's t over the seeds, each by itself: among many comparisons, "
            "expect one in twenty to miss."
        )
    pictures = []
    if has_intervals or (has_conditions and any(gain.pairs for gain in study.gains)):
        gains = [replace(gain, skew=None) for gain in study.gains] if subject.is_private else study.gains
        figure = plot_gains(gains, metric, study.baseline)
        figure.set_size_inches(page.WIDEST, 4.4)
        pictures.append(Picture("gain", figure, f"Each arm's difference in test {metric}"))
    return Section(
        "Arms against the baseline", text, pictures, [table, *map(_table, more_tables(subject, study))]
    )


def more_tables(subject: Subject, study: StudyResult) -> list[Listing]:
    """The other measures, and the tuned settings."""
    metric, seeds = study.metric, len({run.seed for run in study.tuning})
    others = other_measures(
        study.gains, metric, study.last_rounds, study.target, of_clients=not subject.is_private
    )
    return list(filter(None, [others, tuned_settings(study.choices.values(), metric, seeds)]))


def _table(listing: Listing) -> Table:
    first = len({row[0] for row in listing.rows}) == 1
    header = [name.capitalize() for name in listing.header[first:]]
    return Table(
        header,
        [row[first:] for row in listing.rows],
        listing.title,
        listing.words - first,
        note=listing.caption,
    )


def _of_run(subject: Subject) -> Finding:
    (record,), metric = subject.records, subject.metric
    cautions, checks = _rejections(subject) + scoring_notes(subject.outcomes), []
    if not (record.outcome or (record.training and record.training.is_finished())):
        cautions.insert(0, "The run has not finished. This page goes as far as its latest checkpoint.")
    part = next((part for part in PARTS if record.latest(part)), None)
    if part is None:
        return Finding("The run has no saved results yet.", [], cautions, [], _facts(subject))
    if part == "training":
        cautions.append("These figures come from the training batches, not from held-out data.")
    if record.outcome:
        for place, where in OVERLAPS.items():
            if count := record.outcome.overlap[place]:
                some = "Some" if subject.is_private else f"{count:,}"
                cautions.append(f"{some} of the test rows also appear {where}, which may flatter.")
        checks += [_NO_OVERLAP] * (not any(record.outcome.overlap.values()))
    last = max(record.curve(PARTS[part] + metric), default=None)
    last = (record.outcome and record.outcome.best_round) or last
    when = f"After {words.counted(last, 'round')}" if last else "After the last round"
    value = record.latest(part)[metric]
    if not math.isfinite(value):
        cautions.append("Training may have diverged. Lower the learning rate, or scale the inputs.")
    headline = f"{when}, {part} {metric} is {words.value(value, metric)}."
    return Finding(headline, ["This is one run, so it has no interval."], cautions, checks, _facts(subject))


def _metrics(record: Record) -> Section | None:
    found = {part: metrics for part in PARTS if (metrics := record.latest(part))}
    names = dict.fromkeys(name for metrics in found.values() for name in metrics)
    rows = [
        [name, *(words.value(each[name], name) if name in each else words.MISSING for each in found.values())]
        for name in names
    ]
    table = Table(["Metric", *map(str.capitalize, found)], rows)
    text = "The objective is what the algorithm minimises, and is not comparable with another's."
    return Section("Latest metrics", text if "objective" in names else "", tables=[table]) if found else None


def _rejections(subject: Subject) -> list[str]:
    counts = [sum(record.curve("rejected").values()) for record in subject.records]
    if not any(counts):
        return []
    if subject.is_private:
        return ["Some client updates were left out for not being finite."]
    where = f", in {words.counted(sum(map(bool, counts)), 'run')}" * (len(counts) > 1)
    return [f"Left out for not being finite: {words.counted(int(sum(counts)), 'client update')}{where}."]


def _facts(subject: Subject) -> dict[str, str]:
    records, outcomes = subject.records, subject.outcomes
    counts = [manifest["data"]["clients"]["count"] for manifest in subject.manifests]
    facts = {
        "Clients": [each.data["clients"] for each in outcomes] or counts,
        "Training rows": [each.data["rows"] for each in outcomes],
        "Test rows": [each.data["test_rows"] for each in outcomes],
        "Pool rows": [each.data["pool_rows"] for each in outcomes if each.data["pool_rows"]],
        "Classes": [len(each.classes) for each in outcomes if each.classes],
        "Rounds": [record.history[-1]["round"] for record in records if record.history],
    }
    if subject.is_private:
        del facts["Training rows"], facts["Test rows"]
    recorded = [each["device"] for manifest in subject.manifests for each in manifest["environments"]]
    devices = [each.device for each in outcomes] or recorded
    shown = {name: words.span(numbers) for name, numbers in facts.items() if numbers}
    shown |= {} if subject.study else privacy_spent(records)
    return shown | ({"Device": words.listed(sorted(set(devices)))} if devices else {})
