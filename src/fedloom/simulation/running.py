"""Many rounds, with evaluation between them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fedloom.progress import progress as progress_bar
from fedloom.simulation.state import State

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation


@dataclass(frozen=True, eq=False)
class Run:
    """The last state, and one dict of metrics for each round."""

    state: State
    history: list[dict[str, Any]] = field(repr=False)


def run_rounds(
    simulation: "Simulation",
    rounds: int,
    held_out: dict[str, Any],
    evaluate_every: int,
    progress: bool | None,
) -> Run:
    state, history, note = simulation.init(), [], ""
    with progress_bar("Training", rounds, show=progress) as advance:
        while state.round < rounds:
            state, metrics = simulation.step(state)
            record = {"round": state.round} | metrics
            if state.round % evaluate_every == 0 or state.round == rounds:
                for name, data in held_out.items():
                    record |= {
                        f"{name}_{key}": value for key, value in simulation.evaluate(state, data).items()
                    }
            history.append(record)
            shown = [f"{name}_{key}" for name in held_out for key in ("accuracy", "loss")] or ["loss"]
            note = next((f"{key} {record[key]:.4g}" for key in shown if key in record), note)
            advance(1, f"round {state.round}/{rounds}  {note}")
    return Run(state, history)
