"""Compiled programs, shared between engines that lower to the same computation."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fedloom.engines.bounded import BoundedCache
from fedloom.engines.jax.disk_cache import keep_programs_on_disk

# The runs of a study build the same network again and again, and so need only trace it.
_shared = BoundedCache(64)


def compiled(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """`function`, compiled for arguments of these shapes and types."""
    keep_programs_on_disk()
    # A function of its own for each program, so that JAX's caches let go of it when ours do.
    traced = jax.jit(lambda *values: function(*values), keep_unused=True).trace(*arguments)
    lowered = traced.lower()
    compile: Callable[[], Callable[..., Any]] = lowered.compile
    text = lowered.as_text()
    if "callback" in text:  # The text does not say which Python function it calls.
        return compile()
    digest = hashlib.sha256(text.encode())
    for constant in traced.jaxpr.consts:
        is_key = jax.numpy.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    placed = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    devices = frozenset(device for leaf in placed for device in leaf.devices())
    return _shared.get((digest.digest(), devices, lowered.in_tree, lowered.out_tree), compile)
