"""Carries torch's pytrees through the library, whose trees are tuples and string-keyed dicts.

Any other node becomes a dict of its children, led by a tag that names its kind and holds no leaf:
`[a, b]` is `{"<list 1>": (), "0": a, "1": b}`. So the structure goes with the values, and no
binding has to know how a transform arranges its results.
"""

import enum
import functools
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from . import _native
from ._mappings import Outline, outline_of

_LEAVES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str})
# Objects that cannot change, so that a recording may take them for granted.
CONSTANTS = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, enum.Enum)


def _is_plain_key(key: Any) -> bool:
    return type(key) is str and key.isprintable() and not key.startswith("<")


def _identical(a: Any, b: Any) -> bool:
    """Stricter than ==, for which 1, 1.0 and True are one key."""
    if a is b or type(a) is not type(b) or torch.is_tensor(a):
        return a is b
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_identical, a, b))
    kind: Any = type(a)
    return bool(a == b) and (kind is str or kind.__repr__ is object.__repr__ or repr(a) == repr(b))


class _Constant:
    """The type of a node that has no children, and stands for its context."""


class _Kind:
    """A pytree node without its children."""

    _by_tag: "weakref.WeakValueDictionary[str, _Kind]" = weakref.WeakValueDictionary()
    _lock = threading.RLock()
    _numbers = itertools.count(1)

    def __init__(self, node_type: Any, context: Any) -> None:
        self.node_type = node_type
        self.context = context
        name = (context.cls if node_type is Outline else node_type).__name__
        self.tag = f"<{name} {next(self._numbers)}>"
        self._by_tag[self.tag] = self

    @classmethod
    def of(cls, node_type: Any, context: Any) -> "_Kind":
        with cls._lock:
            for kind in cls._by_tag.values():
                if kind.node_type is node_type and _identical(kind.context, context):
                    return kind
            return cls(node_type, context)

    @classmethod
    def tagged(cls, tag: str) -> "_Kind | None":
        return cls._by_tag.get(tag)

    def labels(self, count: int) -> list[str]:
        """What messages call the children: a mapping's keys, or else positions."""
        keys = [*self.context.keys] if self.node_type is Outline else self.context
        named = type(keys) is list and all(map(_is_plain_key, keys))
        return keys if named and len(set(keys)) == len(keys) == count else [*map(str, range(count))]


_LIST = _Kind(list, None)

# The thread that holds the lock during a fork is not in the child.
os.register_at_fork(after_in_child=lambda: setattr(_Kind, "_lock", threading.RLock()))


def _check_size(tree: Any) -> None:
    """Refuses a tree that is too large, in a time that goes with its distinct containers."""
    sizes: dict[int, tuple[Any, int]] = {}  # each node is held, so that its id stays its own

    def size(node: Any, depth: int) -> int:
        if type(node) in _LEAVES or depth > _native.MAX_TREE_DEPTH:
            return 1
        if id(node) not in sizes:
            kind = pytree.SUPPORTED_NODES.get(pytree._get_node_type(node))
            children = kind.flatten_fn(node)[0] if kind else ()
            sizes[id(node)] = node, 1 + sum(size(child, depth + 1) for child in children)
        return sizes[id(node)][1]

    if size(tree, 0) - 1 > _native.MAX_TREE_SIZE:
        raise _native.Error(f"a tree holds at most {_native.MAX_TREE_SIZE} values")


class _Walk:
    """What is known so far of a tree that is being lowered."""

    __slots__ = ("left", "root")

    def __init__(self, root: Any) -> None:
        self.root = root
        # Shared containers can make a tree vast, so it is measured after this many values.
        self.left: float = 100_000


class Bridge:
    """Converts trees for the calls that belong together, and keeps their kinds of node alive."""

    def __init__(self) -> None:
        self._kinds: set[_Kind] = set()

    def lower(self, tree: Any) -> Any:
        """A pytree as the library takes it."""
        return tree if type(tree) in _LEAVES else self._lower(tree, 0, _Walk(tree))

    def _lower(self, tree: Any, depth: int, walk: _Walk) -> Any:
        node_type: Any = type(tree)
        if node_type in _LEAVES:
            return tree
        if depth > _native.MAX_TREE_DEPTH:
            raise _native.Error(f"containers nest at most {_native.MAX_TREE_DEPTH} deep")
        if walk.left < 0:
            walk.left = math.inf
            _check_size(walk.root)
        depth += 1
        if node_type is tuple or node_type is _native.Ragged:
            walk.left -= len(tree)
            return node_type([self._lower(child, depth, walk) for child in tree])
        if node_type is dict and all(map(_is_plain_key, tree)):
            walk.left -= len(tree)
            return {key: self._lower(child, depth, walk) for key, child in tree.items()}
        node_type = pytree._get_node_type(tree)
        if node_type in pytree.SUPPORTED_NODES:
            children, context = pytree.SUPPORTED_NODES[node_type].flatten_fn(tree)
        elif isinstance(tree, Mapping) and (context := self.outline(tree)):
            node_type, children = Outline, [*tree.values()]
        else:
            return self.lower_object(tree)
        walk.left -= len(children)
        kind = _LIST if node_type is list else _Kind.of(node_type, context)
        self._kinds.add(kind)
        lowered = [self._lower(child, depth, walk) for child in children]
        return {kind.tag: (), **dict(zip(kind.labels(len(lowered)), lowered, strict=True))}

    def outline(self, mapping: Mapping[Any, Any]) -> Outline | None:
        """None makes the mapping a leaf."""
        return outline_of(mapping)

    def lower_object(self, leaf: Any) -> Any:
        """A leaf of any but the usual types."""
        return leaf

    def lower_constant(self, leaf: Any) -> Any:
        """An immutable object as a part of the tree's structure."""
        kind = _Kind.of(_Constant, leaf)
        self._kinds.add(kind)
        return {kind.tag: ()}

    def lift(self, tree: Any) -> Any:
        """The inverse of `lower`. A function of the library becomes one of pytrees."""
        node_type = type(tree)
        if node_type is tuple:
            return tuple([self.lift(child) for child in tree])
        if node_type is _native.Handle:
            return functools.partial(self.apply, tree)
        if node_type is not dict:
            return tree
        kind = _Kind.tagged(next(iter(tree), ""))
        if kind is None:
            return {key: self.lift(child) for key, child in tree.items()}
        if kind.node_type is _Constant:
            return kind.context
        children = [self.lift(child) for child in tree.values()][1:]
        if kind.node_type is Outline:
            return kind.context.filled(children)
        return pytree.SUPPORTED_NODES[kind.node_type].unflatten_fn(children, kind.context)

    def callback(self, func: Callable[..., Any], /, **kwargs: Any) -> Callable[..., Any]:
        """A function of pytrees as the library can call it."""
        return lambda *args: self.lower(func(*self.lift(args), **kwargs))

    def apply(self, function: _native.Handle, *args: Any) -> Any:
        """Calls a function of the library on pytrees."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.apply)(function, *args)
        return self.lift(function(*self.lower(args)))

    def call(self, name: str, *args: Any) -> Any:
        """Calls an entry of the table in bindings.c."""
        return self.apply(_native.functions[name], *args)


class LastingBridge(Bridge):
    """For the arguments of a function that is recorded once and then replayed."""

    def outline(self, mapping: Mapping[Any, Any]) -> Outline | None:
        outline = outline_of(mapping)
        return outline and outline.for_recording()
