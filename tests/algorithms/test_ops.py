"""`fl.ops` against NumPy and SciPy, on the arrays of every library."""

import numpy as np
import pytest
from scipy import special
from scipy.spatial import distance

from fedloom import FedloomError, ops

A, B = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
IDS = np.array([2, 0, 2], np.int32)

# Each is called with A, B and IDS in the library's own arrays.
VALUES = [
    (lambda a, b, i: ops.sum(a), A.sum()),
    (lambda a, b, i: ops.sum(a > 0, 0), (A > 0).sum(0)),
    (lambda a, b, i: ops.mean(a, axis=-1, keepdims=True), A.mean(-1, keepdims=True)),
    (lambda a, b, i: ops.mean(ops.mean(i)), 4 / 3),
    (lambda a, b, i: ops.max(a, (0, 1), keepdims=True), A.max(keepdims=True)),
    (lambda a, b, i: ops.argmax(a), A.argmax(-1)),
    (lambda a, b, i: ops.exp(i), np.exp(IDS)),
    (lambda a, b, i: ops.log(ops.abs(a)), np.log(np.abs(A))),
    (lambda a, b, i: ops.sqrt(a * a), np.abs(A)),
    (lambda a, b, i: ops.softplus(200 * a), np.logaddexp(0, 200 * A)),
    (lambda a, b, i: ops.sigmoid(200 * a), special.expit(200 * A)),
    (lambda a, b, i: ops.softmax(a, 0), special.softmax(A, 0)),
    (lambda a, b, i: ops.log_softmax(200 * a), special.log_softmax(200 * A, -1)),
    (lambda a, b, i: ops.maximum(0, a), np.maximum(0, A)),
    (lambda a, b, i: ops.maximum(i, 0.5), [2, 0.5, 2]),
    (lambda a, b, i: ops.minimum(a, B.astype(np.float64)), np.minimum(A, B)),
    (lambda a, b, i: ops.where(a > 0, 1, b), np.where(A > 0, 1, B)),
    (lambda a, b, i: ops.where(a > 0, 1, -0.5) * a, np.where(A > 0, 1, -0.5) * A),
    (lambda a, b, i: ops.where(A > 0, a, b), np.where(A > 0, A, B)),
    (lambda a, b, i: ops.norm(a, axis=1), np.linalg.norm(A, axis=1)),
    (lambda a, b, i: ops.norm({"a": a, "b": b[0]}), np.linalg.norm([*A.flat, *B[0]])),
    (lambda a, b, i: ops.cosine(a, b), [1 - distance.cosine(a, b) for a, b in zip(A, B, strict=True)]),
    (lambda a, b, i: ops.cosine(0 * a, b), np.zeros(3)),
    (lambda a, b, i: ops.one_hot(i - 1, 4) * a, [[0, 1, 0, 0], [0, 0, 0, 0], [0, 1, 0, 0]] * A),
    (lambda a, b, i: ops.take(a, i), A[IDS]),
    (lambda a, b, i: ops.take(A, i, axis=-1), A[:, IDS]),
    (lambda a, b, i: ops.concatenate([a, b], -1), np.concatenate([A, B], -1)),
    (lambda a, b, i: ops.moveaxis(ops.reshape(a, (2, -1, 2)), 0, -1), np.moveaxis(A.reshape(2, 3, 2), 0, -1)),
    (lambda a, b, i: ops.floats(IDS[None], like=a) @ a, IDS[None] @ A),
    (lambda a, b, i: a * ops.exp(0) * ops.maximum(1, 2) * ops.norm(-3.0), 6 * A),
]

# Each is a function of A and B whose gradient with respect to A is known.
GRADIENTS = [
    (lambda a, b: ops.sum(a * a * b), 2 * A * B),
    (lambda a, b: ops.sum(a * ops.stop_gradient({"a": a})["a"]), A),
    (lambda a, b: ops.sum(b), 0 * A),
    (lambda a, b: ops.norm(a), A / np.linalg.norm(A)),
    (lambda a, b: ops.norm(a - ops.stop_gradient(a)), 0 * A),
    (lambda a, b: ops.sum(ops.cosine(a - ops.stop_gradient(a), b)), 0 * A),
    (lambda a, b: ops.sum(ops.softplus(a - ops.stop_gradient(a))), 0 * A + 0.5),
    (lambda a, b: ops.sum(ops.log_softmax(a)[:, 0]), np.eye(4)[0] - special.softmax(A, -1)),
    (lambda a, b: ops.sum(ops.take(a, IDS)), 0 * A + [[1], [0], [2]]),
    (lambda a, b: ops.sum(ops.grad(lambda u: ops.sum(u**3))(a)), 6 * A),
    # The inner gradient holds the outer `a` constant, and is `a` itself.
    (lambda a, b: ops.sum(ops.grad(lambda u: ops.sum(u * a))(a) ** 2), 2 * A),
    (lambda a, b: ops.sum(ops.grad(lambda u: ops.sum(u * a))(b) ** 2), 2 * A),
]


def run(library, function, *arrays):
    """As an engine would: compiled, or with torch's gradients switched off."""
    module = pytest.importorskip(library)
    if library == "torch":
        with module.no_grad():
            return function(*map(module.tensor, arrays))
    compiled = module.jit(function) if library == "jax" else module.function(function, autograph=False)
    return compiled(*arrays)


FRAMEWORKS = [pytest.param(name, marks=pytest.mark.slow) for name in ("jax", "tensorflow", "torch")]


@pytest.mark.parametrize("library", ["numpy", *FRAMEWORKS])
def test_values(library):
    def every(*arrays):
        return [function(*arrays) for function, _ in VALUES]

    found = every(A, B, IDS) if library == "numpy" else run(library, every, A, B, IDS)
    for row, (value, (_, expected)) in enumerate(zip(found, VALUES, strict=True)):
        assert np.asarray(value).shape == np.shape(expected), row
        np.testing.assert_allclose(np.asarray(value), expected, rtol=1e-5, atol=1e-6, err_msg=f"row {row}")


@pytest.mark.parametrize("library", FRAMEWORKS)
def test_gradients(library):
    def every(a, b):
        named = ops.grad(lambda w: ops.sum(w["used"] ** 2))({"used": a, "unused": b})
        return named, [ops.grad(lambda a, f=function: f(a, b))(a) for function, _ in GRADIENTS]

    named, found = run(library, every, A, B)
    np.testing.assert_allclose(np.asarray(named["used"]), 2 * A)
    np.testing.assert_array_equal(np.asarray(ops.stop_gradient(named["unused"])), 0 * B)
    for row, (value, (_, expected)) in enumerate(zip(found, GRADIENTS, strict=True)):
        np.testing.assert_allclose(np.asarray(value), expected, rtol=1e-5, atol=1e-6, err_msg=f"row {row}")


def test_numpy_has_no_gradients():
    with pytest.raises(FedloomError, match=r"client\.gradient"):
        ops.grad(ops.sum)(A)
