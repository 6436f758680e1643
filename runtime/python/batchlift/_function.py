"""torch.autograd.Function inside a transform, as a function with custom rules.

`forward` runs once, where it was called, on constants. Its results then pass through an identity
whose rules are the class's `backward` and `jvp`. The rules run at other levels, where the caller's
tensors mean nothing, so each tensor in `ctx` is passed as an argument or a result of that identity.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import Function
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import CheckpointFunction

from . import _checkpoint, _native
from ._native import Error
from ._settings import RANDOMNESSES

Rule = Callable[..., Any]

_custom = _native.functions["custom"]
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


class _Context(FunctionCtx):
    to_save: Any = ()
    saved_for_forward: Any = ()
    dirty_tensors: Any = ()
    non_differentiable: Any = ()
    materialize_grads = True
    output_grad_dtypes = None
    needs_input_grad: tuple[bool, ...]
    saved_tensors: tuple[Any, ...]


class _Slot(NamedTuple):
    """Where a rule finds a tensor of the context."""

    group: str
    position: int


class _Template:
    """A tree without its tensors."""

    def __init__(self, tree: Any, place: Callable[[torch.Tensor], _Slot]) -> None:
        leaves, self._spec = pytree.tree_flatten(
            tree, lambda node: not pytree.tree_any(torch.is_tensor, node)
        )
        self._leaves = [place(leaf) if torch.is_tensor(leaf) else leaf for leaf in leaves]

    def fill(self, **groups: Sequence[Any]) -> Any:
        leaves = (groups[x.group][x.position] if type(x) is _Slot else x for x in self._leaves)
        return self._spec.unflatten(leaves)


def _split(tree: Any) -> tuple[_Template, tuple[torch.Tensor, ...]]:
    tensors: list[torch.Tensor] = []

    def place(tensor: torch.Tensor) -> _Slot:
        tensors.append(tensor)
        return _Slot("tensors", len(tensors) - 1)

    return _Template(tree, place), tuple(tensors)


def _is_differentiable(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _stand_in(alias: Any, tracked: bool) -> Any:
    """Makes requires_grad of a fresh tensor read as that of the input which it stands for. Some
    classes ask it, and not ctx.needs_input_grad, which gradients to compute."""
    if tracked:
        alias._batchlift_stands_for_tracked = True
    return alias


def _find(tensor: Any, values: Sequence[Any]) -> int | None:
    return next((i for i, value in enumerate(values) if value is tensor), None)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _with_rules(sources: Any, results: Sequence[torch.Tensor], vjp: Rule, jvp: Rule) -> Any:
    """`results`, with the rules as their derivatives by `sources`."""
    identity = _custom(
        lambda sources, results: results,
        lambda args, results, cotangents: (vjp(args[0], results, cotangents), None),
        lambda args, results, tangents: jvp(args[0], results, tangents[0]),
        None,
    )
    return identity(sources, tuple(result.detach() for result in results))


def _forward_by_vmap_rule(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`forward`, which each enclosing vmap runs through the class's `vmap`."""
    arguments, tensors = _split(args)
    templates: list[_Template] = []

    def tensors_of(result: Any) -> tuple[torch.Tensor, ...]:
        template, found = _split(result)
        templates.append(template)
        return found

    def rule(given: tuple[Any, ...], dims: tuple[Any, ...], randomness: int) -> Any:
        size = next(len(x) for x, dim in zip(given, dims, strict=True) if dim is not None)
        nones = pytree.tree_map(lambda x: x if torch.is_tensor(x) else None, args)
        in_dims = _split(nones)[0].fill(tensors=dims)
        info = VmapInfo(size, RANDOMNESSES[randomness])
        result, out_dims = cls.vmap(info, in_dims, *arguments.fill(tensors=given), **kwargs)
        leaves, spec = pytree.tree_flatten(result)
        out_dims = pytree._broadcast_to_and_flatten(out_dims, spec)
        if out_dims is None:
            raise Error(f"the out_dims that {cls.__name__}.vmap gave do not match its result")
        for i, (leaf, dim) in enumerate(zip(leaves, out_dims, strict=True)):
            if torch.is_tensor(leaf):
                shared = dim is None
                leaves[i] = (
                    leaf.expand(size, *leaf.shape).clone() if shared else leaf.movedim(dim, 0)
                )
        return tensors_of(spec.unflatten(leaves))

    def forward(*given: torch.Tensor) -> Any:
        return tensors_of(cls.forward(*arguments.fill(tensors=given), **kwargs))

    results = _custom(forward, None, None, rule)(*tensors)
    return templates[-1].fill(tensors=results)


