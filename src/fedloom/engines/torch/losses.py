"""A module's losses: as they are for the gradient, and position by position where weights or padding need that."""

import copy
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fedloom.data.examples import Array
from fedloom.engines.calling import explaining_loss
from fedloom.engines.engine import Batches, Feed, Labels, Scores
from fedloom.engines.layout import as_stated, same_values
from fedloom.engines.model import Head, Model
from fedloom.engines.torch.tensors import as_array
from fedloom.engines.torch.weights import duplicate
from fedloom.errors import ModelError, SettingError, quoted
from fedloom.metrics.likelihood import Perplexity

_IGNORED = -100
_CLASSES = Labels("classes", True, class_axis="second", states_axis=True)
# Each loss whose labels are known: its class, its function, and whether it takes logits, as log-probabilities are.
KNOWN: list[tuple[Any, Any, Labels]] = [
    (nn.CrossEntropyLoss, functional.cross_entropy, _CLASSES),
    (nn.NLLLoss, functional.nll_loss, _CLASSES._replace(log_probabilities=True)),
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, Labels("binary", True)),
    (nn.BCELoss, functional.binary_cross_entropy, Labels("binary", False)),
    (nn.MSELoss, functional.mse_loss, Labels("values", None)),
    (nn.L1Loss, functional.l1_loss, Labels("values", None)),
    (nn.HuberLoss, functional.huber_loss, Labels("values", None)),
    (nn.SmoothL1Loss, functional.smooth_l1_loss, Labels("values", None)),
]
_NAMES = {function.__name__.removesuffix("_loss"): function for _, function, _ in KNOWN}
_NAMES["mae"] = functional.l1_loss
_ACTIVATIONS = {nn.Linear: "linear", nn.Sigmoid: "sigmoid", nn.Softmax: "softmax"}

Kept = list[tuple[Any, ...]]
"""What a step keeps for each head: its loss, and its outputs if it has metrics. An objective's value follows."""


def joined(steps: Sequence[Kept], losses: Callable[[Any], Any], outputs: Callable[[Any], Any]) -> list[Any]:
    """Each head's `Kept` as arrays over all the steps, given how to join its losses and its outputs."""
    heads = []
    for head in zip(*steps, strict=True):
        first, *others = zip(*head, strict=True)
        # A language model's outputs for one step are hundreds of megabytes.
        others = [each[0] if outputs is torch.cat and len(each) == 1 else outputs(each) for each in others]
        heads.append([as_array(widened(part)) for part in (losses(first), *others)])
    return heads


class Losses:
    """Those of all heads together. Their `rows` are tensors, and under vmap one client's."""

    def __init__(self, model: Model, place: Any) -> None:
        self._model, self._losses = model, [Loss(head.loss, place, model) for head in model.heads]
        self.are_known = [loss.is_known for loss in self._losses]
        self.may_pad = all(loss.may_pad for loss in self._losses)

    def __call__(self, outputs: Sequence[Any], rows: Feed) -> tuple[Any, Kept]:
        """What the gradient is taken of, and what the step reports."""
        total, kept = None, []
        heads = self._model.heads
        for head, loss, output, target in zip(heads, self._losses, outputs, rows.targets, strict=True):
            with explaining_loss(target, output):
                value, reported = loss.step(output, target, rows.weights, rows.real)
            wanted = _wants_outputs(head, loss, target, rows)
            kept.append((reported, output.detach().clone()) if wanted else (reported,))
            value = value if head.loss_weight == 1 else head.loss_weight * value
            total = value if total is None else total + value
        return total, kept

    def of_stack(self, outputs: Sequence[Any], rows: Feed, counted: Any) -> tuple[list[Any], Kept]:
        """For each head, what each client minimises; and `Kept` with a first axis of clients. For known losses.

        The clients' batches are end to end. `counted` is (clients, rows), and false for padding.
        """
        values, kept = [], []
        heads = self._model.heads
        for head, loss, output, target in zip(heads, self._losses, outputs, rows.targets, strict=True):
            value, reported = loss.of_stack(output, target, rows.weights, rows.real, counted)
            wanted = _wants_outputs(head, loss, target, rows)
            kept.append((reported, output.data.unflatten(0, counted.shape)) if wanted else (reported,))
            values.append(value if head.loss_weight == 1 else head.loss_weight * value)
        return values, kept

    def of_others(self, outputs: Sequence[Any], labels: Sequence[Any], rows: Feed) -> Any:
        """The loss of an objective's own outputs and labels, under the weights and the padding of `rows`."""
        count = len(rows.inputs[0])
        if any(each is not None and len(each) != len(outputs[0]) for each in (rows.weights, rows.real)):
            raise ModelError(
                f"net.loss got {len(outputs[0])} rows, but the weights or padding of the batch are for its own "
                f"{count}. Work out the loss of other rows with fl.ops."
            )
        targets = map(Loss.as_target, self._losses, outputs, labels)
        return self(outputs, rows._replace(targets=tuple(targets)))[0]

    def labels(self, module: Any) -> tuple[Labels, ...]:
        last = module
        while type(last) is nn.Sequential and len(last):
            last = last[-1]
        activation = _ACTIVATIONS.get(type(last)) if len(self._losses) == 1 else None
        return tuple(loss.labels._replace(activation=activation) for loss in self._losses)

    def training_scores(self, batches: Batches, steps: Sequence[Sequence[Any]]) -> list[Scores]:
        """From `Kept`, as arrays over all the steps."""
        scores = [
            loss.training_scores(batches, head, *kept)
            for head, (loss, kept) in enumerate(zip(self._losses, steps, strict=False))
        ]
        return scores + [Scores(np.repeat(x, batches.lengths), None, None) for (x,) in steps[len(scores) :]]

    def scores(self, outputs: Sequence[Any], rows: Feed) -> list[Scores]:
        """Of one call in inference mode."""
        if not rows.targets:
            return [Scores(None, as_array(widened(output)), None) for output in outputs]
        scores = []
        for loss, output, target in zip(self._losses, outputs, rows.targets, strict=True):
            with explaining_loss(target, output):
                scores.append(loss.scores(output, target, rows.weights, rows.real))
        return scores


