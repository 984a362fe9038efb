"""The bytes that a round's arrays would take on a network."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.aggregate import COUNTS, Reply
from fedloom.trees import Nest, Tree, count_bytes, leaves

_HELD = ("weights", "initial", "statistics")


def reply_bytes(reply: Reply) -> int:
    return sum(count_bytes(channel.value) for channel in reply.values())


def broadcast_bytes(
    broadcast: Nest, shared: Tree, parameters: Sequence[str], channels: Mapping[str, Tree]
) -> int:
    """For one client. It holds what never changes already: frozen weights, the initial model, and statistics."""
    moving = shared.keys() & {*parameters, *channels.get("buffers", ()), *channels.get(COUNTS, ())}
    weights = {name: x for name, x in broadcast.get("weights", {}).items() if name in moving}
    others = {key: value for key, value in broadcast.items() if key not in _HELD}
    return sum(getattr(leaf, "nbytes", 8) for leaf in leaves(others | {"weights": weights}))


def saved_by_compression(metrics: Mapping[str, Any]) -> int:
    """From an aggregator's metrics, in which each channel's may have its name in front."""
    whole, sent = (
        sum(size for key, size in metrics.items() if key.endswith(end))
        for end in ("bytes_uncompressed", "bytes_sent")
    )
    return int(whole - sent) if whole else 0
