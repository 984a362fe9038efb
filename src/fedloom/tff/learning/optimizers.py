"""TFF's optimizers, which are fedloom's. A learning rate may also be a function of the round."""

from fedloom import optim
from fedloom.optim import Optimizer
from fedloom.optim.optimizer import LearningRate
from fedloom.tff.missing import explain_missing

__all__ = [
    "Optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
]
__getattr__ = explain_missing(__name__)


def build_sgdm(learning_rate: LearningRate = 0.01, momentum: float | None = None) -> Optimizer:
    """`fedloom.optim.SGD`."""
    return optim.SGD(learning_rate, momentum or 0.0)


def build_adam(
    learning_rate: LearningRate, beta_1: float = 0.9, beta_2: float = 0.999, epsilon: float = 1e-7
) -> Optimizer:
    """`fedloom.optim.Adam`."""
    return optim.Adam(learning_rate, beta_1, beta_2, epsilon)


def build_adamw(
    learning_rate: LearningRate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
    weight_decay: float = 0.004,
) -> Optimizer:
    """`fedloom.optim.AdamW`."""
    return optim.AdamW(learning_rate, beta_1, beta_2, epsilon, weight_decay)


def build_yogi(
    learning_rate: LearningRate,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
    initial_preconditioner_value: float = 1e-6,
) -> Optimizer:
    """`fedloom.optim.Yogi`."""
    return optim.Yogi(learning_rate, beta_1, beta_2, epsilon, initial_preconditioner_value)


def build_adagrad(
    learning_rate: LearningRate, initial_preconditioner_value: float = 0.1, epsilon: float = 1e-7
) -> Optimizer:
    """`fedloom.optim.Adagrad`."""
    return optim.Adagrad(learning_rate, initial_preconditioner_value, epsilon)


def build_rmsprop(learning_rate: LearningRate, decay: float = 0.9, epsilon: float = 1e-7) -> Optimizer:
    """`fedloom.optim.RMSprop`."""
    return optim.RMSprop(learning_rate, decay, epsilon)
