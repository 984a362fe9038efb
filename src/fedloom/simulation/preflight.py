"""Checks on one real batch, so that a mistake is named before the first round."""

from typing import Any

import numpy as np

from fedloom.data.examples import Array, Examples, take
from fedloom.engines.engine import Batches, Engine, Feed, Job, Labels
from fedloom.engines.feed import make_feed
from fedloom.engines.sequences import bucket, longest, uneven_columns
from fedloom.errors import ModelError
from fedloom.optim import SGD
from fedloom.simulation.tally import Tally, measure
from fedloom.trees import Tree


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


def check_padding(engine: Engine, rows: Examples) -> None:
    """Refuse a network that sees the padding: its loss on the shortest row must be the same with none."""
    lengths = uneven_columns(engine.model, rows)
    sizes = np.max(list(lengths.values()), axis=0)
    shortest = int(np.where(sizes > 0, sizes, sizes.max() + 1).argmin())
    row, length = take(rows, np.array([shortest, shortest])), max(1, int(sizes[shortest]))
    width = bucket(length + 1) if engine.compiles else max(longest(lengths), length + 1)
    feeds = [make_feed(engine, row, width=each) for each in (length, width)]
    # Starting weights hide faults: with biases of zero, padding adds nothing to a sum.
    rng, weights = np.random.default_rng(0), dict(engine.initial_weights)
    for name in engine.parameters:
        weights[name] = (weights[name] + rng.normal(0, 0.05, weights[name].shape)).astype(weights[name].dtype)
    bare, filled = (engine.evaluate(weights, feed, 0) for feed in feeds)
    if not all(_close(a.losses, b.losses) for a, b in zip(bare, filled, strict=True)):
        raise ModelError(
            "the model's loss changes when a sequence is padded with zeros at its end. In Keras, begin with "
            "Embedding(..., mask_zero=True) or Masking(). In torch, leave the zeros out of any pooling or "
            "attention, and read a recurrent layer at each row's last real position."
        )
    if len(weights) > len(engine.parameters):
        once, again, filled_once = (
            _buffers(engine, weights, *each) for each in zip([feeds[0], *feeds], (1, 0, 0), strict=True)
        )
        # Under dropout, buffers differ in any case.
        if all(map(_close, once, again)) and not all(map(_close, again, filled_once)):
            raise ModelError(
                "the model's running statistics take in the padding of sequences, as those of BatchNorm do. "
                "Use LayerNorm, or normalise after pooling."
            )


def _buffers(engine: Engine, weights: Tree, rows: Feed, seed: int) -> list[Array]:
    optimizer, batches = SGD(0.0), Batches(rows, np.arange(2), np.array([2]), None)
    end = engine.train_client(
        Job("", weights, optimizer.extras(0), seed, [batches], lambda *_: None), optimizer
    )
    return [array for name, array in end.items() if name not in engine.parameters]


def _close(first: Any, second: Any) -> bool:
    return bool(np.allclose(first, second, rtol=2e-5, atol=2e-6, equal_nan=True))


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
            f"apply a {wanted} on top. "
            f"Remove the {labels.activation}, or use from_logits=False (in torch, NLLLoss on its log, or BCELoss)."
        )
    if not labels.logits and (labels.activation == "linear" or not in_range):
        raise ModelError(
            "the loss takes probabilities, but the model's outputs are not held between 0 and 1. Use the loss "
            f"object with from_logits=True (in torch, BCEWithLogitsLoss), or end the model with a {wanted}."
        )
