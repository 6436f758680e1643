"""Control flow that may differ between the examples of a vmap."""

from collections.abc import Sequence
from typing import Any

import torch

from ._bridge import Bridge
from ._indexing import traceable
from ._settings import integer
from ._transforms import Function


def _callbacks(bridge: Bridge, name: str, *funcs: Function) -> tuple[Function, ...]:
    for func in funcs:
        if not callable(func):
            raise TypeError(f"{name} takes functions, not {type(func).__name__}")
    return tuple(traceable(bridge.callback(func)) for func in funcs)


def _operands(name: str, operands: Sequence[Any]) -> tuple[Any, ...]:
    if not isinstance(operands, tuple | list):
        raise TypeError(f"{name}: operands must be a tuple, not {type(operands).__name__}")
    return tuple(operands)


def cond(
    pred: bool | torch.Tensor, true_fn: Function, false_fn: Function, operands: Sequence[Any] = ()
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, for each example.

    Both return pytrees of tensors that agree in structure, shapes and dtypes.
    """
    bridge = Bridge()
    branches = _callbacks(bridge, "cond", true_fn, false_fn)
    return bridge.call("cond", pred, *branches, _operands("cond", operands))


def switch(
    index: int | torch.Tensor, branches: Sequence[Function], operands: Sequence[Any] = ()
) -> Any:
    """`branches[index](*operands)`, for each example. A negative index is an error."""
    bridge = Bridge()
    callbacks = _callbacks(bridge, "switch", *branches)
    return bridge.call("switch", index, callbacks, _operands("switch", operands))


def while_loop(
    cond_fn: Function, body_fn: Function, init: Any, *, max_iterations: int | None = None
) -> Any:
    """`while cond_fn(carry): carry = body_fn(carry)` from `init`, for each example.

    Gives the last carry. With `max_iterations`, gives `(carry, cut_short)`, where `cut_short` is a
    bool tensor: whether the bound was reached while the condition still held.
    """
    bridge = Bridge()
    callbacks = _callbacks(bridge, "while_loop", cond_fn, body_fn)
    if max_iterations is None:
        return bridge.call("while_loop", *callbacks, init)
    return bridge.call(
        "while_loop_bounded", *callbacks, init, integer("max_iterations", max_iterations)
    )


def scan(
    body_fn: Function,
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    steps: int | torch.Tensor | None = None,
    reverse: bool = False,
) -> Any:
    """`carry, y = body_fn(carry, x)` for each slice `x` of `xs` along dim 0.

    Gives `(the last carry, the ys stacked)`. `length` is needed if `xs` holds no tensor. With
    `steps`, which may differ between examples, only that many leading slices are used and the other
    ys are zeros. `reverse` goes from the last slice that is used to the first.
    """
    bridge = Bridge()
    (body,) = _callbacks(bridge, "scan", body_fn)
    return bridge.call("scan", body, init, xs, length, steps, bool(reverse))
