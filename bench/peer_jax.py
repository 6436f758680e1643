"""jax.jit, in the forms "direct", "two-pass" and "reverse".

Weights and images are put in XLA's preferred layouts before the timing, and results back after it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import measure
import numpy as np
from models import HEADS, MAX_NORM, Array, Loss

Params = dict[str, Array]
IN_AXES = (None, 0, 0)


class JaxLayers:
    """For one example. Images are [H, W, C]."""

    def __init__(self, params: Params) -> None:
        self.params = params

    def dense(self, name: str, x: Array) -> Array:
        return x @ self.params[f"{name}.weight"] + self.params[f"{name}.bias"]

    def conv(self, name: str, x: Array, stride: int, padding: int) -> Array:
        out = jax.lax.conv_general_dilated(
            x[None],
            self.params[f"{name}.weight"],
            (stride, stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return out[0] + self.params[f"{name}.bias"]

    def norm(self, name: str, x: Array) -> Array:
        scaled = jax.nn.standardize(x, epsilon=1e-5) * self.params[f"{name}.weight"]
        return scaled + self.params[f"{name}.bias"]

    def embedding(self, name: str, tokens: Array) -> Array:
        return self.params[f"{name}.weight"][tokens]

    def tanh(self, x: Array) -> Array:
        return jnp.tanh(x)

    def relu(self, x: Array) -> Array:
        return jax.nn.relu(x)

    def gelu(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=False)

    def max_pool(self, x: Array) -> Array:
        rows = jnp.maximum(x[:-1], x[1:])  # faster to differentiate than reduce_window
        return jnp.maximum(rows[:, :-1], rows[:, 1:])

    def flatten_image(self, x: Array) -> Array:
        return x.transpose(2, 0, 1).ravel()

    def causal_attention(self, qkv: Array) -> Array:
        q, k, v = (part.reshape(len(qkv), HEADS, -1) for part in jnp.split(qkv, 3, -1))
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(len(qkv), -1)

    def squared_error(self, prediction: Array, target: Array) -> Array:
        return jnp.square(prediction - target).sum()

    def cross_entropy(self, logits: Array, target: Array) -> Array:
        return -jax.nn.log_softmax(logits) @ jax.nn.one_hot(target, len(logits))


def example_loss(loss: Loss, params: Params, x: Array, target: Array) -> Array:
    return loss(JaxLayers(params), x, target)


def per_example(loss: Loss, params: Params, inputs: Array, targets: Array) -> Params:
    return jax.vmap(jax.grad(partial(example_loss, loss)), IN_AXES)(params, inputs, targets)


def input_hessian(jacobian: Callable[..., Any], loss: Loss, *arguments: Any) -> Params:
    second = jacobian(jax.grad(partial(example_loss, loss), argnums=1), argnums=1)
    return {"result": jax.vmap(second, IN_AXES)(*arguments)}


def clip_factors(gradients: Params) -> Array:
    squares = sum(jnp.square(g).sum(tuple(range(1, g.ndim))) for g in gradients.values())
    return MAX_NORM / jnp.maximum(jnp.sqrt(squares), MAX_NORM)


def clipped_sum(loss: Loss, params: Params, inputs: Array, targets: Array) -> Params:
    gradients = per_example(loss, params, inputs, targets)
    factors = clip_factors(gradients)
    return {name: jnp.tensordot(factors, g, 1) for name, g in gradients.items()}


def clipped_sum_two_pass(loss: Loss, params: Params, inputs: Array, targets: Array) -> Params:
    """Uses the per-example gradients for their norms alone, so XLA need not store them."""
    factors = clip_factors(per_example(loss, params, inputs, targets))
    losses = jax.vmap(partial(example_loss, loss), IN_AXES)
    return jax.grad(lambda p: factors @ losses(p, inputs, targets))(params)


FUNCTIONS: dict[tuple[str, str], Callable[..., Params]] = {
    ("per-example", "direct"): per_example,
    ("input-hessian", "direct"): partial(input_hessian, jax.jacfwd),
    ("input-hessian", "reverse"): partial(input_hessian, jax.jacrev),
    ("clipped-sum", "direct"): clipped_sum,
    ("clipped-sum", "two-pass"): clipped_sum_two_pass,
}


def axis_order(name: str, weight: np.ndarray) -> tuple[int, ...]:
    """From PyTorch's layout: [O, I] -> [I, O] and [O, I, H, W] -> [H, W, I, O]."""
    if weight.ndim == 1 or name.startswith("embedding"):
        return tuple(range(weight.ndim))
    return (*range(2, weight.ndim), 1, 0)


def solve(problem: measure.Problem) -> measure.Solution:
    orders = {name: axis_order(name, weight) for name, weight in problem.params.items()}
    params = {name: w.transpose(orders[name]) for name, w in problem.params.items()}
    inputs = np.moveaxis(problem.inputs, 1, -1)
    device = jax.devices(problem.device)[0]
    arguments = jax.block_until_ready(jax.device_put((params, inputs, problem.targets), device))
    function = jax.jit(partial(FUNCTIONS[problem.task, problem.form], problem.loss))

    def restore(name: str, array: Any) -> np.ndarray:
        order = orders.get(name, ())
        batch_rank = array.ndim - len(order)
        return np.asarray(array).transpose(
            *range(batch_rank), *(batch_rank + order.index(i) for i in range(len(order)))
        )

    return measure.Solution(
        lambda: jax.block_until_ready(function(*arguments)),
        lambda result: {name: restore(name, array) for name, array in result.items()},
    )


if __name__ == "__main__":
    measure.main(solve, f"JAX {jax.__version__}")
