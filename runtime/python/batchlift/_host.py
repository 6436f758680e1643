"""What the parts of PyTorch that host.c diverts do inside a transform."""

from typing import Any

import torch
from torch import _tensor_str

from . import _autograd, _checkpoint, _dynamo, _function, _native

_print_plain = _tensor_str._str


def _print(tensor: torch.Tensor, **options: Any) -> str:
    if not _native.functions["varies"](tensor):
        return _print_plain(tensor, **options)
    text = f"tensor({_native.functions['repr'](tensor)})"
    # If this goes into an exception, vmap learns that it lacked an example's values, and gets them.
    torch._C._has_storage(tensor)
    return text


def install() -> None:
    apply = vars(torch._C._FunctionBase)["apply"]
    tensor = vars(torch._C.TensorBase)
    replacements = (
        ("torch._tensor_str", "_str", _print),
        ("torch.autograd", "_engine_run_backward", _autograd.run_backward),
        ("torch.autograd.functional", "_autograd_grad", _autograd.functional_grad),
        ("torch._vmap_internals", "_vmap", _autograd.over_cotangents),
        ("torch.nn.modules.module", "BackwardHook", _autograd.ModuleHook),
        ("torch.utils.checkpoint", _checkpoint.GENERATOR, _checkpoint.generator),
        (_dynamo.MODULE, "_is_eager_on_nested_compile", _dynamo.is_eager_on_nested_compile),
        (_dynamo.MODULE, "_callback_from_stance", _dynamo.callback_from_stance),
    )
    _native.set_hooks(
        apply,
        _function.apply,
        tensor["requires_grad"],
        tensor["_backward_hooks"],
        torch.FloatTensor,
        replacements,
    )
