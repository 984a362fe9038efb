"""The standard update rules, with the arithmetic of TensorFlow Federated."""

from dataclasses import dataclass
from typing import Any

from fedloom.errors import real_number
from fedloom.optim.optimizer import LearningRate, Optimizer, rate_at
from fedloom.trees import Nest, Tree, each, namespace, zeros_like


@dataclass(frozen=True)
class _Rule(Optimizer):
    learning_rate: LearningRate

    def __post_init__(self) -> None:
        if not callable(self.learning_rate):
            self._check("learning_rate")

    def _check(self, *names: str, high: float = float("inf"), ends: str = "[)") -> None:
        for name in names:
            # A plain float, since NumPy's float64 would widen the weights.
            object.__setattr__(self, name, real_number(name, getattr(self, name), 0, high, ends=ends))

    def extras(self, round: int) -> Nest:
        return {"learning_rate": rate_at(self.learning_rate, round)}


@dataclass(frozen=True)
class SGD(_Rule):
    """Gradient descent: `a = momentum * a + g`, then `w -= learning_rate * a`."""

    momentum: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("momentum", high=1)

    def init(self, parameters: Tree) -> Nest:
        return {"velocity": zeros_like(parameters)} if self.momentum else {}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        if self.momentum:
            gradients = each(lambda g, a: self.momentum * a + g, gradients, state["velocity"])
            state = {"velocity": gradients}
        return each(lambda w, a: w - extras["learning_rate"] * a, parameters, gradients), state


@dataclass(frozen=True)
class Adam(_Rule):
    """Adam (Kingma and Ba, 2015): `w -= rate * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + epsilon)`.

    `epsilon` sits where Keras and TensorFlow Federated put it; PyTorch corrects `v` for bias first.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("beta_1", "beta_2", high=1)
        self._check("epsilon", ends="()")

    def init(self, parameters: Tree) -> Nest:
        xp = namespace(next(iter(parameters.values())))
        count = xp.zeros((), dtype=xp.float32)
        return {"count": count, "mean": zeros_like(parameters), "square": zeros_like(parameters)}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        count = state["count"] + 1
        xp = namespace(count)
        mean = each(lambda g, m: m + (1 - self.beta_1) * (g - m), gradients, state["mean"])
        square = each(self._square, gradients, state["square"])
        rate = extras["learning_rate"] * xp.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        moved = each(lambda w, m, v: w - rate * m / (xp.sqrt(v) + self.epsilon), parameters, mean, square)
        return moved, {"count": count, "mean": mean, "square": square}

    def _square(self, g: Any, v: Any) -> Any:
        return v + (1 - self.beta_2) * (g * g - v)


@dataclass(frozen=True)
class AdamW(Adam):
    """AdamW (Loshchilov and Hutter, 2019): `w -= learning_rate * weight_decay * w`, then Adam's step."""

    weight_decay: float = 0.004

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("weight_decay")

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        decay = extras["learning_rate"] * self.weight_decay
        return super().step(gradients, state, each(lambda w: w - decay * w, parameters), extras)


@dataclass(frozen=True)
class Yogi(Adam):
    """Yogi (Zaheer et al., 2018): Adam, but with `v += (1 - b2) * sign(g**2 - v) * g**2`."""

    epsilon: float = 1e-3
    initial_accumulator: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_accumulator")

    def init(self, parameters: Tree) -> Nest:
        state = super().init(parameters)
        return state | {"square": each(lambda v: v + self.initial_accumulator, state["square"])}

    def _square(self, g: Any, v: Any) -> Any:
        return v + (1 - self.beta_2) * namespace(g).sign(g * g - v) * g * g


@dataclass(frozen=True)
class Adagrad(_Rule):
    """Adagrad (Duchi et al., 2011): `v += g**2`, then `w -= learning_rate * g / sqrt(v + epsilon)`."""

    initial_accumulator: float = 0.1
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("initial_accumulator")
        self._check("epsilon", ends="[)" if self.initial_accumulator else "()")

    def init(self, parameters: Tree) -> Nest:
        return {"square": each(lambda v: v + self.initial_accumulator, zeros_like(parameters))}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        square = each(lambda g, v: v + g * g, gradients, state["square"])

        def move(w: Any, g: Any, v: Any) -> Any:
            return w - extras["learning_rate"] * g / namespace(v).sqrt(v + self.epsilon)

        return each(move, parameters, gradients, square), {"square": square}


@dataclass(frozen=True)
class RMSprop(_Rule):
    """RMSprop (Hinton, 2012): `v += (1 - rho) * (g**2 - v)`, then `w -= rate * g / (sqrt(v) + epsilon)`.

    `epsilon` sits where PyTorch puts it; Keras has it under the root.
    """

    rho: float = 0.9
    epsilon: float = 1e-7

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("rho", high=1)
        self._check("epsilon", ends="()")

    def init(self, parameters: Tree) -> Nest:
        return {"square": zeros_like(parameters)}

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        square = each(lambda g, v: v + (1 - self.rho) * (g * g - v), gradients, state["square"])

        def move(w: Any, g: Any, v: Any) -> Any:
            return w - extras["learning_rate"] * g / (namespace(v).sqrt(v) + self.epsilon)

        return each(move, parameters, gradients, square), {"square": square}
