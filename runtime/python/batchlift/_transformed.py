"""What the transforms return: functions that can be copied and pickled along with a model."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ._bridge import Bridge
from ._subclasses import keeping_subclasses


class Transformed:
    """`func` under the binding `name`. Keyword arguments reach it untransformed."""

    def __init__(self, name: str, func: Callable[..., Any], *options: Any) -> None:
        if not callable(func):
            raise TypeError(f"{name} takes a function, not {type(func).__name__}")
        functools.update_wrapper(self, func, updated=())
        vars(self).setdefault("__name__", name)
        self._binding, self._func, self._options = name, func, options

    # The library's function lasts for one call: the garbage collector cannot see through it, and
    # would never free a model that holds a transform of its own method.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        bridge = Bridge()
        callback = bridge.callback(keeping_subclasses(self._func, args), **kwargs)
        return bridge.call(self._binding, callback, *self._options)(*args)

    def unnamed_vmap_dims(self) -> tuple[Any, ...] | None:
        """(in_dims, out_dims), if this is a vmap whose examples cannot see one another."""
        return self._options[:2] if self._binding == "vmap" and self._options[5] is None else None

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"{self._binding}({self._func!r})"

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._global_name() or (type(self), (self._binding, self._func, *self._options))

    def _global_name(self) -> str | None:
        """As a decorator, it has taken the name by which pickle would look for `func`."""
        name = vars(self).get("__qualname__", "")
        try:
            found = operator.attrgetter(name)(sys.modules[self.__module__])
        except (AttributeError, KeyError):
            return None
        return str(name) if found is self else None
