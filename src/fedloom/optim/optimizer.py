"""The interface of an optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

from fedloom.errors import SettingError, real_number, user_code
from fedloom.trees import Nest, Tree

LearningRate: TypeAlias = float | Callable[[int], float]
"""A number, or a function of the global round, which counts from 0."""

LOCAL_STEPS = "local_steps"
"""If an optimizer's extras have this key, a client's training puts the number of its batches there."""


class Optimizer(ABC):
    """Turns gradients into new parameters, with array operators alone.

    `step` is compiled once into a client's training step, so whatever varies by round or client
    reaches it through `extras`.
    """

    @property
    def elementwise(self) -> bool:
        """Whether `step` treats each number alone and ignores names, so that an engine may pack the arrays."""
        return True

    @abstractmethod
    def extras(self, round: int) -> Nest:
        """What `step` needs in this round: at least `learning_rate`."""

    @abstractmethod
    def init(self, parameters: Tree) -> Nest:
        """The state before the first step."""

    @abstractmethod
    def step(self, gradients: Tree, state: Nest, parameters: Tree, extras: Nest) -> tuple[Tree, Nest]:
        """The new parameters and the new state. The arguments are left as they were."""


def rate_at(learning_rate: LearningRate, round: int) -> float:
    if not callable(learning_rate):
        return real_number("learning_rate", learning_rate)
    with user_code(f"round {round}: the learning-rate schedule"):
        rate = float(learning_rate(round))
    return real_number(f"The learning rate for round {round}", rate)


def refuse_counting(optimizer: Optimizer, where: str) -> None:
    if LOCAL_STEPS in optimizer.extras(0):
        raise SettingError(
            f"Accumulate and Warmup count a client's steps, so they cannot be {where}. For a rate that changes "
            "by round, give learning_rate a function of the round."
        )


def check_optimizer(name: str, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise SettingError(
            f"{name} must be one of fedloom's, such as fl.optim.SGD(0.1), not {kind.__module__}.{kind.__name__}."
        )
