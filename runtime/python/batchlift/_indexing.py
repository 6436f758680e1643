"""Subscripts that hold a 0-dim integer tensor with a value for each example; see indexing.c.

Such an index removes its dim, as an int does. The result is a copy, since no view has another
offset for each example: x[i, j] = v works, and x[i][j] = v takes the examples one by one.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _native

_Split = tuple[list[torch.Tensor | None], tuple[Any, ...]]


class _Recording(threading.local):
    # While one example is recorded for all: the copies that stand for views, and their sources.
    versions: list[tuple[torch.Tensor, int]] | None = None


_recording = _Recording()
_varies = _native.functions["varies"]
_is_tracing = _native.functions["is_tracing"]


@contextlib.contextmanager
def for_any_example() -> Iterator[None]:
    """Keeps a recording from taking the value of such an index for granted."""
    outer, versions = _recording.versions, list[tuple[torch.Tensor, int]]()
    _recording.versions = versions
    try:
        yield
    finally:
        _recording.versions = outer
    if any(tensor._version != version for tensor, version in versions):
        raise _native.Error("the function writes to a tensor after indexing it by another")


def traceable(func: Callable[..., Any]) -> Callable[..., Any]:
    """`func`, which does that while it is traced."""

    def run(*args: Any) -> Any:
        if not _is_tracing():
            return func(*args)
        with for_any_example():
            return func(*args)

    return run


def _counts_a_mask_as_one_dim() -> bool:
    """Older versions of torch apply the 1 of x[mask, 1] to dim 1, whatever the mask's rank."""
    x, mask = (
        torch.zeros(2, 2, 2, 3, device="cpu"),
        torch.ones(2, 2, dtype=torch.bool, device="cpu"),
    )
    return x[mask, :, 1:].shape != (4, 2, 2)


_MASK_IS_ONE_DIM = _counts_a_mask_as_one_dim()


def _is_hidden_integer(item: Any) -> bool:
    return (
        isinstance(item, torch.Tensor)
        and item.ndim == 0
        and item.dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
        and (_recording.versions is not None or _varies(item))
    )


def _dims_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, slice):
        return 1
    item = torch.as_tensor(item)
    return item.ndim if item.dtype in (torch.bool, torch.uint8) else 1


def _split(tensor: torch.Tensor, index: Any) -> _Split | None:
    """ATen's indices for the first hidden integer alone, and the subscript without it."""
    items = index if isinstance(index, tuple) else (index,)
    for position, item in enumerate(items):
        if _is_hidden_integer(item):
            before, after = items[:position], items[position + 1 :]
            dim = sum(map(_dims_taken, before))
            if any(earlier is Ellipsis for earlier in before):
                dim = tensor.ndim - 1 - sum(map(_dims_taken, after))
            if _MASK_IS_ONE_DIM:
                dim -= sum(max(_dims_taken(earlier) - 1, 0) for earlier in before)
            return [*[None] * dim, item.long()], before + after
    return None


def get_item(tensor: torch.Tensor, index: Any) -> Any:
    split = _split(tensor, index)
    if split is None:
        return NotImplemented
    indices, rest = split
    dim = len(indices) - 1
    if _recording.versions is not None and not _varies(indices[dim]):
        part = torch.ops.aten.index(tensor, indices)
        _recording.versions += (tensor, tensor._version), (part, part._version)
        return part[rest]
    try:
        part = torch.ops.aten.narrow.Tensor(tensor, dim, indices[dim], 1)
    except RuntimeError:
        torch.ops.aten.index(tensor, indices)  # raises the IndexError that a subscript gives
        raise
    return part.squeeze(dim)[rest]


def set_item(tensor: torch.Tensor, index: Any, value: Any) -> Any:
    split = _split(tensor, index)
    if split is None:
        return NotImplemented
    indices, rest = split
    part = torch.ops.aten.index(tensor, indices)
    part[rest] = value
    return torch.ops.aten.index_put_(tensor, indices, part)
