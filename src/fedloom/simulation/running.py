"""Many rounds, with evaluation between them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedloom.data.examples import Examples, count_rows
from fedloom.data.federation import Federation
from fedloom.errors import DataError, whole_number
from fedloom.progress import progress as progress_bar
from fedloom.simulation.evaluation import parts_of
from fedloom.simulation.state import State

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation


@dataclass(frozen=True, eq=False)
class Run:
    """The last state, and one dict of metrics for each round."""

    state: State
    history: list[dict[str, Any]] = field(repr=False)


def run(
    self: "Simulation",
    rounds: int,
    *,
    validation: Federation | Examples | None = None,
    test: Federation | Examples | None = None,
    evaluate_every: int = 1,
    progress: bool | None = None,
) -> Run:
    """Train for `rounds` rounds, and evaluate every `evaluate_every` rounds and after the last.

    `progress` shows a bar; by default, on a terminal and in a notebook.
    """
    rounds, evaluate_every = whole_number("rounds", rounds, 0), whole_number("evaluate_every", evaluate_every)
    held_out = {name: data for name, data in (("validation", validation), ("test", test)) if data is not None}
    state, history, note = self.init(), [], ""
    for name, data in held_out.items():
        _check_held_out(self, name, data)
    with progress_bar("Training", rounds, show=progress) as advance:
        while state.round < rounds:
            state, metrics = self.step(state)
            record = {"round": state.round} | metrics
            if state.round % evaluate_every == 0 or state.round == rounds:
                for name, data in held_out.items():
                    record |= {f"{name}_{key}": value for key, value in self.evaluate(state, data).items()}
            history.append(record)
            shown = [f"{name}_{key}" for name in held_out for key in ("accuracy", "loss")] or ["loss"]
            note = next((f"{key} {record[key]:.4g}" for key in shown if key in record), note)
            advance(1, f"round {state.round}/{rounds}  {note}")
    return Run(state, history)


def _check_held_out(simulation: "Simulation", name: str, data: Federation | Examples) -> None:
    """Fail now, and not after the rounds that come before the first evaluation."""
    for where, rows in parts_of(data, simulation.model.input_columns):
        if count_rows(rows):
            return simulation.binding.check(
                (where if isinstance(data, Federation) else f"The {name} data", rows)
            )
    raise DataError(f"The {name} data has no rows.")
