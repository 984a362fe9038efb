"""Optimizers that count a client's steps: gradient accumulation, and a rate that changes from step to step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedloom.errors import SettingError, whole_number
from fedloom.optim.optimizer import LOCAL_STEPS, Optimizer, check_optimizer
from fedloom.trees import Nest, Tree, each, namespace, zeros_like

_ENDLESS = 2.0**24
"""Stands for the steps until a client's training gives them. float32 counts no further."""


@dataclass(frozen=True)
class _Counting(Optimizer):
    optimizer: Optimizer

    def __post_init__(self) -> None:
        check_optimizer("optimizer", self.optimizer)

    @property
    def elementwise(self) -> bool:
        return self.optimizer.elementwise

    def extras(self, round: int) -> Nest:
        return self.optimizer.extras(round) | {LOCAL_STEPS: _ENDLESS}

    def init(self, parameters: Tree) -> Nest:
        xp = namespace(next(iter(parameters.values())))
        return {"done": xp.zeros((), dtype=xp.float32), "inner": self.optimizer.init(parameters)}


@dataclass(frozen=True)
class Accumulate(_Counting):
    """Gradient accumulation: one step of `optimizer` for every `batches` batches, on the mean of their gradients.

    A client's last step takes the batches that are left, so none is lost.
    """

    batches: int

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "batches", whole_number("batches", self.batches))

    def init(self, parameters: Tree) -> Nest:
        state = super().init(parameters)
        return state | {"held": state["done"] * 0, "sum": zeros_like(parameters)}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        done, held = state["done"] + 1, state["held"] + 1
        xp, total = namespace(done), each(lambda g, old: old + g, gradients, state["sum"])
        batches = 0 * done + extras[LOCAL_STEPS]
        inner = extras | {LOCAL_STEPS: (batches + self.batches - 1) // self.batches}
        moved, after = self.optimizer.step(each(lambda g: g / held, total), state["inner"], parameters, inner)

        # Compiled steps cannot branch, so the step is always worked out, and kept only when it is due.
        def when_due(new: Any, old: Any) -> Any:
            if isinstance(new, Mapping):
                return each(when_due, new, old)
            return xp.where((held >= self.batches) | (done >= batches), new, old)

        emptied = {"held": 0 * held, "sum": zeros_like(total), "inner": after}
        waiting = {"held": held, "sum": total, "inner": state["inner"]}
        return when_due(moved, parameters), when_due(emptied, waiting) | {"done": done}


@dataclass(frozen=True)
class Warmup(_Counting):
    """A client's rate rises evenly over its first `steps` steps, in every round: step t has `(t + 1) / steps` of it.

    With `decay`, "linear" or "cosine", it then falls, and would reach 0 after the client's last step.
    """

    steps: int
    decay: Literal["linear", "cosine"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "steps", whole_number("steps", self.steps, 0))
        if self.decay not in (None, "linear", "cosine"):
            raise SettingError(f'decay must be "linear", "cosine" or None, not {self.decay!r}.')

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        done = state["done"]
        xp, one = namespace(done), 0 * done + 1
        late = (done - self.steps) / xp.maximum(one * extras[LOCAL_STEPS] - self.steps, one)
        falling = one if self.decay is None else 1 - late
        if self.decay == "cosine":
            falling = (1 + xp.cos(math.pi * late)) / 2
        rate = extras["learning_rate"] * xp.where(done < self.steps, (done + 1) / max(self.steps, 1), falling)
        moved, inner = self.optimizer.step(
            gradients, state["inner"], parameters, extras | {"learning_rate": rate}
        )
        return moved, {"done": done + 1, "inner": inner}
