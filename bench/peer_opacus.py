"""Opacus, in the forms "hooks", "expanded-weights" and "ghost". It adds no noise here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import measure
import opacus
import torch
from models import MAX_NORM, Loss
from opacus.grad_sample import (
    GradSampleModule,
    GradSampleModuleExpandedWeights,
    GradSampleModuleFastGradientClipping,
)
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from peer_torch import Params, UnreducedLayers, awaited, to_numpy
from torch import Tensor, nn


class ModuleLayers(UnreducedLayers):
    """Opacus works on modules. Each is made at its first use, around the given parameters."""

    def __init__(self, params: Params) -> None:
        super().__init__(params)
        self.modules: dict[str, nn.Module] = {}

    def run(self, name: str, x: Tensor, make: Callable[..., nn.Module]) -> Tensor:
        if name not in self.modules:
            module = self.modules[name] = make(*self.params[f"{name}.weight"].shape)
            for key, _ in list(module.named_parameters()):
                setattr(module, key, self.params[f"{name}.{key}"])
        return self.modules[name](x)

    def dense(self, name: str, x: Tensor) -> Tensor:
        return self.run(name, x, lambda outputs, inputs: nn.Linear(inputs, outputs))

    def conv(self, name: str, x: Tensor, stride: int, padding: int) -> Tensor:
        return self.run(name, x, lambda o, i, *kernel: nn.Conv2d(i, o, kernel, stride, padding))

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.run(name, x, nn.LayerNorm)

    def embedding(self, name: str, tokens: Tensor) -> Tensor:
        return self.run(name, tokens, nn.Embedding)


class Losses(nn.Module):
    """Gives each example's loss."""

    def __init__(self, loss: Loss, params: Params, x: Tensor, target: Tensor) -> None:
        super().__init__()
        self.loss, self.layers = loss, ModuleLayers(params)
        with torch.no_grad():
            self(x, target)
        self.parts = nn.ModuleList(self.layers.modules.values())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.layers, inputs, targets).flatten()


def solve(problem: measure.Problem) -> measure.Solution:
    tensor = partial(torch.tensor, device=problem.device)
    params: Params = {name: nn.Parameter(tensor(a)) for name, a in problem.params.items()}
    inputs, targets = tensor(problem.inputs), tensor(problem.targets)
    losses = Losses(problem.loss, params, inputs[:1], targets[:1])
    ghost = problem.form == "ghost"
    if ghost:
        model = GradSampleModuleFastGradientClipping(
            losses, loss_reduction="sum", max_grad_norm=MAX_NORM
        )
    elif problem.form == "expanded-weights":
        model = GradSampleModuleExpandedWeights(losses, loss_reduction="sum")
    else:
        model = GradSampleModule(losses, loss_reduction="sum")
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(params.values(), lr=0),
        noise_multiplier=0,
        max_grad_norm=MAX_NORM,
        expected_batch_size=len(inputs),
        loss_reduction="sum",
    )

    def take(attribute: str) -> dict[str, Any]:
        result = {name: getattr(param, attribute) for name, param in params.items()}
        optimizer.zero_grad(set_to_none=True)
        return result

    def call() -> dict[str, Any]:
        each = model(inputs, targets)
        if ghost:
            DPTensorFastGradientClipping(model, optimizer, each, "sum").backward()
            return take("grad")
        each.sum().backward()
        if problem.task == "per-example":
            return take("grad_sample")
        optimizer.clip_and_accumulate()
        return take("summed_grad")

    return measure.Solution(awaited(call, problem.device), to_numpy)


if __name__ == "__main__":
    measure.main(solve, f"Opacus {opacus.__version__}")
