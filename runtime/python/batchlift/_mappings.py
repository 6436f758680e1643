"""Mappings that torch does not know as pytrees, such as a tokenizer's output."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

_CONSTANTS = (type(None), bool, int, float, str)


class Outline(NamedTuple):
    """A mapping without its items' values."""

    cls: Any
    keys: tuple[Any, ...]
    constants: tuple[tuple[str, Any], ...]  # the attributes, by whether they can change unseen
    objects: tuple[tuple[str, "_Held"], ...]
    dropped: tuple[str, ...] = ()

    def filled(self, values: list[Any]) -> Any:
        mapping = self.cls(dict(zip(self.keys, values, strict=True)))
        attributes = getattr(mapping, "__dict__", {})
        attributes.update(self.constants, **{name: held.value for name, held in self.objects})
        for name in self.dropped:
            attributes.pop(name, None)
        return mapping

    def for_recording(self) -> "Outline | None":
        """A replay would miss a change to an object, so the function must do without it. That is
        likely only for private ones, such as a tokenizer's alignments."""
        names = tuple(name for name, _ in self.objects)
        are_private = all(name.startswith("_") for name in names)
        return self._replace(objects=(), dropped=names) if are_private else None


class _Held:
    """Is equal to what holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Held) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _has_same_items(value: Any, items: dict[Any, Any]) -> bool:
    return (
        isinstance(value, Mapping)
        and list(value) == list(items)
        and all(value[key] is item for key, item in items.items())
    )


def _holds_tensors(value: Any, depth: int = 4) -> bool:
    if isinstance(value, Mapping | list | tuple) and depth > 0:
        items = value.values() if isinstance(value, Mapping) else value
        return any(_holds_tensors(item, depth - 1) for item in items)
    return isinstance(value, torch.Tensor)


def outline_of(mapping: Mapping[Any, Any]) -> Outline | None:
    """None for a mapping without tensors, or whose class does not make it again from a dict."""
    if not _holds_tensors(mapping):
        return None
    cls: Any = type(mapping)
    items = dict(mapping)
    try:
        if not _has_same_items(cls(dict(items)), items):
            return None
    except Exception:  # the constructor means something else
        return None
    attributes = [
        (name, value)
        for name, value in getattr(mapping, "__dict__", {}).items()
        if not _has_same_items(value, items) and not (name in items and value is items[name])
    ]
    return Outline(
        cls,
        tuple(items),
        tuple((name, value) for name, value in attributes if type(value) in _CONSTANTS),
        tuple((name, _Held(value)) for name, value in attributes if type(value) not in _CONSTANTS),
    )
