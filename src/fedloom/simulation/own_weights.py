"""The weights that each client is judged with, where clients do not all have the same."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias

from fedloom.data.examples import Examples
from fedloom.data.federation import Federation
from fedloom.engines.threads import ordered_map
from fedloom.errors import DataError, SettingError, quoted
from fedloom.simulation.state import State
from fedloom.trees import Tree

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation

OwnWeights: TypeAlias = Callable[[Iterable[str]], Iterator[Tree]]
"""From some ids to their weights, made as they are asked for."""


def own_weights(
    sim: "Simulation",
    state: State,
    fine_tune: Federation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
) -> OwnWeights | None:
    """Fine-tuned weights, or personal ones, or None if every client uses the state's."""
    if fine_tune is not None:
        if not isinstance(fine_tune, Federation):
            raise SettingError(
                f"fine_tune takes the federation that each client trains on, not a {type(fine_tune).__name__}. "
                "clients.split_examples(0.2) gives one side to train on and one to evaluate on."
            )
        return trained(
            fine_tune,
            "fine_tune",
            lambda client_id, rows: sim.fine_tune(state, client_id, rows, epochs, steps),
            sim.workers,
        )
    if epochs is not None or steps is not None:
        raise SettingError(
            "epochs and steps say how long clients are fine-tuned. Pass fine_tune=clients too."
        )
    if not sim.algorithm.is_personal:
        return None
    return lambda ids: (sim.algorithm.weights_for(state.weights, state.memory.get(each, {})) for each in ids)


def trained(
    clients: Federation, name: str, train: Callable[[str, Examples], Tree], workers: int
) -> OwnWeights:
    """What `train` makes of each client's rows in `clients`, which an error calls `name`."""

    def weights(ids: Iterable[str]) -> Iterator[Tree]:
        ids = list(ids)
        for client_id in ids:
            if client_id not in clients:
                raise DataError(
                    f"client {quoted(client_id)} is not in {name}, so it has no rows to train on. "
                    "Use the two sides of clients.split_examples(...), which have the same clients."
                )
        waiting = iter(ids)
        # A few at a time, and none while the caller runs, since both call the user's code.
        while some := [(each, clients.peek(each)) for each in islice(waiting, 2 * workers)]:
            yield from list(ordered_map(lambda client: train(*client), some, workers))

    return weights
