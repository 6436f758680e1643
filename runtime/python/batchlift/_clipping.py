"""Norms and clipped sums of per-example gradients."""

import functools
import numbers
from typing import Any, SupportsFloat

from ._settings import RANDOMNESSES, choice
from ._surroundings import lasting
from ._transforms import Function, _chunks


def clipped_grad(
    loss: Function,
    max_norm: SupportsFloat,
    *,
    chunk_size: int | None = None,
    randomness: str = "error",
    float32_sum: bool = False,
    record_each_call: bool = False,
) -> Function:
    """The function of `(params, *batch)` that gives `(sum, norms)`.

    `loss(params, *example)` gives a scalar. `sum` adds up the examples' gradients, each scaled down
    to a norm of at most `max_norm`. `norms` has their norms before that; an example whose norm is
    not finite adds nothing. A `max_norm` that is a tensor or an array is read on every call.

    With `float32_sum`, the sums for half-precision parameters stay in float32. `loss` is recorded
    once for each kind of example; `record_each_call` is for a loss that depends on something a
    recording cannot see.
    """
    mode = choice("randomness", randomness, RANDOMNESSES)
    options = _chunks(chunk_size), mode, bool(float32_sum), bool(record_each_call)

    @functools.lru_cache(maxsize=1)
    def clipping_to(bound: float) -> Function:
        return lasting("clipped_grad", loss, bound, *options)

    first = clipping_to(float(max_norm))
    if isinstance(max_norm, numbers.Real):
        return first

    @functools.wraps(loss, updated=())
    def call(*args: Any) -> Any:
        return clipping_to(float(max_norm))(*args)

    return call


def grad_norms(
    loss: Function,
    *,
    chunk_size: int | None = None,
    randomness: str = "error",
    record_each_call: bool = False,
) -> Function:
    """The function that gives the norms of `clipped_grad` alone."""
    mode = choice("randomness", randomness, RANDOMNESSES)
    return lasting("grad_norms", loss, _chunks(chunk_size), mode, bool(record_each_call))
