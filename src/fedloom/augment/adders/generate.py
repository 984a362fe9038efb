"""Rows from a generative model."""

import math
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from fedloom.augment import ranges
from fedloom.augment.adders import base, networks
from fedloom.augment.adders.base import ByClass, Count, Labels, features_of, row_classes
from fedloom.augment.adders.networks import BATCH_SIZES, Conditioning, Network, NoiseNetwork, Sampler
from fedloom.augment.images import reshape_rows
from fedloom.augment.ranges import Range
from fedloom.augment.steps import Context, columns_read, targets_of
from fedloom.backend import is_keras
from fedloom.data.examples import SYNTHETIC, Array, Examples, count_rows
from fedloom.data.federation import Federation
from fedloom.data.limits import MAX_CLASSES
from fedloom.errors import DataError, SettingError, quoted, whole_number

_OUTPUT = "The generator's output"
_FRUITLESS_BATCHES = 8
_CLIENTS_READ = 64


@dataclass(frozen=True, eq=False)
class Generate(ByClass):
    """Add rows from a trained generator, in the client's own shape and type. The generator is never changed.

    With `labels="missing"` this is FAug (Jeong et al. 2018).

    Networks run in inference mode, on batches that are padded to 16, 64 or 256 rows. A function that draws its own
    noise has to name its second parameter `rng`. A model with a second target, or a second input that varies within a
    client, needs `Add` instead.

    Args:
        generator: One of `fl.generative`; a function `(labels, rng) -> rows`; or a Keras model, torch module
            or function that takes normal noise, and labels if it is conditional.
        labels: "all", "missing" (those that the client lacks), "own", a class id, or a list. The default is
            "all" for a conditional generator. Any other needs its one class here, or a `labeler`.
        count: A number of rows (20) or a fraction of the client's real rows (0.5), spread evenly over the
            labels; or "balance", to bring each up to the client's largest class.
        output_range: The generator's range, such as (-1, 1), to be mapped onto the data's. Reversed, as
            (1, -1), it swaps black and white.
        value_range: The range of the clients' values. By default 0..1, -1..1 or 0..255, whichever a sample of
            the clients shows.
        noise_shape: The shape of one row of noise. A Keras model with declared inputs needs none.
        conditioning: How labels reach a network: as a second input of "ids" or "one_hot" rows; one-hot and
            "joined" to the end of the noise; or "none". By default, read from its inputs.
        num_classes: How many classes the generator knows, where neither it nor the model being trained says.
        labeler: A Keras model, torch module or function from rows to class scores or ids, which labels what
            the generator makes. Rows of a class that is not wanted are drawn again.
        column: The column to fill, where it is not the model's first input. Sample weights are 1, and columns
            that the model does not read are copied from the client's own rows.
    """

    generator: Any = field(repr=False)
    _: KW_ONLY
    labels: Labels | None = None
    count: Count = 1.0
    output_range: Range | None = None
    value_range: Range | None = None
    noise_shape: int | Sequence[int] | None = None
    conditioning: Conditioning | None = None
    num_classes: int | None = None
    labeler: Any = field(default=None, repr=False)
    column: str | None = None
    _source: Sampler | NoiseNetwork = field(init=False, repr=False)
    _labeler: Network = field(init=False, repr=False)
    _seen_range: Range | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        for name, value in (("generator", self.generator), ("labeler", self.labeler)):
            if not callable(value) and (value is not None or name == "generator"):
                raise SettingError(f"{name} must be a model or a function, not {type(value).__name__}.")
        super().__post_init__()
        if isinstance(self.labels, tuple):
            whole_number("Each of labels", self.labels[0], 0)
        if self.num_classes is not None:
            whole_number("num_classes", self.num_classes, 1, MAX_CLASSES)
        for name in ("output_range", "value_range"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, ranges.checked_range(given, name, either_way=True))
        if self.value_range and not self.output_range:
            raise SettingError("value_range is what output_range is mapped onto, so give output_range too.")
        source = (
            Sampler(self.generator, self.num_classes)
            if "rng" in networks.required_parameters(self.generator)
            else NoiseNetwork(self.generator, self.conditioning, self.noise_shape, self.num_classes)
        )
        object.__setattr__(self, "_source", source)
        object.__setattr__(self, "_labeler", Network(self.labeler, "labeler"))
        one_label = isinstance(self.labels, tuple) and len(self.labels) == 1
        if not (source.conditional or one_label or self.labeler is not None):
            raise SettingError(
                "The generator takes only noise, so the labels of its rows are unknown. Give its one class "
                '(labels=3) or a model that labels them (labeler=), or conditioning="joined" if its input is '
                "noise followed by a one-hot label."
            )
        if source.classes is not None:
            self._check_offered(np.asarray(source.classes), "the generator")

    def _rows(self, examples: Examples, context: Context) -> Examples:
        name, rng = self.column or context.inputs[0], context.rng
        own, held = features_of(examples, name), row_classes(examples, context.label)
        own_labels = examples[context.label]
        _check_unmade(examples, name, context)
        num_classes = own_labels.shape[1] if base.is_one_hot(own_labels) else context.num_classes

        if self.labels is None and self.count != "balance" and not self._source.conditional:
            # Only the labeler knows the classes, and any will do.
            rows = self._make(np.zeros(self._count_for(examples), int), own, None, rng)
            classes = self._classify(rows, rng)
        else:
            classes = self._plan(held, self._offered(held, num_classes), examples, rng)
            make = self._make if self.labeler is None else self._rejection_sample
            rows = make(classes, own, num_classes, rng)
        made = {name: rows, context.label: base.labels_like(classes, own_labels)}
        if (weight := context.sample_weight) is not None and weight in examples:
            made[weight] = np.ones((len(rows), *examples[weight].shape[1:]), examples[weight].dtype)
        return base.complete(made, examples, rng)

    def _offered(self, held: Array, num_classes: int | None) -> Array:
        """The classes that the generator can make, and that the data can have."""
        if isinstance(self.labels, tuple):
            return np.asarray(self.labels)
        if self._source.classes is not None:
            known = np.asarray(self._source.classes)
            return known[known < num_classes] if num_classes else known
        if num_classes:
            return np.arange(whole_number("The number of classes", num_classes, 1, MAX_CLASSES))
        if self.labels == "own":
            return np.unique(held)
        raise SettingError("Generate cannot tell how many classes there are. Give num_classes=.")

    def _make(self, classes: Array, own: Array, num_classes: int | None, rng: np.random.Generator) -> Array:
        """A row for each class, in the shape, range and type of the client's `own`."""
        if not len(classes):
            return own[:0]
        rows = reshape_rows(self._source(classes, num_classes, rng), own.shape[1:], _OUTPUT)
        if self.output_range is None:
            fix = "Give the generator's range, as in output_range=(-1, 1), to have it mapped onto the data's."
            ranges.check_same_range(rows, own, _OUTPUT, fix)
        else:
            rows = _rescaled(rows, self.output_range, self.value_range or self._range_for(own))
        if not self.value_range and ranges.are_negatives(rows, own, self._seen_range):
            raise DataError(
                "The generator's images look like negatives of the clients'. To swap black and white, reverse "
                "output_range, as in output_range=(1, -1). If they are right, give value_range= too."
            )
        return ranges.cast(rows, own.dtype)

    def _range_for(self, own: Array) -> Range:
        low, high = self._seen_range or _shown_range([own])
        if ranges.overshoots(own, (low, high)):
            raise DataError(
                f"Its values run {ranges.span(own)}, but other clients' lie in {low:g}..{high:g}. Give "
                "value_range=(low, high)."
            )
        return low, high

    def _classify(self, rows: Array, rng: np.random.Generator) -> Array:
        if not len(rows):
            return np.zeros(0, int)
        if is_keras(self.labeler) and getattr(self.labeler, "inputs", None):
            shape = tuple(self.labeler.inputs[0].shape[1:])
            rows = rows if None in shape else reshape_rows(rows, shape, "The labeler's input")
        scores = self._labeler([rows], rng).reshape(len(rows), -1)
        if scores.shape[1] > 1:
            return np.asarray(scores.argmax(axis=1))
        if np.array_equal(scores, scores.astype(int)):
            return scores[:, 0].astype(int)
        if scores.min() < 0 or scores.max() > 1:
            raise DataError("A labeler with one output must give class ids or probabilities. Add a sigmoid.")
        return (scores[:, 0] > 0.5).astype(int)

    def _rejection_sample(
        self, wanted: Array, own: Array, num_classes: int | None, rng: np.random.Generator
    ) -> Array:
        """Draw until the labeler has found a row of each wanted class."""
        rows, found = np.empty((len(wanted), *own.shape[1:]), own.dtype), np.zeros(len(wanted), bool)
        fruitless = 0
        while not found.all() and fruitless < _FRUITLESS_BATCHES:
            batch = self._make(np.resize(wanted[~found], BATCH_SIZES[-1]), own, num_classes, rng)
            classes, fruitless = self._classify(batch, rng), fruitless + 1
            for value in np.intersect1d(classes, wanted[~found]):
                fitting = batch[classes == value]
                places = np.flatnonzero(~found & (wanted == value))[: len(fitting)]
                rows[places], found[places], fruitless = fitting[: len(places)], True, 0
        if not found.all():
            raise DataError(
                f"The labeler finds no rows of class {np.unique(wanted[~found]).tolist()} among "
                f"{_FRUITLESS_BATCHES * BATCH_SIZES[-1]:,} that the generator made. List the classes that it "
                "can make in labels=."
            )
        return rows


