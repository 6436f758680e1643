"""Finds the modules and the random number generators that a function can get at."""

import collections
import gc
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

MOST_OBJECTS = 20_000
LARGEST_CONTAINER = 1_000  # a larger one holds data, not parts of a model

_ATOMS = (int, float, str, bytes, type(None), torch.Tensor, types.FrameType, types.CodeType)
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy"}


def _is_library(name: Any) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _parts_of_function(func: types.FunctionType) -> Iterator[Any]:
    yield from (func.__closure__, func.__defaults__, func.__kwdefaults__, vars(func))
    if _is_library(func.__globals__.get("__name__")):
        return
    names = set(_names(func.__code__))
    for value in [func.__globals__[name] for name in names if name in func.__globals__]:
        yield value
        if type(value) is types.ModuleType and not _is_library(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _parts(item: Any) -> list[Any]:
    kind = type(item)
    if kind is types.FunctionType:
        return [*_parts_of_function(item)]
    if issubclass(kind, type):
        return [] if _is_library(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(kind, types.ModuleType):
        return []
    if kind in (list, tuple, dict, set) and len(item) > LARGEST_CONTAINER:
        return []
    return gc.get_referents(item)


def _generator_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy.random")
    return (random.Random, numpy.BitGenerator, numpy.RandomState) if numpy else (random.Random,)


def reachable_from(func: Any) -> tuple[list[torch.nn.Module], list[Any]]:
    """Searches closures, the globals that code names, and attributes, the nearest first."""
    modules: dict[int, torch.nn.Module] = {}
    generators, generator_types = [], _generator_types()
    seen, queue = {id(func): func}, collections.deque([func])
    while queue:
        item = queue.popleft()
        if issubclass(type(item), generator_types):
            generators.append(item)
            continue
        if issubclass(type(item), torch.nn.Module) and id(item) not in modules:
            modules.update((id(module), module) for module in item.modules())
        for part in _parts(item) if len(seen) < MOST_OBJECTS else ():
            if not issubclass(type(part), _ATOMS) and id(part) not in seen:
                seen[id(part)] = part
                queue.append(part)
    return [*modules.values()], generators
