"""Aggregators: how the clients' replies become one. Those that take `inner` nest, outermost first."""

from fedloom.aggregate.aggregator import COUNTS, Aggregate, Aggregator, Channel, Cohort, Reply, Turn
from fedloom.aggregate.by_channel import ByChannel
from fedloom.aggregate.clipping import Adaptive, Clip, Zero
from fedloom.aggregate.compression import Quantize, TopK
from fedloom.aggregate.ftrl import DPFTRL
from fedloom.aggregate.mean import Mean
from fedloom.aggregate.privacy import DifferentialPrivacy
from fedloom.aggregate.robust import Krum, Median, TrimmedMean
from fedloom.aggregate.secure import SecureSum
from fedloom.aggregate.stack import Collect
from fedloom.aggregate.watch import ClientUpdate, Watch
from fedloom.aggregate.wrapper import Changed, Wrapper

__all__ = [
    "COUNTS",
    "DPFTRL",
    "Adaptive",
    "Aggregate",
    "Aggregator",
    "ByChannel",
    "Changed",
    "Channel",
    "ClientUpdate",
    "Clip",
    "Cohort",
    "Collect",
    "DifferentialPrivacy",
    "Krum",
    "Mean",
    "Median",
    "Quantize",
    "Reply",
    "SecureSum",
    "TopK",
    "TrimmedMean",
    "Turn",
    "Watch",
    "Wrapper",
    "Zero",
]
