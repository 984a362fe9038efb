"""Pooled evaluation, and prediction."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fedloom.data.encodings import check_read_alike
from fedloom.data.examples import Examples, as_examples, count_rows, real_rows
from fedloom.data.federation import Federation
from fedloom.engines.engine import join_scores
from fedloom.errors import DataError, SettingError, warn
from fedloom.simulation.binding import Part
from fedloom.simulation.own_weights import OwnWeights, own_weights
from fedloom.simulation.scoring import Piece, Task, scored, where_of
from fedloom.simulation.state import State
from fedloom.simulation.tally import Tally

if TYPE_CHECKING:
    from fedloom.simulation.simulation import Simulation


def evaluate(
    self: "Simulation",
    state: State,
    data: Federation | Examples,
    *,
    fine_tune: Federation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
) -> dict[str, Any]:
    """The loss and metrics over all real rows of `data`, and their number as `examples`.

    Each client of a federation is judged with its own personal layers, if the algorithm has any.

    Args:
        fine_tune: Each client first trains on its rows in this federation. The state does not change.
        epochs: How long it does so, or else `steps`; by default, as long as in a round.
    """
    if fine_tune is not None and not isinstance(data, Federation):
        raise SettingError(
            "With fine_tune, data must be a federation, so that each row has a client. To judge every "
            "client's model on the same rows, use evaluate_clients."
        )
    tasks = _tasks(self, state, data, own_weights(self, state, fine_tune, epochs, steps))
    check_model(self, data)
    tally, examples = Tally(self.binding.engine), 0
    for batch in scored(self, ((weights, real_pieces(pieces)) for weights, pieces in tasks), measured=True):
        assert batch.measures is not None
        tally.add(batch.measures)
        examples += int(batch.lengths.sum())
    if not examples:
        raise DataError("The data has no real rows to evaluate on.")
    return tally.result() | {"examples": examples}


def predict(self: "Simulation", state: State, data: Federation | Examples) -> Any:
    """The model's outputs for each row of `data`, in order. It needs no labels.

    Each client of a federation uses its own personal layers, if the algorithm has any.
    """
    check_read_alike(data, self.clients)
    tasks = _tasks(self, state, data, own_weights(self, state))
    scores = [batch.scores for batch in scored(self, tasks, labelled=False)]
    if not scores:
        raise DataError("The data has no rows to predict.")
    return self.model.arrange_outputs([np.array(head.outputs) for head in join_scores(scores)])


def pieces_of(data: Any, inputs: tuple[str, ...]) -> Iterator[Piece]:
    """The clients of a federation, or examples, or a bare array for a model's only input."""
    if isinstance(data, Federation):
        return ((client_id, data.source.read(client_id)) for client_id in data)
    if isinstance(data, np.ndarray) and len(inputs) == 1:
        data = {inputs[0]: data}
    if isinstance(data, Mapping) and any(isinstance(value, Mapping) for value in data.values()):
        raise DataError("The data is a dict of clients. Make it a federation with fl.from_clients(data).")
    return iter([(None, as_examples(data, "The data"))])


def parts_of(data: Any, inputs: tuple[str, ...]) -> Iterator[Part]:
    """As `pieces_of`, with the words that an error calls each piece by."""
    return ((where_of(owner), rows) for owner, rows in pieces_of(data, inputs))


def real_pieces(pieces: Iterable[Piece]) -> Iterator[Piece]:
    return ((owner, real_rows(rows)) for owner, rows in pieces)


def check_model(sim: "Simulation", data: Federation | Examples) -> None:
    """A simulation with no clients of its own may meet its first rows here."""
    check_read_alike(data, sim.clients)
    if not sim.binding.checked:
        for where, rows in parts_of(data, sim.model.input_columns):
            if count_rows(rows):
                sim.binding.check((where, rows))
                break


def _tasks(sim: "Simulation", state: State, data: Any, own: OwnWeights | None) -> Iterable[Task]:
    sim.engine_of(state)
    pieces = pieces_of(data, sim.model.input_columns)
    if own is None:
        return [(state.weights, pieces)]
    if isinstance(data, Federation):
        return ((weights, [piece]) for weights, piece in zip(own(data), pieces, strict=True))
    message = (
        "These rows belong to no client, so they meet the server's copy of the personal layers, which no round "
        "trains. Pass a federation, or use evaluate_clients to judge each client's own model on them."
    )
    warn(message)
    return [(state.weights, pieces)]