class Loss:
    """A loss object, name or function `(outputs, labels)`. Its methods take outputs as the network gives them."""

    def __init__(self, loss: Any, place: Any, model: Model) -> None:
        loss = _resolved(loss)
        called = loss.func if isinstance(loss, partial) else loss
        known = (labels for kind, function, labels in KNOWN if called is function or _is_plain(loss, kind))
        labels, setting = next(known, None), partial(_setting, loss)
        self.is_known = labels is not None
        labels = labels or Labels(None, setting("from_logits", None), as_given=True, call=self._on_arrays)
        ignored = setting("ignore_index", _IGNORED) if labels.kind in ("classes", None) else None
        self.labels = as_stated(labels._replace(ignored=ignored), loss, model)
        if labels.kind == "classes" and self.labels.ignored != ignored:
            loss = _with(loss, ignore_index=self.labels.ignored)
        self._masks_flags = labels.kind == "binary" and self.labels.ignored is not None
        self._loss = loss = _moved(loss, place) if self.is_known else loss
        self._unreduced = _unreduced(loss)
        self._reduction = None if self._unreduced is loss else setting("reduction", "mean")
        self.may_pad = self.is_known and self._reduction is not None
        takes_mean = labels.kind == "classes" and self._reduction == "mean"
        self._class_weight = _setting(loss, "weight", None) if takes_mean else None
        # torch's own mean over a batch of such a class alone is NaN. Here that batch adds nothing, as an ignored one.
        self._has_weightless_class = self._class_weight is not None and not self._class_weight.all().tolist()
        is_bare = setting("weight", None) is None and not setting("label_smoothing", 0)
        self._is_likelihood = labels.kind == "classes" and is_bare and not labels.log_probabilities

    def is_likelihood(self, are_soft: bool, weights: Any) -> bool:
        """Whether it is the negative log-likelihood of such labels."""
        return self._is_likelihood and not are_soft and weights is None

    def step(self, output: Any, target: Any, weights: Any, real: Any) -> tuple[Any, Any]:
        """What the gradient is taken of, and what `training_scores` needs to know of it."""
        real = _positions(output, target, real)
        is_whole = weights is None and real is None and not (self._masks_flags or self._has_weightless_class)
        if self.is_known and self._reduction == "mean" and is_whole:
            value = self._call(self._loss, output, target)
            return value, value.detach()
        raw = self._call(self._unreduced, output, target)
        values, shares = self._weighted(raw, output, target, weights, real)
        total, count = values.sum(), shares.sum()
        if self._reduction == "sum":
            value = total
        elif self._reduction is None and real is None:
            value = (raw if weights is None else values).mean()
        else:
            value = total / count.clamp(min=1e-30)
        return value, torch.stack([total, count]).detach()

    def of_stack(self, output: Any, target: Any, weights: Any, real: Any, counted: Any) -> tuple[Any, Any]:
        """`step` for each client."""
        real = _both(_positions(output, target, real), counted.view(-1))
        both = self._weighted(self._call(self._unreduced, output, target), output, target, weights, real)
        total, count = (each.reshape(len(counted), -1).sum(1) for each in both)
        value = total if self._reduction == "sum" else total / count.clamp(min=1e-30)
        return value, torch.stack([total.data, count], 1)

    def training_scores(self, batches: Batches, head: int, reported: Array, outputs: Any = None) -> Scores:
        """From each step's mean, or its sum and divisor. A step's rows get equal parts of those."""
        target, lengths = batches.rows.targets[head], batches.lengths
        are_ids = target.dtype.kind == "i" and self.labels.ignored is not None
        are_ids &= outputs is None or target[0].size < outputs[0].size
        ids = target[batches.order] if are_ids else None
        mask = None if ids is None else ids != self.labels.ignored
        if outputs is not None and (real := _positions(outputs, target, batches.rows.real)) is not None:
            mask = _both(mask, real[batches.order])
        if reported.ndim == 2:
            totals, counts = reported.T
        else:
            counts = lengths * target[0].size
            if ids is not None:
                shares = ids != self.labels.ignored
                if self._class_weight is not None:
                    shares = shares * as_array(self._class_weight.double()).take(ids, mode="clip")
                counts = np.add.reduceat(shares.reshape(len(ids), -1).sum(1), lengths.cumsum() - lengths)
            elif self.labels.kind == "classes":
                counts = counts // target.shape[-1]
            # A mean over no positions is NaN.
            totals = np.where(counts > 0, reported, 0) * counts
        losses, counts = (np.repeat(each / lengths, lengths) for each in (totals, counts))
        likelihoods = losses if self.is_likelihood(target.dtype.kind == "f", batches.rows.weights) else None
        return Scores(losses, outputs, mask, counts, likelihoods=likelihoods)

    def scores(self, output: Any, target: Any, weights: Any, real: Any) -> Scores:
        """Of one call in inference mode."""
        real = _positions(output, target, real)
        raw = self._call(self._unreduced, output, target)
        values, shares = self._weighted(raw, output, target, weights, real)
        losses, counts = (as_array(each.reshape(len(output), -1).sum(1)) for each in (values, shares))
        mask = None if (kept := self._mask(output, target, real)) is None else as_array(kept)
        likelihoods = losses if self.is_likelihood(target.is_floating_point(), weights) else None
        return Scores(losses, as_array(widened(output)), mask, counts, likelihoods=likelihoods)

    def as_target(self, output: Any, labels: Any) -> Any:
        """An objective's labels in the type and shape that the batch's own would have."""
        if not self.is_known:
            return labels
        if self.labels.kind != "classes":
            fits = same_values(tuple(labels.shape), tuple(output.shape))
            return (labels.reshape(output.shape) if fits else labels).to(_beyond_bfloat16(output).dtype)
        if not labels.is_floating_point():
            return labels.long()
        if self.labels.class_axis == "last":
            return labels
        # Soft labels have their classes last, unless only the layout of the outputs fits.
        return (
            labels.movedim(1, -1) if labels.shape == output.shape != labels.movedim(-1, 1).shape else labels
        )

    def _are_ids(self, output: Any, target: Any) -> bool:
        return (
            self.labels.ignored is not None
            and target.dtype == torch.int64
            and target.numel() < output.numel()
        )

    def _mask(self, output: Any, target: Any, real: Any) -> Any:
        """The positions that count, or None for all."""
        may_ignore = self._masks_flags or self._are_ids(output, target)
        return _both(target != self.labels.ignored, real) if may_ignore else real

    def _weighted(self, values: Any, output: Any, target: Any, weights: Any, real: Any) -> tuple[Any, Any]:
        """The loss with a first axis of rows, and what each of its values adds to the divisor of a mean."""
        values, mask, rows = widened(values), self._mask(output, target, real), len(output)
        if values.shape[:1] != (rows,) and values.ndim and values.numel() == target.numel():
            values = values.reshape(target.shape)
        if values.shape[:1] != (rows,):
            if weights is not None:
                raise ModelError(
                    "class_weight and sample_weight need a loss that gives a value for each row."
                )
            values = values.mean().expand(rows)
            # One value for the batch: each row takes a part of it by the positions that it has.
            shares = (
                torch.ones_like(values) if mask is None else mask.reshape(rows, -1).sum(1).to(values.dtype)
            )
            return torch.where(shares.sum() > 0, values, 0) * shares, shares
        shares = torch.ones_like(values)
        if mask is not None:
            kept = _fitted(mask, values)
            shares = shares * (_spread(mask.reshape(rows, -1).any(1), values) if kept is None else kept)
            values = torch.where(shares > 0, values, 0)
        if self._class_weight is not None and not target.is_floating_point():
            shares = shares * self._class_weight[target.clamp(0, len(self._class_weight) - 1)]
        if weights is not None:
            if (fitted := _fitted(weights, values)) is None:
                raise ModelError(
                    f"sample_weight has shape {tuple(weights.shape)}, but the loss has {tuple(values.shape)}."
                )
            values = values * fitted
        return values, shares

    def _call(self, loss: Any, output: Any, target: Any) -> Any:
        output = _beyond_bfloat16(output) if self.is_known else output
        if self._masks_flags:
            target = target * (target != self.labels.ignored)
        if self.labels.kind == "classes" and self.labels.class_axis == "last" and output.ndim > 2:
            # As rows, since torch is several times slower over an axis that is not the last in memory.
            values = self._call(loss, output.flatten(0, -2), target.flatten(0, output.ndim - 2))
            return values.reshape(output.shape[:-1]) if values.ndim else values
        if self.labels.kind == "classes" and target.is_floating_point():
            target = target.movedim(-1, 1)
            if self.labels.log_probabilities:
                # Soft labels, as MixUp makes them. A second log-softmax changes nothing.
                weight, reduction = _setting(loss, "weight", None), _setting(loss, "reduction", "mean")
                return functional.cross_entropy(output, target, weight, reduction=reduction)
        return loss(output, target)

    def _on_arrays(self, labels: Array, outputs: Array) -> float:
        # On the CPU, since a GPU does not recover from a loss's failed assertion.
        target = torch.tensor(labels, dtype={"i": torch.int64, "f": torch.float32}.get(labels.dtype.kind))
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return float(self._unreduced(torch.tensor(outputs, dtype=torch.float32), target).mean())


