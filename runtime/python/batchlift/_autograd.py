"""PyTorch's own autograd inside a transform: backward passes, and modules' backward hooks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import BackwardHook

from . import _native
from ._transforms import vmap

_check = _native.functions["check_autograd"]
_own_run_backward = vars(torch.autograd)["_engine_run_backward"]
_own_functional_grad = vars(torch.autograd.functional)["_autograd_grad"]


def _tensors(values: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    return tuple(value for value in values if isinstance(value, torch.Tensor))


def _in_graph(values: Sequence[Any]) -> tuple[Any, ...]:
    found = iter(_native.functions["autograd_inputs"](_tensors(values)))
    return tuple(next(found) if isinstance(value, torch.Tensor) else value for value in values)


def run_backward(
    outputs: Any, cotangents: Any, keep: Any, create_graph: Any, inputs: Any, *args: Any, **kw: Any
) -> Any:
    if _native.in_transform():
        accumulates = kw.get("accumulate_grad")
        if not accumulates:
            outputs, inputs = _in_graph(outputs), _in_graph(inputs)
        name = "backward()" if accumulates else "torch.autograd.grad"
        _check(name, _tensors(outputs), _tensors(inputs) if inputs else None)
    return _own_run_backward(outputs, cotangents, keep, create_graph, inputs, *args, **kw)


def functional_grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """This gives zeros without asking the engine, for outputs that seem to be constants."""
    if _native.in_transform():
        _check("torch.autograd.functional", _tensors(outputs), _in_graph(_tensors(inputs)))
    return _own_functional_grad(outputs, inputs, *args, **kwargs)


def over_cotangents(func: Any, in_dims: Any = 0, out_dims: Any = 0, **options: Any) -> Any:
    """`is_grads_batched` and `vectorize` use an older vmap of PyTorch's, which cannot run here."""
    if not _native.in_transform():
        return _native.replaced("_vmap")(func, in_dims, out_dims, **options)
    return vmap(func, in_dims, out_dims)


class _Node:
    """Stands for the node of autograd's graph on which a module's hook is registered."""

    hook: Callable[..., Any]

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self.hook = hook


class _Hooked(torch.autograd.Function):
    """The identity, whose backward pass runs a node's hook."""

    @staticmethod
    def forward(ctx: Any, node: _Node, *tensors: torch.Tensor) -> Any:
        ctx.node = node
        ctx.mark_non_differentiable(*(x for x in tensors if not x.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        pairs = zip(cotangents, ctx.needs_input_grad[1:], strict=True)
        gradients = tuple(cotangent if needed else None for cotangent, needed in pairs)
        return None, *(ctx.node.hook(gradients, gradients) or gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[1:]


class ModuleHook(BackwardHook):
    """PyTorch's looks for a node in the graph, which a transform's tensors may not have. As a
    custom rule, the hook sees one example's gradients, under any nesting."""

    def _apply_on_tensors(self, register: Callable[[Any], None], args: Any) -> Any:
        tensors = _tensors(args)
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if not (tracked and _native.in_transform()):
            return super()._apply_on_tensors(register, args)
        node = _Node()
        register(node)
        positions = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        results = _Hooked.apply(node, *tensors)
        hooked = dict(zip(positions, results, strict=True))
        items = [hooked.get(i, arg) for i, arg in enumerate(args)]
        return tuple(items) if type(args) is tuple else type(args)(*items), positions
