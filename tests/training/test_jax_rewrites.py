"""The faster forms of max-pooling and dropout masks mean what the plain ones mean."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from fedloom.engines.jax.programs import compiled
from fedloom.engines.jax.rewrites import rewritten


@pytest.mark.parametrize(
    ("window", "strides", "padding", "is_rewritten"),
    [
        ((1, 2, 2, 1), (1, 2, 2, 1), "VALID", True),
        ((1, 3, 2, 1), (1, 3, 2, 1), "VALID", True),
        ((1, 2, 2, 1), (1, 2, 2, 1), "SAME", False),
        ((1, 3, 3, 1), (1, 2, 2, 1), "VALID", False),
    ],
)
def test_pooling_and_its_gradient_equal_xla_s_also_at_ties(window, strides, padding, is_rewritten):
    x = np.random.default_rng(0).integers(0, 3, (2, 7, 5, 3)).astype(np.float32)

    def pool(x):
        return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, padding)

    def fast(x):
        return rewritten(pool, x, masks=False)

    assert ("reduce_window" not in str(jax.make_jaxpr(fast)(x))) == is_rewritten
    gradients = [jax.jit(jax.grad(lambda x, f=f: jnp.sum((f(x) + 1) ** 2)))(x) for f in (fast, pool)]
    np.testing.assert_array_equal(*gradients)
    x[0, 0, 0, 0] = x[1, 1, 1, 1] = np.nan
    np.testing.assert_array_equal(jax.jit(fast)(x), pool(x))


def test_masks_keep_the_asked_share_and_are_independent():
    def mask(seed):
        return rewritten(lambda seed: jax.random.bernoulli(seed, 0.3, (500, 256)), seed, masks=True)

    assert "random_bits" not in str(jax.make_jaxpr(mask)(np.zeros(2, np.uint32)))
    # Keras counts the second word up from step to step.
    masks = np.array([jax.jit(mask)(np.array(seed, np.uint32)) for seed in ([0, 0], [0, 1], [0, 2], [1, 0])])
    flat = masks.reshape(4, -1)
    for each in flat:
        assert stats.binomtest(int(each.sum()), each.size, 0.3).pvalue > 1e-4
    shifted = [np.roll(flat[0], shift) for shift in (1, 2, 256)]
    correlations = np.corrcoef([*flat, *shifted])[np.triu_indices(7, 1)]
    assert np.abs(correlations).max() < 4 / np.sqrt(flat.shape[1])


def test_other_random_numbers_are_left_as_they_are():
    def noise(seed):
        return jax.random.normal(seed, (4,))

    seed = np.array([1, 2], np.uint32)
    np.testing.assert_allclose(rewritten(noise, seed, masks=True), noise(seed), rtol=1e-6)


def test_a_program_is_shared_only_by_the_same_computation():
    def scaled_by(table):
        return compiled(lambda x: x * table, np.ones(2000, np.float32))

    table = np.arange(2000, dtype=np.float32)
    other = np.where(table == 1000, -1, table)
    assert scaled_by(table) is scaled_by(table.copy())
    assert scaled_by(other)(np.ones(2000, np.float32))[1000] == -1
