"""Statistics of per-example gradients, without the gradients of the whole batch."""

from typing import Any, TypedDict, Unpack

from ._replayed import Options, Statistic
from ._settings import RANDOMNESSES, choice, integer, text
from ._transforms import Function, _chunks


class Keywords(TypedDict, total=False):
    """The options of every statistic; `clipped_grad` describes them."""

    in_dims: Any
    has_aux: bool
    by_group: bool
    chunk_size: int | None
    randomness: str
    axis_name: str | None
    float32_sum: bool
    record_each_call: bool


def _options(name: str, given: Keywords, two_batches: bool = False) -> Options:
    for unknown in given.keys() - Keywords.__optional_keys__:
        raise TypeError(f"{name}() got an unexpected keyword argument {unknown!r}")
    axis_name = given.get("axis_name")
    return Options(
        given.get("in_dims", 0),
        _chunks(given.get("chunk_size")),
        choice("randomness", given.get("randomness", "error"), RANDOMNESSES),
        None if axis_name is None else text("axis_name", axis_name),
        bool(given.get("float32_sum")),
        bool(given.get("record_each_call")),
        bool(given.get("has_aux")),
        bool(given.get("by_group")),
        bool(two_batches),
    )


def clipped_grad(loss: Function, max_norm: Any, **options: Unpack[Keywords]) -> Statistic:
    """The function of `(params, *batch)` that gives `(sum, norms)`.

    `loss(params, *example)` gives a scalar. `sum` adds up the examples' gradients, each scaled down
    to a norm of at most `max_norm`. `norms` has their norms before that; an example whose norm is
    not finite adds nothing. A `max_norm` that is a tensor or an array is read on every call. One
    that is a prefix tree of `params` clips each part on its own, and `norms` is then such a tree.

    Keyword arguments are shared, as are those with None in `in_dims`, which is as for a vmap of
    `loss`. With `has_aux`, `loss` gives `(loss, aux)`, and the stacked aux is one more result. With
    `by_group`, the batch follows a tensor of ids, and the examples that share one count as one.
    `chunk_size` and `randomness` are as for vmap. Sums are added up over `axis_name`, and with
    `float32_sum` those for half-precision parameters stay in float32. `loss` is recorded once for
    each kind of example; `record_each_call` is for one that depends on what a recording cannot see.
    """
    return Statistic("clipped_grad", loss, _options("clipped_grad", options), max_norm)


def grad_norms(loss: Function, **options: Unpack[Keywords]) -> Statistic:
    """The function that gives the norms of `clipped_grad` alone."""
    return Statistic("grad_norms", loss, _options("grad_norms", options))


def grad_gram(
    loss: Function, *, two_batches: bool = False, **options: Unpack[Keywords]
) -> Statistic:
    """The function of `(params, *batch)` that gives the gradients' inner products, `[B, B]`.

    For a `loss` that gives a tensor of the shape `S`, they are `[B, *S, B, *S]`; a tree of tensors
    counts as the vector of all their elements. With `two_batches`, it takes `(params, batch_a,
    batch_b)`, two tuples of arguments, and gives `[A, B]`. Options: see `clipped_grad`.
    """
    return Statistic("grad_gram", loss, _options("grad_gram", options, two_batches))


def grad_dots(loss: Function, **options: Unpack[Keywords]) -> Statistic:
    """The function of `(params, directions, *batch)` that gives `[B, Q]` inner products.

    `directions` is like `params`, with a leading dim `Q`. Options: see `clipped_grad`.
    """
    return Statistic("grad_dots", loss, _options("grad_dots", options))


def grad_projections(
    loss: Function, size: int, seed: int = 0, **options: Unpack[Keywords]
) -> Statistic:
    """The function of `(params, *batch)` that projects each gradient to `size` numbers.

    Their inner products are in expectation those of the gradients. The projection depends on
    `size`, `seed`, and the order and shapes of the parameters. Options: see `clipped_grad`.
    """
    settings = integer("size", size), integer("seed", seed)
    return Statistic("grad_projections", loss, _options("grad_projections", options), *settings)


def grad_squares(loss: Function, **options: Unpack[Keywords]) -> Statistic:
    """The function of `(params, *batch)` that sums the square of each element of the gradients.

    Options: see `clipped_grad`.
    """
    return Statistic("grad_squares", loss, _options("grad_squares", options))