class _Rules:
    """The derivatives of one call. It holds no tensor with a history: the graph holds it."""

    def __init__(self, cls: Any, ctx: _Context, inputs: Sequence[Any], outputs: Sequence[Any]):
        self.cls = cls
        self.input_count = len(inputs)
        self.tracked = [i for i, x in enumerate(inputs) if _is_differentiable(x)]
        self.dirty = [i for i, x in enumerate(inputs) if _find(x, ctx.dirty_tensors) is not None]
        self.active = [
            i
            for i, x in enumerate(outputs)
            if _is_differentiable(x) and _find(x, ctx.non_differentiable) is None
        ]
        self.saved_sources: dict[int, bool] = {}  # whether each is tracked
        self.saved_results: set[int] = set()
        self.residuals: list[torch.Tensor] = []
        self.versions = [
            (x.detach(), x._version)
            for x in ctx.to_save
            if torch.is_tensor(x) and not x.is_inference() and _find(x, ctx.dirty_tensors) is None
        ]
        sources = [None if i in self.dirty else inputs[i] for i in self.tracked]
        results = [outputs[i] for i in self.active]

        def place(tensor: torch.Tensor) -> _Slot:
            if (position := _find(tensor, sources)) is not None:
                self.saved_sources[position] = tensor.requires_grad
                return _Slot("sources", position)
            if (position := _find(tensor, results)) is not None:
                self.saved_results.add(position)
                return _Slot("results", position)
            self.residuals.append(tensor)
            return _Slot("residuals", len(self.residuals) - 1)

        self.context = _Template(vars(ctx), place)
        self.zero_inputs = [self._zeros(ctx, x) for x in inputs]
        self.zero_outputs = [self._zeros(ctx, x) for x in outputs]

    @staticmethod
    def _zeros(ctx: _Context, like: Any) -> Callable[[], Any]:
        """What a rule gets for a value that has no derivative."""
        if not torch.is_tensor(like) or not ctx.materialize_grads:
            return lambda: None
        shape, dtype, device = like.shape, like.dtype, like.device
        return lambda: torch.zeros(shape, dtype=dtype, device=device)

    def _restore(self, given: Any, results: Any) -> _Context:
        sources = list(given[0])
        for position, tracked in self.saved_sources.items():
            sources[position] = _stand_in(sources[position].view_as(sources[position]), tracked)
        ctx = _Context()
        vars(ctx).update(self.context.fill(sources=sources, residuals=given[1], results=results))
        return ctx

    def _refuse_second_derivative(self, *_: Any) -> Any:
        raise Error(f"{self.cls.__name__}.backward is marked @once_differentiable")

    def _backward(self, ctx: _Context, cotangents: list[Any]) -> tuple[Any, ...]:
        cls = self.cls
        backward = cls.backward if cls.vjp is Function.vjp else cls.vjp
        args = [cotangents] if getattr(cls, "boxed_grads_call", False) else cotangents
        if getattr(backward, "__code__", None) is not _ONCE_DIFFERENTIABLE:
            return _as_tuple(backward(ctx, *args))
        sources = _split((vars(ctx), cotangents))[1]
        with torch.no_grad():
            template, gradients = _split(_as_tuple(backward(ctx, *args)))
        refuse = self._refuse_second_derivative
        return tuple(template.fill(tensors=_with_rules(sources, gradients, refuse, refuse)))

    def vjp(self, given: Any, results: Any, cotangents: Any) -> Any:
        name = self.cls.__name__
        if any(tensor._version != version for tensor, version in self.versions):
            raise Error(f"a tensor that {name} saved was modified by an in-place operation")
        ctx = self._restore(given, results)
        ctx.saved_tensors = tuple(ctx.to_save)
        known = dict(zip(self.active, cotangents, strict=True))
        found = self._backward(
            ctx, [known[i] if i in known else zero() for i, zero in enumerate(self.zero_outputs)]
        )
        if len(found) < self.input_count or any(x is not None for x in found[self.input_count :]):
            raise Error(
                f"{name}.backward gave {len(found)} gradients for {self.input_count} inputs"
            )
        gradients = [found[i] for i in self.tracked]
        for i, (gradient, source) in enumerate(zip(gradients, given[0], strict=True)):
            if torch.is_tensor(gradient) and gradient.shape != source.shape:
                gradients[i] = gradient.sum_to_size(source.shape)
        return tuple(gradients), None

    def jvp(self, given: Any, results: Any, tangents: Any) -> Any:
        ctx = self._restore(given, results)
        ctx.saved_tensors = tuple(ctx.saved_for_forward)
        pairs = zip(self.tracked, tangents[0], strict=True)
        known = {i: tangent.clone() if i in self.dirty else tangent for i, tangent in pairs}
        args = [known[i] if i in known else zero() for i, zero in enumerate(self.zero_inputs)]
        found, count = _as_tuple(self.cls.jvp(ctx, *args)), len(self.zero_outputs)
        if len(found) != count:
            raise Error(f"{self.cls.__name__}.jvp gave {len(found)} tangents for {count} results")
        return tuple(found[i] for i in self.active)


