"""compile: record a function once, and replay an optimised plan of it."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from . import _native
from ._bridge import CONSTANTS, Bridge, LastingBridge
from ._indexing import traceable
from ._settings import integer
from ._surroundings import Watched, is_recording
from ._transformed import Transformed

P = ParamSpec("P")
R = TypeVar("R")


class _CannotReplayError(Exception):
    pass


class _Arguments(LastingBridge):
    def lower_object(self, leaf: Any) -> Any:
        if isinstance(leaf, CONSTANTS):
            return self.lower_constant(leaf)
        if type(leaf) is not complex:
            raise _CannotReplayError(f"an argument is of the class {type(leaf).__name__}")
        return leaf


class _Results(Bridge):
    def lower_object(self, leaf: Any) -> Any:
        if isinstance(leaf, CONSTANTS):
            return self.lower_constant(leaf)
        if torch.is_tensor(leaf) and is_recording():  # it would lose its class, even in this call
            raise _CannotReplayError(f"a result is of the class {type(leaf).__name__}")
        return leaf


class Compiled(Generic[P, R]):
    """What `compile` returns. It holds the plans, so keep it for as long as you call it."""

    def __init__(self, func: Callable[P, R], cache_size: int) -> None:
        functools.update_wrapper(self, func, updated=())
        self._func, self._watched, self._cache_size = func, Watched(func), cache_size
        self._has_spoken = False
        self._arguments, self._results = _Arguments(), _Results()
        # The garbage collector cannot see through the library's function, so a strong reference
        # from there would never free a model that holds its own compiled method.
        this = weakref.proxy(self)
        run = traceable(lambda *args: this._run(*args))
        self._handle = _native.functions["compile"](run, cache_size, self._vmap_dims())

    def _vmap_dims(self) -> Any:
        dims = self._func.unnamed_vmap_dims() if isinstance(self._func, Transformed) else None
        return dims and ((self._arguments.lower(dims[0]),), self._results.lower(dims[1]))

    def _lower(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return self._watched.labelled(self._arguments.lower((args, kwargs)))

    def _run(self, *lowered: Any) -> Any:
        args, kwargs = self._arguments.lift(Watched.unlabelled(lowered)[0])
        return self._results.lower(self._watched(*args, **kwargs))

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if is_dynamo_compiling():
            result = torch.compiler.disable(self.__call__)(*args, **kwargs)
            return result
        try:
            lowered = self._lower(args, kwargs)
        except _CannotReplayError as reason:
            lowered = None
            if not self._has_spoken:
                self._has_spoken = True
                _native.functions["warn"](f"compile runs the function eagerly: {reason}")
        if lowered is None:
            return self._func(*args, **kwargs)
        result = self._results.lift(self._handle(*lowered))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without plans, which would hold the original's tensors."""
        return Compiled, (self._func, self._cache_size)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self
        raise TypeError("compile cannot decorate a method; compile the bound method instead")

    def plan(self, /, *args: P.args, **kwargs: P.kwargs) -> str:
        """Lists the plan for such arguments, or says why the function runs eagerly on them.

        Calls the function on them if it has not met such arguments yet.
        """
        try:
            lowered = self._lower(args, kwargs)
        except _CannotReplayError as reason:
            return f"runs eagerly: {reason}"
        return str(_native.functions["plan_of"](self._handle, lowered))


def compile(func: Callable[P, R], *, cache_size: int | None = None) -> Compiled[P, R]:
    """The function that gives what `func` gives, from a plan recorded for each kind of arguments.

    A replay does not run `func`, so pass what changes as arguments. It does see in-place updates
    to the tensors that `func` captured, and a module's `train()` and `eval()`. `func` itself runs
    when it keeps state or draws random numbers in Python, or when an argument is an object that
    may change. Transforms and autograd get plans of their own.
    `cache_size` is how many plans are kept, 256 by default.
    """
    if not callable(func):
        raise TypeError(f"compile takes a function, not {type(func).__name__}")
    if cache_size is not None and (cache_size := integer("cache_size", cache_size)) < 1:
        raise ValueError(f"compile: cache_size must be positive, not {cache_size}")
    return Compiled(func, cache_size or 0)
