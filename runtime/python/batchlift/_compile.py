"""compile: record a function once, and replay an optimised plan of it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from . import _native
from ._bridge import Bridge
from ._settings import integer


class Compiled:
    """What `compile` returns. It holds the plans, so keep it for as long as you call it."""

    def __init__(self, func: Callable[..., Any], cache_size: int) -> None:
        functools.update_wrapper(self, func, updated=())
        self._func = func
        self._bridge = Bridge()
        # The garbage collector cannot see through the library's function, so a strong reference
        # from there would never free a model that holds its own compiled method.
        this = weakref.proxy(self)
        self._handle = _native.functions["compile"](lambda *args: this._run(*args), cache_size)

    def _run(self, *lowered: Any) -> Any:
        args, kwargs = self._bridge.lift(lowered)
        return self._bridge.lower(self._func(*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._bridge.apply(self._handle, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        raise TypeError("compile cannot decorate a method; compile the bound method instead")

    def plan(self, /, *args: Any, **kwargs: Any) -> str:
        """Lists the plan for such arguments, or says why the function runs eagerly on them.

        Calls the function on them if it has not met such arguments yet.
        """
        lowered = self._bridge.lower((args, kwargs))
        return str(_native.functions["plan_of"](self._handle, lowered))


def compile(func: Callable[..., Any], *, cache_size: int | None = None) -> Compiled:
    """The function that gives what `func` gives, from a plan recorded for each kind of arguments.

    A replay does not run `func`, so pass what changes as arguments. It does see in-place updates
    to the tensors that `func` captured. `func` itself runs when autograd tracks one of its
    tensors, or when an argument is anything but a pytree of tensors, numbers, strings and None.
    `cache_size` is how many plans are kept, 256 by default.
    """
    if not callable(func):
        raise TypeError(f"compile takes a function, not {type(func).__name__}")
    if cache_size is not None and (cache_size := integer("cache_size", cache_size)) < 1:
        raise ValueError(f"compile: cache_size must be positive, not {cache_size}")
    return Compiled(func, cache_size or 0)