def _wants_outputs(head: Head, loss: Loss, target: Any, rows: Feed) -> bool:
    is_enough = loss.is_likelihood(torch.is_floating_point(target), rows.weights)
    return any(not (is_enough and type(metric) is Perplexity) for metric in head.metrics)


def _is_plain(loss: Any, kind: Any) -> bool:
    """A subclass that only sets options is as well known as its base."""
    return isinstance(loss, kind) and getattr(loss.forward, "__func__", None) is kind.forward


def _positions(output: Any, target: Any, real: Any) -> Any:
    """`Feed.real` if this head has a label for each position, and otherwise None."""
    return real if real is not None and output.ndim > 2 and target.shape[1:2] == real.shape[1:] else None


def _both(kept: Any, real: Any) -> Any:
    if kept is None or real is None:
        return real if kept is None else kept
    return kept & _spread(real, kept)


def _fitted(part: Any, values: Any) -> Any:
    """A mask or weights in a shape that lines up with the values, or None if there is none."""
    if part.shape == values.shape[: part.ndim]:
        return _spread(part, values)
    return part.reshape(values.shape) if same_values(tuple(part.shape), tuple(values.shape)) else None


def widened(values: Any) -> Any:
    return values if values.dtype == torch.float64 else values.float()


def _beyond_bfloat16(values: Any) -> Any:
    return values.float() if values.dtype == torch.bfloat16 else values


