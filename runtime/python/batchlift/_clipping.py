"""Norms and clipped sums of per-example gradients."""

import numbers
from typing import Any, SupportsFloat

from ._settings import RANDOMNESSES, choice
from ._surroundings import Lasting
from ._transformed import Transformed
from ._transforms import Function, _chunks


class _ReadingBound(Transformed):
    """Its first option is a max_norm that may change in place."""

    def __init__(self, name: str, func: Function, *options: Any) -> None:
        super().__init__(name, func, *options)
        self._latest = self._clipping_to(float(options[0]))

    def _clipping_to(self, bound: float) -> Lasting:
        return Lasting(self._binding, self._func, bound, *self._options[1:])

    def __call__(self, /, *args: Any) -> Any:
        clipping, bound = self._latest, float(self._options[0])
        if clipping._options[0] != bound:
            clipping = self._latest = self._clipping_to(bound)
        return clipping(*args)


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
    if isinstance(max_norm, numbers.Real):
        return Lasting("clipped_grad", loss, float(max_norm), *options)
    return _ReadingBound("clipped_grad", loss, max_norm, *options)


def grad_norms(
    loss: Function,
    *,
    chunk_size: int | None = None,
    randomness: str = "error",
    record_each_call: bool = False,
) -> Function:
    """The function that gives the norms of `clipped_grad` alone."""
    mode = choice("randomness", randomness, RANDOMNESSES)
    return Lasting("grad_norms", loss, _chunks(chunk_size), mode, bool(record_each_call))
