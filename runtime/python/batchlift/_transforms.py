"""The transforms, under torch.func's names and signatures."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from ._bridge import Bridge
from ._native import Error
from ._settings import FALLBACKS, RANDOMNESSES, Fallback, choice, text
from ._transformed import Transformed

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]
P = ParamSpec("P")
R = TypeVar("R")


def _limit(name: str, value: int | None) -> int:
    if value is None:
        return 0
    if type(value) is not int or not 0 < value < 2**63:
        raise Error(f"{name} must be a positive integer or None, not {value!r}")
    return value


def _chunks(chunk_size: int | None) -> int:
    return _limit("chunk_size", chunk_size)


def _limits(chunk_size: int | None, memory_budget: int | None) -> tuple[int, int]:
    if chunk_size is not None and memory_budget is not None:
        raise Error("give a chunk_size or a memory_budget, not both")
    return _chunks(chunk_size), _limit("memory_budget", memory_budget)


def vmap(
    func: Callable[P, R],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
    fallback: Fallback | None = None,
    axis_name: str | None = None,
    memory_budget: int | None = None,
) -> Callable[P, R]:
    """The function that gives what `func` gives on each example, stacked.

    `in_dims` and `out_dims` are a dim, None for a shared value, or a pytree of those that follows
    the arguments or results as far down as needed. Keyword arguments are shared. `chunk_size` runs
    that many examples at a time, and `memory_budget` as many as fit in that many bytes. `axis_name`
    names the batch for collectives such as `axis_sum`.

    Where examples disagree on what `func` reads on the host, as in an `if`, it runs again on each
    group that agrees. `fallback` says what to do about that, and about an op that has to run in a
    loop; None does as the enclosing vmap, or else as `set_fallback` said.
    """
    chunks, budget = _limits(chunk_size, memory_budget)
    if type(out_dims) is tuple and len(out_dims) == 1 and type(out_dims[0]) is int:
        out_dims = out_dims[0]  # torch.func takes this for a lone tensor too
    return Transformed(
        "vmap",
        func,
        in_dims,
        out_dims,
        chunks,
        choice("randomness", randomness, RANDOMNESSES),
        choice("fallback", fallback, FALLBACKS),
        None if axis_name is None else text("axis_name", axis_name),
        budget,
    )


def grad(func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[P, Any]:
    """The function that gives the gradient of a scalar `func`, or `(gradient, aux)`."""
    return Transformed("grad", func, argnums, bool(has_aux))


def grad_and_value(
    func: Callable[P, Any], argnums: Argnums = 0, has_aux: bool = False
) -> Callable[P, Any]:
    """The function that gives `(gradient, value)`, or `(gradient, (value, aux))`."""
    return Transformed("grad_and_value", func, argnums, bool(has_aux))


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """Gives `(result, pullback)` or `(result, pullback, aux)`.

    `pullback(cotangents)` takes a pytree like the result and gives a gradient for each primal.
    """
    argnums = tuple(range(len(primals)))
    result, pull, *aux = Transformed("vjp", func, argnums, bool(has_aux))(*primals)

    def pullback(
        cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> Any:
        with torch.set_grad_enabled(
            torch.is_grad_enabled() if create_graph is None else create_graph
        ):
            return pull(cotangents)

    return result, pullback, *aux


def _along(name: str, func: Function, primals: Any, tangents: Any, has_aux: bool) -> Any:
    if not isinstance(primals, tuple) or not isinstance(tangents, tuple):
        raise Error(f"{name}: the primals and the tangents must each be a tuple")
    argnums = tuple(range(len(primals)))
    return Transformed(name, func, argnums, bool(has_aux))(tuple(primals), tuple(tangents))


def _needing_tangents(func: Function, has_aux: bool) -> Function:
    def checked(*args: Any) -> Any:
        output = func(*args)
        for leaf in pytree.tree_leaves(output[0] if has_aux else output):
            if torch.is_tensor(leaf) and forward_ad.unpack_dual(leaf, level=0).tangent is None:
                raise Error("jvp: strict is set, and a result does not depend on the inputs")
        return output

    return checked


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> Any:
    """Gives `(result, its tangent)` or `(result, its tangent, aux)`.

    `primals` is the tuple of arguments, and `tangents` a pytree like it. With `strict`, a result
    that does not depend on them is an error.
    """
    func = _needing_tangents(func, has_aux) if strict else func
    return _along("jvp", func, primals, tangents, has_aux)


def hvp(func: Function, primals: Any, tangents: Any, *, has_aux: bool = False) -> Any:
    """The product of a scalar `func`'s Hessian with `tangents`, or `(product, aux)`.

    `primals` is the tuple of arguments; `tangents` and the product are pytrees like it.
    """
    return _along("hvp", func, primals, tangents, has_aux)


def jacrev(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    has_aux: bool = False,
    chunk_size: int | None = None,
    _preallocate_and_copy: bool = False,
    memory_budget: int | None = None,
) -> Callable[P, Any]:
    """The function that gives the Jacobian by reverse mode.

    It takes `chunk_size` rows at a time, or as many as fit in `memory_budget` bytes.
    `_preallocate_and_copy` is torch.func's choice of how to join the chunks, and has no effect.
    """
    return Transformed("jacrev", func, argnums, bool(has_aux), *_limits(chunk_size, memory_budget))


def jacfwd(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    randomness: str = "error",
    chunk_size: int | None = None,
    memory_budget: int | None = None,
) -> Callable[P, Any]:
    """The function that gives the Jacobian by forward mode, in chunks of columns as jacrev."""
    drawing = choice("randomness", randomness, RANDOMNESSES)
    return Transformed(
        "jacfwd", func, argnums, bool(has_aux), *_limits(chunk_size, memory_budget), drawing
    )


def hessian(
    func: Callable[P, Any],
    argnums: Argnums = 0,
    *,
    chunk_size: int | None = None,
    memory_budget: int | None = None,
) -> Callable[P, Any]:
    """The function that gives the Hessian, in chunks of columns as jacfwd."""
    return Transformed("hessian", func, argnums, *_limits(chunk_size, memory_budget))


def stop_gradient(tree: Any) -> Any:
    """The same pytree, as a constant to every derivative."""
    return Bridge().call("stop_gradient", tree)
