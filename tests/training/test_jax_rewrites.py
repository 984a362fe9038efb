"""The faster forms of layers mean what the plain ones mean."""

import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from scipy import stats

from fedloom.engines import fourier
from fedloom.engines.jax.forms import pooled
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


def test_pooling_s_gradient_goes_to_the_largest_though_the_maximum_is_rounded_otherwise(monkeypatch):
    """XLA does so where it works out a batch normalisation again for each operation that reads it."""
    monkeypatch.setattr(jnp, "maximum", lambda a, b: jnp.nextafter(jax.lax.max(a, b), jnp.inf))
    gradient = jax.grad(lambda x: pooled(x, (1, 3)).sum())(jnp.array([[3.0, 1, 2], [1, 3, 2]]))
    np.testing.assert_array_equal(gradient, [[1, 0, 0], [0, 1, 0]])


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


@pytest.mark.parametrize("on_device", [False, True])
def test_programs_that_differ_only_in_a_nested_constant_give_their_own_results(on_device):
    def scaled_by(table):
        ones = np.ones(2000, np.float32)
        return compiled(jax.jit(lambda x: jax.jit(lambda x: x * table)(x)), ones)(ones)

    table = np.arange(2000, dtype=np.float32)
    for each in (table, np.where(table == 1000, -1, table)):
        np.testing.assert_array_equal(scaled_by(jnp.asarray(each) if on_device else each), each)


@pytest.mark.slow
def test_so_they_do_where_jax_keeps_constants_out_of_the_text():
    """That is the default of later releases, and can only be chosen before JAX is imported."""
    test = f"{__file__}::test_programs_that_differ_only_in_a_nested_constant_give_their_own_results"
    env = os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}
    done = subprocess.run([sys.executable, "-m", "pytest", test], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_program_with_nothing_beside_its_text_is_shared():
    def scaled_by(factor):
        return compiled(lambda x: x * factor, np.ones(3, np.float32))

    assert scaled_by(2.0) is scaled_by(2.0)
    assert scaled_by(3.0)(np.ones(3, np.float32)).tolist() == [3, 3, 3]


def value_and_gradients(function, *arguments):
    def total(*values):
        y = function(*values)
        return jnp.sum(y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)), y

    gradients, y = jax.jit(jax.grad(total, (0, 1), has_aux=True))(*arguments)
    return y, *gradients


def assert_means_the_same(function, *shapes):
    arguments = [np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in shapes]
    fast = partial(rewritten, function, masks=False)
    for ours, plain in zip(*(value_and_gradients(f, *arguments) for f in (fast, function)), strict=True):
        np.testing.assert_allclose(ours, plain, rtol=0, atol=2e-6 * np.abs(plain).max())
    return str(jax.make_jaxpr(fast)(*arguments))


@pytest.mark.parametrize(
    ("x", "kernel", "strides", "padding", "options", "is_rewritten"),
    [
        ((2, 12, 12, 1), (5, 5, 1, 6), (1, 1), "VALID", {}, True),
        ((2, 7, 9, 3), (3, 2, 3, 40), (1, 1), "SAME", {}, True),
        ((3, 8, 12, 4), (3, 3, 4, 5), (2, 2), "SAME", {}, True),
        ((1, 9, 14, 2), (2, 3, 2, 1), (3, 2), "VALID", {}, True),
        ((2, 8, 8, 4), (1, 1, 4, 8), (2, 2), "SAME", {}, True),
        ((6, 24, 24, 16), (3, 3, 16, 16), (1, 1), "SAME", {}, True),
        ((2, 11, 3), (4, 3, 7), (1,), [(3, 0)], {}, True),
        ((2, 8, 8, 4), (3, 3, 2, 6), (1, 1), "SAME", {"feature_group_count": 2}, False),
        ((2, 8, 8, 4), (3, 3, 4, 6), (1, 1), "SAME", {"rhs_dilation": (2, 2)}, False),
    ],
)
def test_a_convolution_and_its_gradients_equal_xla_s(x, kernel, strides, padding, options, is_rewritten):
    layout = ("NHWC", "HWIO", "NHWC") if len(x) == 4 else ("NWC", "WIO", "NWC")

    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)

    assert ("conv_general_dilated" not in assert_means_the_same(convolve, x, kernel)) == is_rewritten


@pytest.mark.parametrize(
    ("x", "kernel", "padding"),
    [((3, 14, 14, 8), (5, 5, 8, 6), "SAME"), ((2, 15, 12, 3), (7, 5, 3, 4), "VALID")],
)
def test_so_do_they_through_spectra_and_a_blank_patch_gives_exactly_zero(x, kernel, padding, monkeypatch):
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    monkeypatch.setattr(fourier, "pays", lambda *_: True)
    assert "gather" not in assert_means_the_same(convolve, x, kernel)
    images, weights = (
        np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in (x, kernel)
    )
    images[:, 3:] = 0
    found, expected = (
        value_and_gradients(f, images, weights) for f in (partial(rewritten, convolve, masks=False), convolve)
    )
    np.testing.assert_array_equal(found[0] == 0, expected[0] == 0)
    np.testing.assert_allclose(found[1], expected[1], atol=2e-6 * np.abs(expected[1]).max())


@pytest.mark.parametrize(("x", "kernel"), [((3, 20), (20, 4)), ((2, 3, 40), (40, 30))])
def test_a_thin_product_and_its_gradients_equal_the_plain_ones(x, kernel):
    assert "custom_vjp" in assert_means_the_same(jnp.matmul, x, kernel)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("layer", [keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN])
def test_a_recurrent_layer_and_its_gradients_equal_the_plain_ones(layer):
    rnn = layer(12, return_sequences=True, go_backwards=layer is keras.layers.GRU)
    rnn.build((2, 5, 10))
    kernel, recurrent, bias = rnn.get_weights()
    mask = np.arange(5) < np.array([[5], [3]])

    def call(x, kernels):
        values = [0.3 * kernels[:10], 0.3 * kernels[10:], bias]
        with keras.StatelessScope(list(zip(rnn.weights, values, strict=True))):
            return rnn(x, mask=mask)

    fast = assert_means_the_same(call, (2, 5, 10), (len(kernel) + len(recurrent), kernel.shape[1]))
    assert "custom_vjp_call" in fast
