"""Who is protected from whom, in plain words."""

from fedloom.report import words
from fedloom.report.costs import epsilon_words
from fedloom.report.subject import Record, Subject

_UNITS = {
    "": (
        "Each client, with all its rows,",
        "whoever sees the models. The server is trusted to add the noise",
    ),
    "row_": (
        "Each row",
        "whoever sees the models, the server and the other clients too. Clients' sizes are public",
    ),
}


def protection(subject: Subject) -> list[str]:
    """A line for each unit of privacy, and in a study for each group of arms that spent alike."""
    if not subject.is_private:
        return []
    by_arm: dict[str, list[Record]] = {}
    for cell in subject.cells:
        if cell.records:
            by_arm.setdefault(cell.arm, []).extend(cell.records)
    arms: dict[str, list[str]] = {}
    for arm, records in by_arm.items():
        lines = [line for prefix in _UNITS if (line := _line(records, prefix))]
        both = ["The two epsilons protect different things, and are not added."] * (len(lines) > 1)
        for line in lines + both or ["Nobody is protected by a stated epsilon."]:
            arms.setdefault(line, []).append(words.named(arm))
    if subject.study is None:
        return list(arms)
    apart = ["Each epsilon is one run's. Whoever sees several runs' models learns more."]
    return [f"In {words.listed(names)}: {line[0].lower()}{line[1:]}" for line, names in arms.items()] + apart


def _line(records: list[Record], prefix: str) -> str | None:
    spent = [each for record in records if (each := record.spent(prefix))]
    if not spent or (epsilon := epsilon_words(spent)) == "unbounded":
        return None
    (unit, whom), deltas = _UNITS[prefix], [each["delta"] for each in spent if each["delta"]]
    amount = f"epsilon {epsilon.split()[0]}" + (f" and delta {max(deltas):g}" if deltas else "")
    if epsilon.endswith("(simulated)"):
        return f"{unit} would be protected at {amount}, but is not: the noise came from a seed."
    return f"{unit} is protected at {amount} from {whom}."
