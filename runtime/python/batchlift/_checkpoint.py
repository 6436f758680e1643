"""torch.utils.checkpoint inside a transform, in both of its styles: see dispatch/checkpoint.h."""

import contextlib
import functools
import inspect
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from . import _native

_NEWER = "_checkpoint_without_reentrant_generator_impl"
GENERATOR = _NEWER if hasattr(checkpoint, _NEWER) else "_checkpoint_without_reentrant_generator"
_own_generator = getattr(checkpoint, GENERATOR)


@contextlib.contextmanager
def _region() -> Iterator[None]:
    functions = _native.functions
    region = functions["checkpoint_begin"]() if torch.is_grad_enabled() else None
    if region is None:
        yield
        return
    pack = functools.partial(functions["checkpoint_pack"], region)
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, functions["checkpoint_unpack"]):
            yield
    finally:
        obstacle = functions["checkpoint_end"](region)
    if obstacle:
        warnings.warn(
            f"torch.utils.checkpoint saves no memory here: {obstacle}", stacklevel=_level_of_user()
        )


def _level_of_user() -> int:
    packages = (
        frame.f_globals.get("__name__", "").partition(".")[0]
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )
    return next(
        (i for i, name in enumerate(packages) if name not in ("batchlift", "contextlib", "torch")),
        1,
    )


def reentrant(function: Any, preserve_rng_state: bool, *args: Any) -> Any:
    with _region():
        return function(*args)


def generator(*args: Any, **kwargs: Any) -> Iterator[None]:
    """What runs before and after the function, in the other style."""
    if not _native.in_transform():
        yield from _own_generator(*args, **kwargs)
        return
    given = inspect.signature(_own_generator).bind(*args, **kwargs).arguments
    if given.get("context_fn", checkpoint.noop_context_fn) is not checkpoint.noop_context_fn:
        raise _native.Error("torch.utils.checkpoint takes no context_fn inside a transform")
    with _region():
        yield
