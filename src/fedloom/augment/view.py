"""A federation as augmentation leaves it, to look at or to save."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from fedloom.augment.pipeline import Pipeline
from fedloom.augment.steps import Step
from fedloom.augment.transforms.base import BuiltIn
from fedloom.augment.transforms.mixing import CutMix, MixUp
from fedloom.data.examples import Examples, copy, count_rows
from fedloom.data.federation import Federation
from fedloom.data.limits import MAX_CLASSES
from fedloom.data.views import Changed
from fedloom.errors import SettingError, whole_number
from fedloom.processes import ProcessLock

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def apply(
    clients: Federation,
    steps: Iterable[Step],
    seed: int = 0,
    round: int = 0,
    *,
    label: str = "y",
    inputs: str | Sequence[str] = "x",
    num_classes: int | None = None,
    masks: Sequence[str] = (),
    ignore: int | None = None,
) -> Federation:
    """The clients with their added rows, as in training, and one draw of the transforms.

    A boolean `synthetic` column marks the added rows. `label` and `inputs` are the model's `target` and
    `inputs`, and `masks` and `ignore` its own. `num_classes` defaults to the number of `clients.classes`;
    without those, steps that may need it have every client's labels read once. Pass it if the last
    classes are on no client.
    """
    if not isinstance(clients, Federation):
        raise SettingError(
            f"apply needs a federation, not {type(clients).__name__}. Make one with fl.from_clients, or use "
            "fl.augment.Augmenter for bare images."
        )
    if num_classes is not None:
        whole_number("num_classes", num_classes, 1, MAX_CLASSES)
    elif clients.classes is not None and label == "y":
        num_classes = len(clients.classes)
    inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
    masks = (masks,) if isinstance(masks, str) else tuple(masks)
    pipeline = Pipeline(steps, seed, num_classes, label=label, inputs=inputs, masks=masks, ignore=ignore)
    pipeline.check_clients(clients)
    source = Augmented(clients, pipeline, label, whole_number("round", round, 0))
    return Federation(source, classes=clients.classes, encoding=clients.encoding)


def plot(
    clients: Federation,
    steps: Iterable[Step],
    client_id: str | None = None,
    *,
    seed: int = 0,
    round: int = 0,
    label: str = "y",
    inputs: str = "x",
    num_classes: int | None = None,
    layout: str | None = None,
) -> "Figure":
    """One client, by default the first, before and after `apply`: its images, and its rows of each class.

    Synthetic rows are marked. Show the figure in a notebook, or `savefig` it.
    """
    from fedloom.augment.picture import draw

    augmented = apply(clients, steps, seed, round, label=label, inputs=inputs, num_classes=num_classes)
    if not clients:
        raise SettingError("There is nothing to plot: the federation has no clients.")
    client_id = clients.client_ids[0] if client_id is None else client_id
    names = clients.classes if label == "y" else None
    return draw(client_id, clients.peek(client_id), augmented.peek(client_id), inputs, label, names, layout)


class Augmented(Changed):
    def __init__(self, clients: Federation, pipeline: Pipeline, label: str, round: int) -> None:
        super().__init__(clients.source)
        self._clients, self._pipeline, self._label, self._round = clients, pipeline, label, round
        self._lock = ProcessLock()
        self._uncounted = pipeline.num_classes is None and any(
            isinstance(each.step, MixUp | CutMix) or not isinstance(each.step, BuiltIn)
            for each in pipeline.steps
        )

    def read(self, client_id: str) -> Examples:
        examples = self.parent.read(client_id)
        with self._lock:
            if self._uncounted:
                self._pipeline.num_classes = _count_classes(self._clients, self._label)
                self._uncounted = False
            rows = copy(self._pipeline.add(examples, client_id, self._round))
            return self._pipeline.transform(rows, [count_rows(rows)], client_id, self._round)

    def size(self, client_id: str) -> int | None:
        return None if self._pipeline.adds else self.parent.size(client_id)


def _count_classes(clients: Federation, label: str) -> int | None:
    """One more than the largest label, where the labels are class ids."""
    largest = -1
    for client_id in clients:
        if not count_rows(rows := clients.peek(client_id)):
            continue
        labels = rows.get(label)
        if labels is None or labels.dtype.kind not in "iub" or labels.size != len(labels):
            return None
        largest = max(largest, int(labels.max()))
    return max(largest + 1, 2)
