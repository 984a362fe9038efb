"""Aggregators: how the clients' replies become one."""

from fedloom.aggregate.aggregator import Aggregate, Aggregator, Channel, Reply, Turn
from fedloom.aggregate.mean import Mean

__all__ = ["Aggregate", "Aggregator", "Channel", "Mean", "Reply", "Turn"]
