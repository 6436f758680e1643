"""What one example can learn from the others in the enclosing vmap named `axis_name`.

`tree` is a pytree of tensors, each treated alone. N is the number of examples.
"""

from collections.abc import Iterable
from typing import Any

import torch

from ._bridge import Bridge
from ._settings import integer, text


def _axis(name: str) -> str:
    return text("axis_name", name)


def axis_size(axis_name: str) -> int:
    """N."""
    size: int = Bridge().call("axis_size", _axis(axis_name))
    return size


def axis_index(axis_name: str) -> torch.Tensor:
    """This example's position among the N."""
    index: torch.Tensor = Bridge().call("axis_index", _axis(axis_name))
    return index


def axis_sum(tree: Any, axis_name: str) -> Any:
    """The elementwise sum over the examples."""
    return Bridge().call("axis_sum", tree, _axis(axis_name))


def axis_mean(tree: Any, axis_name: str) -> Any:
    """The elementwise mean over the examples."""
    return Bridge().call("axis_mean", tree, _axis(axis_name))


def axis_max(tree: Any, axis_name: str) -> Any:
    """The elementwise maximum over the examples. Those that tie share its derivative evenly."""
    return Bridge().call("axis_max", tree, _axis(axis_name))


def all_gather(tree: Any, axis_name: str) -> Any:
    """`[...] -> [N, ...]`: row j is example j's tensor."""
    return Bridge().call("all_gather", tree, _axis(axis_name))


def all_to_all(tree: Any, axis_name: str) -> Any:
    """`[N, ...] -> [N, ...]`: row j of example i's result is row i of example j's tensor."""
    return Bridge().call("all_to_all", tree, _axis(axis_name))


def reduce_scatter(tree: Any, axis_name: str) -> Any:
    """`[N, ...] -> [...]`: example i gets the sum of all examples' row i."""
    return Bridge().call("reduce_scatter", tree, _axis(axis_name))


def axis_permute(tree: Any, axis_name: str, pairs: Iterable[Iterable[int]]) -> Any:
    """Sends along each `(source, target)`. An example that is no target gets zeros."""
    return Bridge().call("axis_permute", tree, _axis(axis_name), tuple(map(tuple, pairs)))


def axis_broadcast(tree: Any, axis_name: str, source: int) -> Any:
    """The tensors of example `source`."""
    return Bridge().call("axis_broadcast", tree, _axis(axis_name), integer("source", source))
