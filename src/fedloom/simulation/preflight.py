"""Checks on one real batch, so that a mistake is named before the first round."""

import numpy as np

from fedloom.data.examples import Array
from fedloom.engines.engine import Engine, Feed, Labels
from fedloom.errors import ModelError
from fedloom.simulation.tally import Tally, measure


def trainable(engine: Engine) -> Engine:
    if not engine.parameters:
        raise ModelError(
            "The model has nothing to train. Add a layer with weights, or set trainable = True on one."
        )
    return engine


def check_batch(engine: Engine, rows: Feed) -> None:
    scores = engine.evaluate(engine.initial_weights, rows, 0)
    for labels, head in zip(engine.labels, scores, strict=True):
        assert head.outputs is not None
        _check_activation(labels, head.outputs)
    if all(np.isfinite(head.outputs).all() for head in scores if head.outputs is not None):
        tally = Tally(engine)
        tally.add(measure(engine, rows.targets, slice(None), np.array([len(rows.inputs[0])]), scores))
        tally.result()


def _check_activation(labels: Labels, outputs: Array) -> None:
    if labels.kind not in ("classes", "one_hot", "binary"):
        return
    outputs = outputs.reshape(-1, outputs.shape[-1])
    outputs = outputs[np.isfinite(outputs).all(-1)]
    # Half-precision outputs sum to 1 only roughly.
    in_range = bool(((outputs >= 0) & (outputs <= 1.01)).all())
    softmax = (
        outputs.shape[-1] > 1 and outputs.size and in_range and np.allclose(outputs.sum(-1), 1, atol=0.01)
    )
    wanted = "sigmoid" if labels.kind == "binary" else "softmax"
    if labels.kind != "binary" and labels.logits and softmax and labels.activation != "linear":
        labels = labels._replace(activation="softmax")
    if labels.logits and labels.activation in ("softmax", "sigmoid"):
        raise ModelError(
            f"the model ends in a {labels.activation}, but the loss takes logits (from_logits=True) and would "
            f"apply a {wanted} on top. Remove the {labels.activation}, or use from_logits=False."
        )
    if not labels.logits and (labels.activation == "linear" or not in_range):
        raise ModelError(
            "the loss takes probabilities, but the model's outputs are not held between 0 and 1. Use the loss "
            f'object with from_logits=True, or end the model with activation="{wanted}".'
        )
