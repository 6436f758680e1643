"""torch.utils.checkpoint inside a transform, where it keeps the activations after all.

PyTorch would run the function again after the transform has ended. Autograd would then save other
tensors than it did the first time, and could take them for those.
"""

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils import checkpoint

from . import _native

_NEWER = "_checkpoint_without_reentrant_generator_impl"
GENERATOR = _NEWER if hasattr(checkpoint, _NEWER) else "_checkpoint_without_reentrant_generator"
_own_generator = getattr(checkpoint, GENERATOR)


def _warn() -> None:
    warnings.warn(
        "torch.utils.checkpoint saves no memory inside a transform; use vmap's chunk_size",
        stacklevel=3,
    )


def reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    _warn()
    return function(*args)


def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
    """What runs before and after the function, in the other style."""
    if not _native.in_transform():
        yield from _own_generator(*args, **kwargs)
        return
    given = inspect.signature(_own_generator).bind(*args, **kwargs).arguments
    if given.get("context_fn", checkpoint.noop_context_fn) is not checkpoint.noop_context_fn:
        raise _native.Error("torch.utils.checkpoint takes no context_fn inside a transform")
    _warn()
    yield
