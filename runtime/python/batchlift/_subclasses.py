"""Gives a transformed function's arguments their classes back: the library makes plain tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree


def changes_functions(leaf: Any) -> bool:
    """A class with __torch_dispatch__ needs nothing, since it is still there underneath."""
    cls = type(leaf)
    return (
        cls is not torch.Tensor
        and issubclass(cls, torch.Tensor)
        and cls.__torch_function__ is not torch._C._disabled_torch_function_impl
        and cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _any_changes_functions(tree: Any) -> bool:
    """This runs on every call, and the usual containers are much quicker without pytree."""
    cls = type(tree)
    if cls is torch.Tensor:
        return False
    if cls in (tuple, list, dict):
        return any(map(_any_changes_functions, tree.values() if cls is dict else tree))
    if isinstance(tree, torch.Tensor):
        return changes_functions(tree)
    return any(map(changes_functions, pytree.tree_leaves(tree)))


def _like(given: Any, received: Any) -> Any:
    if type(received) is not torch.Tensor or not changes_functions(given):
        return received
    restored = received.as_subclass(type(given))
    vars(restored).update(vars(given))
    return restored


def keeping_subclasses(func: Callable[..., Any], args: tuple[Any, ...]) -> Callable[..., Any]:
    """`func` for a transform that is called on `args`, whose first leaves stand for its own."""

    # By the time of this call, the library has refused a tree that is too deep or too large.
    def call(*received: Any, **kwargs: Any) -> Any:
        if _any_changes_functions(args):
            leaves, spec = pytree.tree_flatten(received)
            received = spec.unflatten(list(map(_like, pytree.tree_leaves(args), leaves)))
        return func(*received, **kwargs)

    return call