def for_clients(step: Generate, clients: Federation, inputs: Sequence[str]) -> Generate:
    """The step with one range for all clients, since one dark or bright client does not show it."""
    if step.output_range is None or step.value_range is not None:
        return step
    ids, name = clients.client_ids, step.column or inputs[0]
    sample = (clients.peek(client_id) for client_id in ids[:: max(1, math.ceil(len(ids) / _CLIENTS_READ))])
    columns = (features_of(rows, name, "Generate") for rows in sample if count_rows(rows))
    settled = copy(step)
    object.__setattr__(settled, "_seen_range", _shown_range(columns))
    return settled


def _shown_range(columns: Iterable[Array]) -> Range:
    """The usual range that these values have together."""
    ends = [np.array([np.fmin.reduce(each, axis=None), np.fmax.reduce(each, axis=None)]) for each in columns]
    values = np.concatenate(ends or [np.array(ranges.UNIT)])
    # Sensors of 10 to 14 bits are stored as uint16 too.
    if not (found := ranges.usual_range(values)) or (values.dtype == np.uint16 and 1 < values.max() < 2**14):
        raise DataError(
            f"The clients' values run {ranges.span(values)}, which does not show what Generate's output_range "
            "should be mapped onto. Give value_range=(low, high)."
        )
    return found


def _rescaled(rows: Array, output_range: Range, value_range: Range) -> Array:
    """One range mapped onto the other, end to end, with what overshoots clipped."""
    low, high = sorted(output_range)
    if ranges.refute(rows, (low, high)):
        raise DataError(
            f"{_OUTPUT} runs {ranges.span(rows)}, but output_range says from {low:g} to {high:g}. "
            "output_range is the generator's own range; value_range is the clients'."
        )
    shares = np.clip((rows - output_range[0]) / (output_range[1] - output_range[0]), 0, 1)
    return np.asarray(value_range[0] + shares * (value_range[1] - value_range[0]))


def _check_unmade(examples: Examples, name: str, context: Context) -> None:
    """Values from other rows would not belong to a new one. An input that the client never varies does."""
    for other in columns_read(examples, context):
        if other in (name, context.label, context.sample_weight, SYNTHETIC):
            continue
        column = examples[other]
        if other in targets_of(context) or not all(np.array_equal(row, column[0]) for row in column):
            raise DataError(
                f"The generator makes {quoted(name)} for a class, but the model or its preprocess may read "
                f"{quoted(other)} too. Make every such column in a function, with fl.augment.Add."
            )
