"""Federated algorithms, each composed of a client rule, an aggregator and a server rule."""

from fedloom.algorithms.algorithm import Algorithm, ClientResult, ClientRule, ClientStart, ServerRule
from fedloom.algorithms.averaging import fedavg

__all__ = ["Algorithm", "ClientResult", "ClientRule", "ClientStart", "ServerRule", "fedavg"]
