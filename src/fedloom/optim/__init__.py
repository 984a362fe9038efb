"""Optimizers. Each is a frozen value that serves clients and server alike, on any engine."""

from fedloom.optim.optimizer import Optimizer
from fedloom.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop, Yogi
from fedloom.optim.stepwise import Accumulate, Warmup
from fedloom.optim.wrappers import ClipGradients, Proximal, WeightDecay, Wrapper

__all__ = [
    "SGD",
    "Accumulate",
    "Adagrad",
    "Adam",
    "AdamW",
    "ClipGradients",
    "Optimizer",
    "Proximal",
    "RMSprop",
    "Warmup",
    "WeightDecay",
    "Wrapper",
    "Yogi",
]
