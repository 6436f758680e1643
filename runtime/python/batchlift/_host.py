"""What the parts of PyTorch that host.c diverts do inside a transform."""

from typing import Any

import torch
from torch import _tensor_str
from torch.utils import checkpoint

from . import _autograd, _checkpoint, _function, _native

_print_plain = _tensor_str._str


def _print(tensor: torch.Tensor, **options: Any) -> str:
    try:
        return _print_plain(tensor, **options)
    except RuntimeError:
        if tensor.layout is not torch.strided or torch._C._has_storage(tensor):
            raise
    return f"tensor({_native.functions['repr'](tensor)})"


def install() -> None:
    apply = vars(torch._C._FunctionBase)["apply"]
    tensor = vars(torch._C.TensorBase)
    replacements = (
        (vars(_tensor_str), "_str", _print),
        (vars(torch.autograd), "_engine_run_backward", _autograd.run_backward),
        (vars(torch.autograd.functional), "_autograd_grad", _autograd.functional_grad),
        (vars(torch.nn.modules.module), "BackwardHook", _autograd.ModuleHook),
        (vars(checkpoint), _checkpoint.GENERATOR, _checkpoint.generator),
    )
    _native.set_hooks(
        apply, _function.apply, tensor["requires_grad"], tensor["_backward_hooks"], replacements
    )
