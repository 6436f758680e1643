"""What a recording takes for granted in Python, where the library cannot look.

The state that a function runs in gets a *label*, which goes to the library as one more argument,
so that each state has recordings of its own.
"""

import itertools
import operator
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from . import _native
from ._reachable import reachable_from

is_recording = _native.functions["is_recording"]
note_unseen = _native.functions["note_unseen"]

_LABEL = "<state "
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
_PATIENCE = 3  # calls in a row that find something else in those
_is_training = operator.attrgetter("training")


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()  # it has none, and so never the same
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.state)


def _random_states(generators: list[Any]) -> list[Any]:
    return [random.getstate(), *map(_state_of, generators)]


def _global_generators() -> list[Any]:
    numpy = sys.modules.get("numpy.random")
    return [numpy.random_sample.__self__] if numpy else []


def _identities(tables: tuple[dict[str, Any], ...]) -> list[int]:
    return [*map(id, itertools.chain.from_iterable(map(dict.values, tables)))]


def _function_modes() -> list[str]:
    """Each is the default device that it sets, or else empty."""
    modes = _get_current_function_mode_stack()
    return [str(mode.device) if type(mode) is DeviceContext else "" for mode in modes]


class _Modules(NamedTuple):
    """The modules that a function can reach, as they were at its last call."""

    modules: tuple[torch.nn.Module, ...] = ()
    first_flags: tuple[bool, ...] = ()  # `training` of each, when it was found
    tables: tuple[dict[str, Any], ...] = ()  # their _TABLES
    identities: list[int] = []  # noqa: RUF012
    replacements: int = 0  # how many calls have found something else in the tables
    streak: int = 0  # and how many in a row

    def including(self, found: list[torch.nn.Module]) -> "_Modules":
        known = set(map(id, self.modules))
        new = tuple(module for module in found if id(module) not in known)
        every = (vars(module).get(name) for module in new for name in _TABLES)
        tables = tuple(table for table in every if isinstance(table, dict))
        return self._replace(
            modules=self.modules + new,
            first_flags=self.first_flags + tuple(map(_is_training, new)),
            tables=self.tables + tables,
            identities=self.identities + _identities(tables),
        )

    def updated(self) -> "_Modules":
        identities = _identities(self.tables)
        if identities == self.identities:
            return self._replace(streak=0) if self.streak else self
        return self._replace(
            identities=identities, replacements=self.replacements + 1, streak=self.streak + 1
        )

    def label(self) -> str:
        flags = tuple(map(_is_training, self.modules))
        if self.streak >= _PATIENCE:
            return "replaced"
        if flags == self.first_flags and not self.replacements:
            return ""
        toggled = itertools.compress(itertools.count(), map(operator.ne, flags, self.first_flags))
        return f"{self.replacements} {[*toggled]}"


class Watched:
    """A function, with the state that it was recorded in."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self._func = func
        self._known = _Modules()

    def labelled(self, args: tuple[Any, ...], extra: Any = ()) -> tuple[Any, ...]:
        """Lowered arguments, and one more if there is a label for the state, or an `extra`."""
        label = ""
        if self._known.modules:
            self._known = self._known.updated()
            label = self._known.label()
        if torch._C._len_torch_function_stack():
            label += str(_function_modes())
        return (*args, {_LABEL + label: extra}) if label or extra != () else args

    @staticmethod
    def unlabelled(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        """The arguments of `labelled`."""
        last = args[-1] if args else None
        if type(last) is dict and next(iter(last), "").startswith(_LABEL):
            return args[:-1], *last.values()
        return args, ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_recording():
            return self._func(*args, **kwargs)
        modules, generators = reachable_from(self._func)
        self._known = self._known.including(modules)
        if self._known.streak >= _PATIENCE:
            note_unseen("parts of a module are replaced between calls")
        if not all(_function_modes()):
            note_unseen("a torch function mode is active")
        generators += _global_generators()
        before = _random_states(generators)
        result = self._func(*args, **kwargs)
        if _random_states(generators) != before:
            note_unseen("the function draws random numbers from Python or NumPy")
        return result
