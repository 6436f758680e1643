"""What a recording takes for granted in Python, where the library cannot look.

The state that a function runs in gets a *label*, which goes to the library as one more argument,
so that each state has recordings of its own.
"""

import itertools
import operator
import pickle
import random
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from . import _indexing, _native
from ._bridge import Bridge, LastingBridge
from ._reachable import reachable_from
from ._subclasses import changes_functions
from ._transformed import Transformed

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

    def labelled(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Lowered arguments, with the label of the present state unless that is the first."""
        label = ""
        if self._known.modules:
            self._known = self._known.updated()
            label = self._known.label()
        if torch._C._len_torch_function_stack():
            label += str(_function_modes())
        return (*args, {_LABEL + label: ()}) if label else args

    @staticmethod
    def unlabelled(args: tuple[Any, ...]) -> tuple[Any, ...]:
        last = args[-1] if args else None
        return args[:-1] if type(last) is dict and next(iter(last), "").startswith(_LABEL) else args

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


class _SubclassError(Exception):
    pass


class _PlainTensors(LastingBridge):
    def lower_object(self, leaf: Any) -> Any:
        if changes_functions(leaf):
            raise _SubclassError
        return leaf


class Lasting(Transformed):
    """For a binding whose function records one example, and keeps that between calls."""

    def __init__(self, name: str, func: Callable[..., Any], *options: Any) -> None:
        super().__init__(name, func, *options)
        self._bridge, self._watched = _PlainTensors(), Watched(func)
        # The library holds `func` weakly, so that the garbage collector sees all its holders.
        this = weakref.proxy(self)
        self._handle = _native.functions[name](lambda *args: this._run(*args), *options)

    def _run(self, *lowered: Any) -> Any:
        callback = Bridge().callback(self._watched)
        if not is_recording():
            return callback(*Watched.unlabelled(lowered))
        with _indexing.for_any_example():
            return callback(*Watched.unlabelled(lowered))

    def __call__(self, /, *args: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args)
        try:
            lowered = self._bridge.lower(args)
        except _SubclassError:  # its attributes may change unseen, so no recording is kept
            lowered = None
        if lowered is None:
            return super().__call__(*args)
        return self._bridge.lift(self._handle(*self._watched.labelled(lowered)))
