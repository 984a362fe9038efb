"""Faster forms of the operations that XLA runs slowly on the CPU. They change one trace, and patch nothing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from fedloom.engines.jax import forms
from fedloom.engines.jax.convolution import convolved, is_plain_convolution
from fedloom.engines.jax.tracing import arrays_of, equations

_REWRITTEN = ("random_bits", "reduce_window_max", "conv_general_dilated", "dot_general")


def rewritten(function: Callable[..., Any], *arguments: Any, masks: bool) -> Any:
    """`function(*arguments)`, equal to rounding; with `masks`, dropout draws other masks, faster."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _run(traced, jax.tree.leaves(arguments), {}, masks=masks)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def left_alone(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations, but for the convolutions that are rewritten."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jit":
            yield from left_alone(equation.params["jaxpr"].jaxpr)
        elif not is_plain_convolution(equation):
            yield from equations(jaxpr.replace(eqns=[equation]))


def _run(
    closed: ClosedJaxpr,
    arguments: Sequence[Any],
    replaced: Mapping[JaxprEqn, Callable[..., Any]],
    *,
    masks: bool,
    in_mask: bool = False,
) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [each.val if isinstance(each, Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        primitive, params, operands = equation.primitive, equation.params, read(equation.invars)
        if equation in replaced:
            result = replaced[equation](*operands)
        elif primitive.name == "jit" and _holds_something_to_rewrite(params["jaxpr"]):
            inside = in_mask or (masks and params["name"] == "_bernoulli")
            result = _run(params["jaxpr"], operands, {}, masks=masks, in_mask=inside)
        elif _kernel_products(equation):
            result = _scanned(equation, operands, masks=masks)
        elif in_mask and forms.is_mask_bits(equation):
            bits = forms.hashed_bits(operands[0], params["shape"])
            result = [bits] if primitive.multiple_results else bits
        elif forms.is_tiled_pooling(equation):
            result = forms.pooled(operands[0], params["window_dimensions"])
        elif forms.is_thin_product(equation):
            result = forms.multiplied(operands[0], operands[1])
        elif is_plain_convolution(equation):
            result = convolved(operands[0], operands[1], params["window_strides"], params["padding"])
        else:
            with equation.ctx.manager:
                result = primitive.bind(*operands, **primitive.get_bind_params(params))
        values.update(zip(equation.outvars, result if primitive.multiple_results else [result], strict=True))
    return read(jaxpr.outvars)


def _holds_something_to_rewrite(closed: ClosedJaxpr) -> bool:
    return any(each.primitive.name in _REWRITTEN for each in equations(closed.jaxpr))


def _kernel_products(loop: JaxprEqn) -> list[JaxprEqn]:
    """If it is a loop, the products in it whose kernel is the same at every position."""
    if loop.primitive.name != "scan" or (counts := _operand_counts(loop)) is None:
        return []
    body = loop.params["jaxpr"].jaxpr
    # Every operand is differentiated below, which these may refuse.
    if any(each.primitive.name == "while" or "callback" in each.primitive.name for each in equations(body)):
        return []
    fixed = body.invars[: counts[0]]
    return [each for each in body.eqns if forms.is_thin_product(each) and each.invars[1] in fixed]


def _operand_counts(loop: JaxprEqn) -> tuple[int, int] | None:
    """How many of a scan's operands are constant, and how many are carried. JAX has told that in two ways."""
    params = loop.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    if "ft_in" in params:
        constant, carried, _ = map(len, params["ft_in"].unpack())
        return constant, carried
    return None


def _scanned(loop: JaxprEqn, operands: Sequence[Any], *, masks: bool) -> list[Any]:
    """A recurrent layer's loop over positions, with the work that needs no loop taken out of it.

    Left in, a kernel's gradient is a thin product and a sum over the whole kernel at every position.
    """
    params, inputs = loop.params, loop.params["jaxpr"].jaxpr.invars
    first_carried, first_scanned = accumulate(_operand_counts(loop) or ())
    given, products = dict(zip(inputs, operands, strict=True)), _kernel_products(loop)
    # A product of the loop's own input is made beforehand. Each other has zeros added, to catch its gradient.
    ahead = [each for each in products if each.invars[0] in inputs[first_scanned:]]
    inside = [each for each in products if each not in ahead]

    def run(kernels: list[Any], zeros: list[Any], made: list[Any], operands: list[Any]) -> tuple[Any, Any]:
        def body(carry: list[Any], now: Any) -> tuple[Any, Any]:
            scanned, zeros, made = now
            factors: list[Any] = [None] * len(inside)

            def product(number: int, x: Any, _: Any) -> Any:
                factors[number] = x
                return forms.multiplied(x, kernels[number]) + zeros[number]

            replaced = {each: partial(product, number) for number, each in enumerate(inside)}
            replaced |= {each: partial(lambda y, *_: y, y) for each, y in zip(ahead, made, strict=True)}
            results = _run(
                params["jaxpr"], [*operands[:first_carried], *carry, *scanned], replaced, masks=masks
            )
            return results[: len(carry)], (results[len(carry) :], factors)

        carry, scanned = operands[first_carried:first_scanned], (operands[first_scanned:], zeros, made)
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        carry, (outputs, factors) = jax.lax.scan(body, carry, scanned, **options)
        return [*carry, *outputs], factors

    def forward(kernels: list[Any], made: list[Any], operands: list[Any]) -> tuple[Any, Any]:
        zeros = [jnp.zeros((params["length"], *arrays_of(each)[-1].shape), jnp.float32) for each in inside]
        results, pull, factors = jax.vjp(partial(run, kernels), zeros, made, operands, has_aux=True)
        return results, (pull, factors)

    def backward(kept: Any, gradients: Any) -> tuple[Any, ...]:
        pull, factors = kept
        caught, *rest = pull(gradients)
        return [_rows(x).T @ _rows(gradient) for x, gradient in zip(factors, caught, strict=True)], *rest

    whole = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    whole.defvjp(forward, backward)
    made = [given[each.invars[0]] @ given[each.invars[1]] for each in ahead]
    results: list[Any] = whole([given[each.invars[1]] for each in inside], made, list(operands))
    return results


def _rows(array: Any) -> Any:
    return array.reshape(-1, array.shape[-1])