def apply(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
    """What `cls.apply(*args, **kwargs)` does while a transform is running."""
    kwargs = kwargs or {}
    # A torch.library op's autograd kernel: the dispatcher calls it for each level by itself.
    if cls.__name__.startswith("GeneratedBackwardFor_"):
        return _native.host_apply(cls, args, kwargs)
    if cls is CheckpointFunction:
        if _native.in_transform():
            return _checkpoint.reentrant(*args)
        return _native.host_apply(cls, args, kwargs)
    ctx = _Context()
    has_setup = cls.setup_context is not Function.setup_context
    if has_setup or kwargs:
        bound = inspect.signature(cls.forward).bind(
            *(args if has_setup else (ctx, *args)), **kwargs
        )
        bound.apply_defaults()
        args, kwargs = bound.args[0 if has_setup else 1 :], bound.kwargs
    ctx.needs_input_grad = tuple(torch.is_tensor(x) and x.requires_grad for x in args)
    inputs = tuple(
        _stand_in(x.detach(), x.requires_grad) if _is_differentiable(x) else x for x in args
    )
    with torch.no_grad():
        if not has_setup:
            result = cls.forward(ctx, *inputs, **kwargs)
        elif cls.vmap is Function.vmap:
            result = cls.forward(*inputs, **kwargs)
        else:
            result = _forward_by_vmap_rule(cls, inputs, kwargs)
        if has_setup:
            cls.setup_context(ctx, inputs, result)

    outputs = list(_as_tuple(result))
    rules = _Rules(cls, ctx, inputs, outputs)
    tracked = [args[i] for i in rules.tracked]
    for position, i in enumerate(rules.tracked if rules.saved_results else ()):
        # A saved result's history must lead to the input as it is now, which may yet be written to.
        if i in rules.dirty or _find(inputs[i], ctx.to_save) is None:
            tracked[position] = args[i].clone()
    sources = tuple(tracked), tuple(rules.residuals)
    rules.residuals.clear()
    results = _with_rules(sources, [outputs[i] for i in rules.active], rules.vjp, rules.jvp)
    for position, (i, attached) in enumerate(zip(rules.active, results, strict=True)):
        written = _find(outputs[i], inputs)
        if written is not None and written in rules.dirty:
            outputs[i] = args[written].copy_(attached)  # the same values, with the new history
        else:  # the caller may write to a result that the rules will read
            outputs[i] = attached.clone() if position in rules.saved_results else attached
    return tuple(outputs) if isinstance(result, tuple) else outputs[0]
