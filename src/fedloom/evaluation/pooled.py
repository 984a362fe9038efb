"""Evaluation and prediction over all rows together."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedloom.data.encodings import as_trained
from fedloom.data.examples import Array, Examples, count_rows
from fedloom.data.federation import Federation
from fedloom.engines.engine import ClassAxis
from fedloom.engines.model import Head
from fedloom.engines.tally import Tally
from fedloom.errors import DataError, FedloomError, ModelError, SettingError
from fedloom.evaluation.models import Models
from fedloom.evaluation.scoring import Batch, Task, over_batches, pieces_of, pool
from fedloom.metrics.curves import Curve, Ranking
from fedloom.training.state import State
from fedloom.training.trainer import Trainer
from fedloom.trees import Tree


def evaluate(
    self: Trainer,
    state: State,
    data: Federation | Examples,
    *,
    fine_tune: Federation | None = None,
    epochs: int | None = None,
    steps: int | None = None,
) -> dict[str, Any]:
    """The loss and metrics over all real rows of `data`, and their number as `examples`.

    Under personal layers, each client of a federation is judged with its own, and one that has not trained yet
    is left out. Plain examples are scored by the model of every client that has, and the scores are pooled.
    A model with no loss gives the mean of the algorithm's `objective`.

    Args:
        fine_tune: Each client first trains on its rows in this federation. The state does not change.
        epochs: How long it does so, or else `steps`; by default, as long as in a round.
    """
    if fine_tune is not None and not isinstance(data, Federation):
        raise SettingError(
            "With fine_tune, data must be a federation, so that each row has a client. To judge every "
            "client's model on the same rows, use evaluate_clients."
        )
    return pooled_scores(Models.of(self, state, fine_tune, epochs, steps), data)


def pooled_scores(models: Models, data: Federation | Examples, heads: Sequence[Head] = ()) -> dict[str, Any]:
    """What `evaluate` gives. `heads` stand in for the model's own, to measure with other metrics."""
    tally, examples = tallied(models, data, heads)
    return tally.result() | {"examples": examples}


def curves_of(models: Models, data: Federation | Examples) -> list[Curve]:
    """Of a model with one target and two classes."""
    ranking = Ranking("threshold", "pr_auc", "binary")
    tally, _ = tallied(models, data, [replace(models.sim.model.heads[0], metrics=(ranking,))])
    return ranking.curves(tally.totals[0])


def tallied(models: Models, data: Federation | Examples, heads: Sequence[Head]) -> tuple[Tally, int]:
    """The tally of all real rows, and their number."""
    sim, trained = models.sim, models.trained if models.own else None
    data, tally = as_trained(data, sim.clients), Tally(sim.binding.engine, heads)
    if isinstance(data, Federation):
        examples = pool(sim, models.tasks(data, data), tally)
    else:
        examples = pool(sim, models.tasks(data, trained), tally) // (len(trained) if trained else 1)
    if not examples and trained is None:
        raise DataError("The data has no real rows to evaluate on.")
    return tally, examples


def predict(self: Trainer, state: State, data: Federation | Examples) -> Any:
    """The model's outputs for each row of `data`, in order. It needs no labels.

    Each client of a federation uses its own personal layers, if the algorithm has any.
    """
    models, data, engine = Models.of(self, state), as_trained(data, self.clients), self.binding.engine
    pieces = pieces_of(data, self.model.input_columns)
    tasks: Iterable[Task] = [(state.weights, pieces)]
    if models.own is not None and isinstance(data, Federation):
        for client_id in sorted(set(data).difference(models.trained or data)):
            if count_rows(data.source.read(client_id)):
                models.require(client_id)
        tasks = ((weights, [piece]) for weights, piece in zip(models.own(data), pieces, strict=True))
    else:
        models.require(None)

    def outputs(weights: Tree, batch: Batch, seed: int) -> tuple[Any, Array | None]:
        if self.model.heads:
            found: list[Any] = [each.outputs for each in engine.evaluate(weights, batch.rows, seed)]
            heads = zip(self.model.heads, found, strict=True)
            return [head.scale.restored(own) if head.scale else own for head, own in heads], batch.rows.real
        try:
            return engine.apply(_network_outputs, weights, batch.rows, seed), batch.rows.real
        except FedloomError as error:
            raise ModelError(
                f"predict calls the whole network on its inputs, which failed: {error.__cause__ or error}. If "
                "only its parts can be called, call those of export(state)."
            ) from error

    if not (found := list(over_batches(self, tasks, outputs, labelled=False))):
        raise DataError("The data has no rows to predict.")
    parts, reals = zip(*found, strict=True)
    if not self.model.heads:
        return _joined(parts, reals)
    heads = zip(zip(*parts, strict=True), engine.labels, strict=True)
    return self.model.arrange_outputs([_joined(head, reals, labels.class_axis) for head, labels in heads])


def _network_outputs(net: Any, batch: Any, local: object) -> Any:
    return net(*batch.inputs)


def _joined(parts: Sequence[Any], reals: Sequence[Array | None], class_axis: ClassAxis | None = None) -> Any:
    """The batches' outputs end to end. Those of uneven sequences are a column of objects, without the padding."""
    if isinstance(parts[0], Mapping):
        return {name: _joined([part[name] for part in parts], reals) for name in parts[0]}
    if isinstance(parts[0], list | tuple):
        return [_joined(each, reals) for each in zip(*parts, strict=True)]
    if not np.ndim(parts[0]):
        raise ModelError(
            "The network returns one value for a whole batch, and predict needs one for each row."
        )
    batches: list[Any] = []
    for outputs, real in zip(parts, reals, strict=True):
        if real is not None and outputs.ndim > 2 and real.shape[1] in (outputs.shape[1], outputs.shape[-1]):
            axes = [axis for axis in (1, -1) if outputs.shape[axis] == real.shape[1]]
            by_position = np.moveaxis(outputs, axes[-1 if class_axis == "second" else 0], 1)
            batches.append([row[kept] for row, kept in zip(by_position, real, strict=True)])
        else:
            batches.append(outputs[:, None] if outputs.ndim == 1 else outputs)
    if all(isinstance(each, np.ndarray) and each.shape[1:] == batches[0].shape[1:] for each in batches):
        return np.concatenate(batches)
    return np.fromiter((np.array(row) for each in batches for row in each), object)
