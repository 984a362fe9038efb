"""Metrics, pooled over clients from their states and never from their results."""

from fedloom.metrics.metric import Metric, Seen

__all__ = ["Metric", "Seen"]