def _resolved(loss: Any) -> Any:
    if isinstance(loss, str):
        if loss.removesuffix("_loss") not in _NAMES:
            raise SettingError(f"loss: torch has none called {quoted(loss)}. Use one of {', '.join(_NAMES)}.")
        return _NAMES[loss.removesuffix("_loss")]
    if isinstance(loss, type):
        raise SettingError(f"loss must be an object, not a class. Write {loss.__name__}().")
    if str(getattr(loss, "__module__", "")).startswith("keras."):
        raise SettingError("loss is Keras's, but the model is a torch module. Use one from torch.nn.")
    return loss


def _moved(loss: Any, place: Any) -> Any:
    """The loss with its own tensors, such as class weights, on this device. The user's stays where it is."""
    if isinstance(loss, partial):
        moved = {name: value.to(place) for name, value in loss.keywords.items() if torch.is_tensor(value)}
        return partial(loss, **moved)
    if isinstance(loss, nn.Module):
        attributes = (
            value for part in loss.modules() for value in vars(part).values() if torch.is_tensor(value)
        )
        if any(each.device != place for each in (*loss.parameters(), *loss.buffers(), *attributes)):
            return duplicate(loss, place)
    return loss


def _setting(loss: Any, name: str, default: Any) -> Any:
    return (loss.keywords if isinstance(loss, partial) else {}).get(name, getattr(loss, name, default))


def _unreduced(loss: Any) -> Any:
    """The loss with its reduction off, where it is torch's own and that reduction is a mean or a sum."""
    function = loss.func if isinstance(loss, partial) else loss
    if not str(getattr(getattr(function, "forward", function), "__module__", "")).startswith("torch.nn."):
        return loss
    if _setting(loss, "reduction", "mean") not in ("mean", "sum"):
        return loss
    takes_it = isinstance(loss, nn.Module) or "reduction" in inspect.signature(function).parameters
    return _with(loss, reduction="none") if takes_it else loss


def _with(loss: Any, **settings: Any) -> Any:
    """One of torch's own with other settings. The user's stays as it is."""
    if not isinstance(loss, nn.Module):
        return partial(loss, **settings)
    twin = copy.copy(loss)
    vars(twin).update(settings)
    return twin


def _spread(leading: Any, values: Any) -> Any:
    return leading[(..., *[None] * (values.ndim - leading.ndim))]
