"""Every random draw comes from (seed, purpose, round, client id), and from nothing else."""

import hashlib

import numpy as np

from fedloom.errors import whole_number


def digest(seed: int, purpose: str, round: int = 0, client_id: str = "") -> bytes:
    """Sixteen bytes that are the same in every process, and unrelated for any other arguments."""
    key = f"{whole_number('seed', seed, 0)}/{int(round)}/{len(purpose)}/{purpose}/{client_id}"
    return hashlib.blake2b(key.encode("utf-8", "surrogatepass"), digest_size=16).digest()


def rng(seed: int, purpose: str, round: int = 0, client_id: str = "") -> np.random.Generator:
    """A generator of its own for one purpose, so that drawing from it disturbs no other."""
    return np.random.Generator(np.random.PCG64(int.from_bytes(digest(seed, purpose, round, client_id))))


def integer(seed: int, purpose: str, round: int = 0, client_id: str = "") -> int:
    """A 31-bit seed, for a library that takes no generator."""
    return int.from_bytes(digest(seed, purpose, round, client_id)[:4]) >> 1
