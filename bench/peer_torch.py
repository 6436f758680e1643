"""torch.func, torch.compile, and the ordinary gradient of a batch.

A form is "direct", "two-pass" or "reverse", with "compiled " before it for torch.compile, or
"graphed " for that with CUDA graphs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import measure
import numpy as np
import torch
import torch._dynamo  # torch.func would import it in the first call, which would be charged for it
import torch.nn.functional as F
from models import HEADS, MAX_NORM, Loss
from torch import Tensor
from torch.func import grad, jacfwd, jacrev, vmap

Params = dict[str, Tensor]
IN_DIMS = (None, 0, 0)


class TorchLayers:
    """Calls the functional API directly, which is faster than modules under functional_call."""

    reduction = "sum"

    def __init__(self, params: Params) -> None:
        self.params = params

    def weights(self, name: str) -> tuple[Tensor, Tensor]:
        return self.params[f"{name}.weight"], self.params[f"{name}.bias"]

    def dense(self, name: str, x: Tensor) -> Tensor:
        return F.linear(x, *self.weights(name))

    def conv(self, name: str, x: Tensor, stride: int, padding: int) -> Tensor:
        return F.conv2d(x, *self.weights(name), stride, padding)

    def norm(self, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self.weights(name))

    def embedding(self, name: str, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.params[f"{name}.weight"])

    def tanh(self, x: Tensor) -> Tensor:
        return torch.tanh(x)

    def relu(self, x: Tensor) -> Tensor:
        return torch.relu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return F.gelu(x)

    def max_pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2, 1)

    def flatten_image(self, x: Tensor) -> Tensor:
        return x.flatten(-3)

    def causal_attention(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).transpose(-4, -2).unbind(-3)
        if not torch.compiler.is_compiling():
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:  # vmap runs that kernel once per example, which would unroll into the graph
            mask = torch.full((q.shape[-2], q.shape[-2]), -torch.inf, device=q.device).triu(1)
            mixed = (q * q.shape[-1] ** -0.5 @ k.mT + mask).softmax(-1) @ v
        return mixed.transpose(-3, -2).flatten(-2)

    def squared_error(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target, reduction=self.reduction)

    def cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(logits, target, reduction=self.reduction)


class UnreducedLayers(TorchLayers):
    reduction = "none"


def example_loss(loss: Loss, params: Params, x: Tensor, target: Tensor) -> Tensor:
    return loss(TorchLayers(params), x, target)


def per_example(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    return vmap(grad(partial(example_loss, loss)), IN_DIMS)(params, inputs, targets)


def each_hessian(jacobian: Callable[..., Any], loss: Loss, *arguments: Any) -> Params:
    def gradient(params: Params, x: Tensor, target: Tensor) -> Tensor:
        return grad(partial(example_loss, loss), argnums=1)(params, x, target)

    return {"result": vmap(jacobian(gradient, argnums=1), IN_DIMS)(*arguments)}


def input_hessian(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    return each_hessian(jacfwd, loss, params, inputs, targets)


def input_hessian_reverse(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    return each_hessian(jacrev, loss, params, inputs, targets)


def clip_factors(gradients: Params) -> Tensor:
    parts = [torch.linalg.vector_norm(g, dim=tuple(range(1, g.dim()))) for g in gradients.values()]
    return MAX_NORM / torch.linalg.vector_norm(torch.stack(parts), dim=0).clamp_min(MAX_NORM)


def clipped_sum(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    gradients = per_example(loss, params, inputs, targets)
    factors = clip_factors(gradients)
    return {name: torch.tensordot(factors, g, 1) for name, g in gradients.items()}


def clipped_sum_two_pass(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    """Uses the per-example gradients for their norms alone, so a compiler need not store them."""
    factors = clip_factors(per_example(loss, params, inputs, targets))
    return grad(lambda p: factors @ loss(UnreducedLayers(p), inputs, targets).flatten())(params)


def batch_grad(loss: Loss, params: Params, inputs: Tensor, targets: Tensor) -> Params:
    total = loss(TorchLayers(params), inputs, targets)
    return dict(zip(params, torch.autograd.grad(total, list(params.values())), strict=True))


FUNCTIONS: dict[tuple[str, str], Callable[[Loss, Params, Tensor, Tensor], Params]] = {
    ("per-example", "direct"): per_example,
    ("input-hessian", "direct"): input_hessian,
    ("input-hessian", "reverse"): input_hessian_reverse,
    ("clipped-sum", "direct"): clipped_sum,
    ("clipped-sum", "two-pass"): clipped_sum_two_pass,
    ("batch-grad", "direct"): batch_grad,
}


def to_numpy(result: dict[str, Any]) -> dict[str, np.ndarray]:
    return {name: tensor.detach().cpu().numpy() for name, tensor in result.items()}


def awaited(call: Callable[[], Any], device: str) -> Callable[[], Any]:
    def call_and_wait() -> Any:
        result = call()
        torch.cuda.synchronize()
        return result

    return call if device == "cpu" else call_and_wait


def solve(problem: measure.Problem) -> measure.Solution:
    way, _, form = problem.form.rpartition(" ")
    function, tensor = FUNCTIONS[problem.task, form], partial(torch.tensor, device=problem.device)
    params = {
        name: tensor(array, requires_grad=function is batch_grad)
        for name, array in problem.params.items()
    }
    if way:
        mode = "reduce-overhead" if way == "graphed" else None
        function = torch.compile(function, fullgraph=True, dynamic=False, mode=mode)
    if way == "graphed":  # spares it a copy of each on every call
        for param in params.values():
            torch._dynamo.mark_static_address(param)
    call = partial(function, problem.loss, params, tensor(problem.inputs), tensor(problem.targets))
    return measure.Solution(awaited(call, problem.device), to_numpy)


if __name__ == "__main__":
    measure.main(solve, f"torch {torch.__version__}")
