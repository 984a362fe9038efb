"""The user's module: how it is called on rows, and how it holds other weights for a while."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from fedloom.data.examples import Array
from fedloom.engines.calling import by_head, explaining_model
from fedloom.engines.device import Device
from fedloom.engines.engine import Feed, Job, RowSpec
from fedloom.engines.model import Model
from fedloom.engines.torch.frozen import shared_frozen, viewing
from fedloom.engines.torch.hardware import Hardware, device_of
from fedloom.engines.torch.hugging_face import is_as_loaded
from fedloom.engines.torch.losses import Losses
from fedloom.engines.torch.snapshot import Snapshot
from fedloom.engines.torch.tensors import Stacked, as_array, copied, equal, merged, viewed
from fedloom.engines.torch.weights import all_tensors, named_tensors
from fedloom.errors import ModelError, SettingError, quoted
from fedloom.global_generators import SEEDING
from fedloom.trees import Nest, Tree, read_only


def works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except Exception:
        return False
    return True


def on_row_twice(module: Any, function: Callable[[Any], Any], inputs: Any) -> Any:
    """`function(inputs)` of a single row, given twice: BatchNorm refuses one row, and `squeeze()` loses its axis."""
    with ExitStack() as undo:
        for part in module.modules():
            # One row has no variance, which BatchNorm must not take for an estimate.
            if isinstance(part, _BatchNorm):
                undo.callback(setattr, part, "momentum", part.momentum)
                part.momentum = 0.0
        outputs = function(tree_map_only(torch.Tensor, lambda x: torch.cat([x, x]) if x.ndim else x, inputs))
    return tree_map_only(torch.Tensor, lambda y: y[:1] if y.shape[:1] == (2,) else y, outputs)


class TorchNet:
    """The module and its losses. Its weights, and which parts are frozen or held in `eval()`, are read once."""

    def __init__(
        self, model: Model, module: Any, inputs: Sequence[RowSpec] | None, seed: int, device: Device | None
    ) -> None:
        self.model, self.module = model, module
        self.roots = [module, *(head.loss for head in model.heads)]
        # Another thread's simulation may be training the same module.
        with SEEDING:
            self.home, self.was_training = device_of(module), module.training
            self._held = [name for name, part in module.named_modules() if module.training > part.training]
            self._held = [] if is_as_loaded(module) else self._held
            self._floats = [x.dtype for x in module.parameters() if x.is_floating_point()] or [torch.float32]
            self.is_lazy = any(map(nn.parameter.is_lazy, all_tensors(module).values()))
            self._frozen = {} if self.is_lazy else shared_frozen(module)
        for loss in self.roots[1:]:
            own = set(loss.parameters()) - set(module.parameters()) if isinstance(loss, nn.Module) else ()
            if any(each.requires_grad for each in own):
                raise SettingError(
                    "The loss has parameters of its own, which would not be trained. Make it a part of the model, "
                    "as in net.criterion = loss, or freeze them with requires_grad_(False)."
                )
        self.hardware = Hardware(device, self.home)
        self.losses = Losses(model, self.hardware.place)
        # By an input's position and type: whether the module takes it as it is.
        self._uncast: dict[tuple[int, np.dtype[Any]], bool] = {}
        self._built: Snapshot | None = None
        if self.is_lazy:
            self._built = self._build(inputs, seed)
        with self.holding({}, 0, runs=False):
            self.parameters = tuple(name for name, each in module.named_parameters() if each.requires_grad)
            self.originals = [] if self.is_lazy else list(self.parameters_of(module).values())
            self.initial_weights = {name: self._first(name, x) for name, x in named_tensors(module).items()}

    @contextmanager
    def holding(self, weights: Tree, seed: int, *, runs: bool = True) -> Iterator[None]:
        """The module with these weights, which are only read, and afterwards exactly as it was.

        One thread of the process has it at a time, as it has the global generators that the module may draw from.
        Unless it `runs`, the module stays on the device where it is.
        """
        with self.hardware.in_use(), self.hardware.seeded(seed), ExitStack() as undo:
            if self._built:
                undo.callback(Snapshot(self.roots).restore)
                self._built.restore()
            pairs = self._paired(weights)
            # A frozen backbone is neither saved nor loaded.
            twins = pairs if weights else self._paired(self._frozen)
            kept = {id(own): new for own, new in twins if own.device == new.device and equal(own, new)}
            snapshot = Snapshot(self.roots, kept)
            undo.callback(snapshot.restore)
            for tensor in snapshot.tensors:
                if not nn.parameter.is_lazy(tensor) and tensor.is_leaf:
                    tensor.grad = None
            self._move(snapshot.tensors, self.hardware.place if runs else self.home)
            # In place, so that every view of a weight follows it.
            for own, new in pairs:
                if id(own) not in kept:
                    own.data.copy_(new.to(own.device))
            if weights:
                trained = set(self.parameters)
                for name, parameter in self.module.named_parameters():
                    parameter.requires_grad = name in trained
            yield

    def placed(self, array: Array) -> Any:
        """A tensor of a weight, on the device. Writing to it changes nothing else."""
        for name, twin in self._frozen.items() if self.hardware.place.type == "cpu" else ():
            if array is self.initial_weights[name]:
                return twin._lazy_clone()
        return copied(array, self.hardware.place)

    def parameters_of(self, module: Any) -> Tree:
        found = all_tensors(module)
        return {name: found[name] for name in self.parameters}

    def set_mode(self, module: Any, *, training: bool) -> None:
        """Training mode leaves out the parts that the user put in `eval()` while the whole was not."""
        module.train() if training else module.eval()
        parts = dict(module.named_modules()) if training and self._held else {}
        for name in parts.keys() & self._held:
            parts[name].training = False

    def tensor(self, column: Array) -> Any:
        """A column on the device, in the types that torch expects: indices of 64 bits, and floats like the weights."""
        column = (
            column.astype(np.int64) if column.dtype in (np.int16, np.int32, np.uint16, np.uint32) else column
        )
        tensor = viewed(column, self.hardware.place)
        return self.floats(tensor) if column.dtype.kind == "f" else tensor

    def floats(self, tensor: Any) -> Any:
        return tensor if tensor.dtype == self._floats[0] else tensor.to(self._floats[0])

    def tensors(self, rows: Feed) -> Feed:
        """`tensor` of each column, but for the inputs that the module takes as they are."""
        if self._floats[0] == torch.bfloat16:
            return self._beside_bfloat16(rows)
        if not self._uncast:
            return rows.map(self.tensor)
        return rows._replace(inputs=()).map(self.tensor)._replace(inputs=self._inputs(rows))

    def _beside_bfloat16(self, rows: Feed) -> Feed:
        """Known losses and weights work in float32, since three digits are too few for a label."""

        def wide(column: Array) -> Any:
            return (
                viewed(column, self.hardware.place).float()
                if column.dtype.kind == "f"
                else self.tensor(column)
            )

        pairs = zip(rows.targets, self.losses.are_known, strict=False)
        targets = tuple(wide(target) if is_known else self.tensor(target) for target, is_known in pairs)
        weights = None if rows.weights is None else wide(rows.weights)
        rest = Feed((), (), None, rows.real, rows.others).map(self.tensor)
        return rest._replace(inputs=self._inputs(rows), targets=targets, weights=weights)

    def _inputs(self, rows: Feed) -> tuple[Any, ...]:
        return tuple(
            viewed(x, self.hardware.place) if self._uncast.get((at, x.dtype)) else self.tensor(x)
            for at, x in enumerate(rows.inputs)
        )

    def extras(self, jobs: Sequence[Job]) -> Nest:
        """An optimizer's, as its step takes them. A rate that all share stays a number, to be read at no cost."""

        def convert(leaf: Any) -> Any:
            return self.tensor(np.asarray(leaf)) if isinstance(leaf, np.ndarray | np.generic) else leaf

        found = merged([job.extras for job in jobs], convert)
        is_shared = not isinstance(found["learning_rate"], Stacked)
        return found | {"learning_rate": jobs[0].extras["learning_rate"]} if is_shared else found

    def choose_casts(self, module: Any, inputs: Sequence[RowSpec]) -> None:
        """A module that casts a column itself, as in `(seconds - 1.7e9).float()`, gets every digit of it."""
        for at, (_, kind) in enumerate(inputs):
            differs = kind.kind == "f" and getattr(torch, kind.name) != self._floats[0]
            if differs and (at, kind) not in self._uncast:
                self._uncast[at, kind] = True
                try:
                    outputs = self.call_on_filler(module, inputs)
                    self._uncast[at, kind] = all(each.dtype in self._floats for each in outputs)
                except ModelError:
                    self._uncast[at, kind] = False

    def arguments(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A list of input columns is passed by position, and a dict by name."""
        if isinstance(names := self.model.inputs, Mapping) and len(inputs) <= len(names):
            return (), dict(zip(names, inputs, strict=False))
        return tuple(inputs), {}

    def call(self, module: Any, inputs: Sequence[Any], *, twice: bool = False) -> list[Any]:
        """Each head's output. `twice` is for a single row."""
        if twice:
            return list(on_row_twice(module, lambda both: self.call(module, both), inputs))
        with explaining_model(self.model, [each.shape[1:] for each in inputs], advice=_advice(inputs)):
            positional, named = self.arguments(inputs)
            return self.by_head(self.hardware.autocast(module, *positional, **named), len(inputs[0]))

    def by_head(self, outputs: Any, rows: int) -> list[Any]:
        found = by_head(self.model, outputs)
        for output in found:
            if output.shape[:1] != (rows,):
                raise ModelError(
                    f"the model gave outputs of shape {tuple(output.shape)} for {rows} rows. "
                    "Rows must come first: for a recurrent layer, set batch_first=True."
                )
        return found

    def call_on_filler(self, module: Any, inputs: Sequence[RowSpec]) -> list[Any]:
        """`call` on rows of ones, which are good ids and lengths too; or of zeros, if those fail."""

        def call(fill: Callable[..., Array]) -> list[Any]:
            rows = Feed(tuple(fill((2, *shape), kind) for shape, kind in inputs), (), None)
            return self.call(module, self.tensors(rows).inputs)

        with torch.no_grad():
            try:
                return call(np.ones)
            except ModelError:
                return call(np.zeros)

    def _build(self, inputs: Sequence[RowSpec] | None, seed: int) -> Snapshot:
        """The module with its lazy layers built. The user's stays lazy."""
        if inputs is None:
            raise ModelError(
                "The model has lazy layers, and the simulation has no clients to build them on. "
                "Call it once on a batch."
            )
        with self.holding({}, seed):
            modes = [(part, part.training) for part in self.module.modules()]
            self.call_on_filler(self.module.eval(), inputs)
            for part, training in modes:
                part.training = training
            return Snapshot(self.roots)

    def _first(self, name: str, tensor: Any) -> Array:
        if nn.parameter.is_lazy(tensor):
            raise ModelError(f"The lazy weight {quoted(name)} is never used. Remove its layer, or size it.")
        if name in self._frozen:
            return viewing(self._frozen[name])
        if tensor.is_complex() and name in self.parameters:
            raise ModelError(
                f"The parameter {quoted(name)} is complex. Keep it as torch.view_as_real gives it."
            )
        first: Array = read_only(as_array(tensor.data.clone()))
        return first

    def _paired(self, weights: Tree) -> list[tuple[Any, Any]]:
        found = all_tensors(self.module)
        for name, new in weights.items():
            if name not in found or (found[name].shape, found[name].dtype) != (new.shape, new.dtype):
                raise ModelError(
                    f"The model's weight {quoted(name)} was removed, resized or cast after the simulation was "
                    "made. Make a new simulation, or change a copy of the model."
                )
        return [(found[name], new) for name, new in weights.items()]

    def _move(self, tensors: Iterable[Any], place: Any) -> None:
        """To the device, and out of memory that other processes see. Tensors that share memory go on doing so."""
        home, moved = self.home, dict[int, Any]()
        for tensor in tensors:
            if nn.parameter.is_lazy(tensor):
                tensor.data = tensor.data.to(place)
            elif tensor.device == home and (place != home or (tensor.is_cpu and tensor.is_shared())):
                storage = tensor.untyped_storage()
                if storage.data_ptr() not in moved:
                    whole = torch.empty(0, dtype=torch.uint8, device=home).set_(storage)
                    moved[storage.data_ptr()] = whole.to(place, copy=True).untyped_storage()
                tensor.data = torch.empty(0, dtype=tensor.dtype, device=place).set_(
                    moved[storage.data_ptr()], tensor.storage_offset(), tensor.shape, tensor.stride()
                )
        for part in self.module.modules() if moved else ():
            if isinstance(part, nn.RNNBase):
                part.flatten_parameters()


def _advice(inputs: Sequence[Any]) -> str:
    """For images as files hold them, which torch's layers do not take."""
    first = inputs[0]
    advice = ""
    if first.ndim == 4 and first.shape[-1] in (1, 3, 4) and first.shape[1] > 4:
        advice += ' torch takes channels first: np.moveaxis(batch["x"], -1, 1).'
    if first.dtype == torch.uint8:
        advice += ' torch takes floats, not bytes: batch["x"] / np.float32(255).'
    return advice
