"""An experiment's baselines, client by client."""

from typing import NamedTuple

from fedloom.results.outcome import Outcome

KINDS = {"federated": "Federated", "local": "Alone", "central": "Central"}


class Comparison(NamedTuple):
    """One client's test results by one metric. What is undefined is None."""

    client: str
    rows: int
    values: dict[str, float | None]
    """By the keys of `KINDS`."""
    gain: float | None
    """Federated minus alone."""
    interval: tuple[float, float] | None

    def answer(self, sign: int) -> str:
        """To the question whether it gains by joining. `sign` is 1 if more is better, and -1 if less is."""
        ends = sorted(sign * end for end in self.interval or (0, 0))
        return "yes" if ends[0] > 0 else "no" if ends[1] < 0 else "unclear"


def comparisons(outcome: Outcome, metric: str) -> list[Comparison]:
    kept, found = outcome.clients().get("baselines", {}), []
    for client, row in kept.get("federated", {}).items():
        values = {kind: kept[kind][client].get(metric) for kind in KINDS if kind in kept}
        ours, theirs = values["federated"], values.get("local")
        gain = None if ours is None or theirs is None else ours - theirs
        interval = kept["intervals"].get(client, {}).get(metric)
        found.append(Comparison(client, row["examples"], values, gain, interval and tuple(interval)))
    return found
