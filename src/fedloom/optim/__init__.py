"""Optimizers. Each is a frozen value that serves clients and server alike, on any engine."""

from fedloom.optim.optimizer import Optimizer
from fedloom.optim.rules import SGD, Adagrad, Adam, Yogi

__all__ = ["SGD", "Adagrad", "Adam", "Optimizer", "Yogi"]
