"""Norms and clipped sums of per-example gradients."""

from ._settings import RANDOMNESSES, choice
from ._surroundings import lasting
from ._transforms import Function, _chunks


def clipped_grad(
    loss: Function, max_norm: float, *, chunk_size: int | None = None, randomness: str = "error"
) -> Function:
    """The function of `(params, *batch)` that gives `(sum, norms)`.

    `loss(params, *example)` gives a scalar. `sum` adds up the examples' gradients, each scaled down
    to a norm of at most `max_norm`. `norms` has their norms before that; an example whose norm is
    not finite adds nothing. `loss` is recorded once for each kind of example, so a later change to
    anything but tensors' elements, such as `model.eval()`, needs a new function.
    """
    mode = choice("randomness", randomness, RANDOMNESSES)
    return lasting("clipped_grad", loss, float(max_norm), _chunks(chunk_size), mode)


def grad_norms(
    loss: Function, *, chunk_size: int | None = None, randomness: str = "error"
) -> Function:
    """The function that gives the norms of `clipped_grad` alone."""
    mode = choice("randomness", randomness, RANDOMNESSES)
    return lasting("grad_norms", loss, _chunks(chunk_size), mode)
