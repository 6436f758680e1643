"""What the statistics of gradients give: functions that keep their recordings between calls."""

import numbers
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from . import _indexing, _native
from ._bridge import CONSTANTS, Bridge, LastingBridge
from ._subclasses import changes_functions, keeping_subclasses
from ._surroundings import Watched, is_recording
from ._transformed import Transformed

# A function of the library, its arguments, and the bridge that they went over.
_Call = tuple[Any, Any, Bridge]


class Options(NamedTuple):
    """Those of bl_clip_options, in the order in which bindings.c reads them."""

    in_dims: Any
    chunk_size: int
    randomness: int
    axis_name: str | None
    float32_sum: bool
    record_each_call: bool
    has_aux: bool
    by_group: bool
    two_batches: bool


class _MayChangeError(Exception):
    """An argument of this class has attributes, which may change unseen between calls."""


class _PlainTensors(LastingBridge):
    def lower_object(self, leaf: Any) -> Any:
        if isinstance(leaf, CONSTANTS):
            return self.lower_constant(leaf)
        if changes_functions(leaf) or not isinstance(leaf, torch.Tensor | complex):
            raise _MayChangeError(type(leaf))
        return leaf


def _for_any_example(callback: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if not is_recording():
        return callback(*args)
    with _indexing.for_any_example():
        return callback(*args)


class Statistic(Transformed):
    """`loss` under the binding `name`, with Options and then the statistic's own settings.

    Keyword arguments go to the library in one more argument, with the label of the state.
    """

    def __init__(self, name: str, loss: Callable[..., Any], *options: Any) -> None:
        super().__init__(name, loss, *options)
        self._bridge, self._watched = _PlainTensors(), Watched(loss)
        self._has_spoken = False
        self._own = Bridge()  # for the options
        # Settings such as a NumPy array, each with the tensor that shows it to the library.
        self._mirrors: list[tuple[Any, torch.Tensor]] = []
        self._settings = self._own.lower(pytree.tree_map(self._readable, options[1:]))
        # The library holds `loss` weakly, so that the garbage collector sees all its holders.
        this = weakref.proxy(self)
        self._callback = lambda *args: this._run(*args)
        # By how many arguments come before that extra one; None is for calls in which it is empty.
        self._handles: dict[int | None, Any] = {None: self._make(self._callback, None)}

    def _readable(self, setting: Any) -> Any:
        if isinstance(setting, numbers.Real):
            return int(setting) if isinstance(setting, numbers.Integral) else float(setting)
        if torch.is_tensor(setting) or not hasattr(setting, "__float__"):
            return setting
        with torch.inference_mode(False):
            self._mirrors.append((setting, torch.ones((), dtype=torch.float64, device="cpu")))
        return self._mirrors[-1][1]

    def _make(self, callback: Callable[..., Any], count: int | None, **changes: Any) -> Any:
        in_dims, *others = self._options[0]._replace(**changes)
        if count is not None:
            if type(in_dims) is not tuple:
                in_dims = (None, *[in_dims] * (count - 1))
            if len(in_dims) != count:
                raise _native.Error(
                    f"{self._binding}: in_dims has {len(in_dims)} entries, "
                    f"but the loss gets {count} positional arguments"
                )
            in_dims = (*in_dims, None)
        options = self._own.lower((in_dims, *others))
        return _native.functions[self._binding](callback, options, *self._settings)

    def _run(self, *lowered: Any) -> Any:
        bridge, (args, keywords) = Bridge(), Watched.unlabelled(lowered)
        callback = bridge.callback(self._watched, **dict(bridge.lift(keywords)))
        return _for_any_example(callback, args)

    def _has_two_batches(self, args: tuple[Any, ...]) -> bool:
        return self._options[0].two_batches and [*map(type, args[1:])] == [tuple, tuple]

    def _loss_arguments(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        batch = args[1] if self._has_two_batches(args) else args[1:]
        leading = (self._binding == "grad_dots") + self._options[0].by_group
        return (*args[:1], *batch[leading:])

    def _prepare_once(self, args: tuple[Any, ...], kwargs: dict[str, Any], kind: type) -> _Call:
        bridge = Bridge()
        loss = keeping_subclasses(self._func, self._loss_arguments(args))
        callback = bridge.callback(loss, **kwargs)
        if not self._has_spoken and not issubclass(kind, torch.Tensor):
            self._has_spoken = True
            _native.functions["warn"](
                f"{self._binding} records the loss on every call: an argument is a {kind.__name__}"
            )

        def run(*lowered: Any) -> Any:
            return _for_any_example(callback, lowered)

        return self._make(run, None, record_each_call=True), bridge.lower(args), bridge

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        for setting, mirror in self._mirrors:
            mirror.fill_(float(setting))
        try:
            lowered, keywords = self._bridge.lower((args, kwargs))
        except _MayChangeError as reason:
            return self._prepare_once(args, kwargs, *reason.args)
        has_extra = kwargs or type(self._options[0].in_dims) is tuple
        count = len(self._loss_arguments(args)) if has_extra else None
        if count not in self._handles:
            self._handles[count] = self._make(self._callback, count)
        extra = self._watched.labelled((), keywords if has_extra else ())
        if self._has_two_batches(args):
            lowered, extra = (lowered[0], lowered[1] + extra, lowered[2] + extra), ()
        return self._handles[count], lowered + extra, self._bridge

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        function, lowered, bridge = self._prepare(args, kwargs)
        return bridge.lift(function(*lowered))

    def plan(self, /, *args: Any, **kwargs: Any) -> str:
        """Says which way each parameter takes on such arguments, and why."""
        function, lowered, _bridge = self._prepare(args, kwargs)
        return str(_native.functions["plan_of"](function, lowered))
