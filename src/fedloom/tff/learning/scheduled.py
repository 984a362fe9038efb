"""A client optimizer that is made afresh, with that round's learning rate, for every round."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass, replace
from typing import Any

import keras

from fedloom.errors import SettingError, user_code
from fedloom.optim import Optimizer
from fedloom.optim.optimizer import rate_at
from fedloom.tff.learning.keras_optimizer import optimizer_from
from fedloom.trees import Nest, Tree


class Scheduled(Optimizer):
    """The first round's optimizer is compiled, and later ones lend it their learning rate."""

    def __init__(
        self, rate: Callable[[int], Any], make: Callable[[float], Any], variables: Mapping[str, Any]
    ) -> None:
        self._rate, self._make = rate, make
        first = self._made_for(0)
        self._settings = _settings(first)
        self._optimizer = optimizer_from("client_optimizer_fn", first, variables)

    def rate_in(self, round: int) -> float:
        return rate_at(self._rate, round)

    @property
    def elementwise(self) -> bool:
        return self._optimizer.elementwise

    def extras(self, round: int) -> Nest:
        made = self._made_for(round)
        if _settings(made) != self._settings:
            raise SettingError(
                f"round {round}: client_optimizer_fn changed more than a fixed learning rate, which is all "
                "that may vary by round."
            )
        return (
            made.extras(round)
            if isinstance(made, Optimizer)
            else {"learning_rate": float(made.learning_rate)}
        )

    def init(self, parameters: Tree) -> Nest:
        return self._optimizer.init(parameters)

    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        return self._optimizer.step(gradients, state, parameters, extras)

    def _made_for(self, round: int) -> Any:
        rate = self.rate_in(round)
        with user_code(f"round {round}: client_optimizer_fn({rate:g})"):
            return self._make(rate)


def _settings(optimizer: Any) -> Any:
    """All but a fixed learning rate."""
    if isinstance(optimizer, keras.optimizers.Optimizer):
        config = optimizer.get_config()
        fixed = isinstance(config["learning_rate"], float)
        return type(optimizer), config | {"name": None} | ({"learning_rate": None} if fixed else {})
    if is_dataclass(optimizer) and not isinstance(optimizer, type) and hasattr(optimizer, "learning_rate"):
        return replace(optimizer, learning_rate=0.0)
    return type(optimizer)
