"""A stack's changes, added up on the device that trained it."""

from collections.abc import Sequence

import numpy as np
import torch

from fedloom.engines.torch.tensors import viewed
from fedloom.trees import Tree


def summed_change(start: Tree, ends: Tree, votes: Sequence[float]) -> tuple[Tree, list[bool]]:
    """The sum of each finite change times its vote, and which are finite. It writes over `ends`."""
    changes = {}
    for name, end in ends.items():
        # Counters and flags go through float64, in which they are exact and cannot wrap.
        wide = torch.promote_types(end.dtype, torch.float32 if end.is_floating_point() else torch.float64)
        changes[name] = end.to(wide).sub_(start[name].to(wide)).reshape(len(votes), -1)
    # A finite sum has only finite terms, and takes less to find.
    finite = torch.stack([change.sum(1) for change in changes.values()]).isfinite().all(0).tolist()
    if not all(finite):
        counts = torch.stack([change.isfinite().all(1) for change in changes.values()]).all(0)
        finite = counts.tolist()
        for change in changes.values():
            change.masked_fill_(~counts[:, None], 0)
    if len(votes) == 1:
        sums = [change.mul_(-votes[0]) for change in changes.values()]
    else:
        scales = viewed(-np.array(votes, np.float64)[:, None], next(iter(ends.values())).device)
        sums = [change.mul_(scales.to(change.dtype)).sum(0) for change in changes.values()]
    return {name: total.view(start[name].shape) for name, total in zip(changes, sums, strict=True)}, finite
