"""Times what it costs when the examples of a vmap disagree on a value that the function reads."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import batchlift
import torch
from torch import Tensor, nn

SECONDS = 1.5
Parameters = dict[str, Tensor]
Loss = Callable[[Parameters, Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor


def workloads() -> dict[str, Workload]:
    mlp = nn.Sequential(
        nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 8)
    )
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    return {
        "mlp": Workload(mlp, torch.randn(256, 64)),
        "encoder": Workload(encoder, torch.randn(32, 64, 128)),
    }


def loss_of(model: nn.Module, is_late: bool) -> Loss:
    """It reads its example's `key` before the model runs, or after."""

    def loss(parameters: Parameters, x: Tensor, key: Tensor) -> Tensor:
        x = x if is_late else x * (1 + int(key) / 1000)
        y: Tensor = batchlift.functional_call(model, parameters, x[None]).square().mean()
        return y * (1 + int(key) / 1000) if is_late else y

    return loss


def loop(loss: Loss, parameters: Parameters, xs: Tensor, keys: Tensor) -> Parameters:
    tracked = {name: tensor.detach().requires_grad_() for name, tensor in parameters.items()}
    each = [
        torch.autograd.grad(loss(tracked, x, key), list(tracked.values()))
        for x, key in zip(xs, keys, strict=True)
    ]
    return {name: torch.stack([found[i] for found in each]) for i, name in enumerate(tracked)}


def ratio(first: Callable[[], Any], second: Callable[[], Any]) -> float:
    """Of their median times. They take turns, so that both meet the same machine."""
    times: tuple[list[float], list[float]] = [], []
    for call in [first, second] * 3:
        call()
    while sum(map(sum, times)) < SECONDS or len(times[0]) < 7:
        for call, own in zip((first, second), times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return statistics.median(times[0]) / statistics.median(times[1])


def measure(workload: Workload, is_late: bool) -> list[float]:
    loss, size = loss_of(workload.model, is_late), len(workload.inputs)
    parameters = {name: tensor.detach() for name, tensor in workload.model.named_parameters()}
    distinct = torch.randperm(size)
    agreeing, halves = distinct * 0, distinct % 2
    eager = batchlift.vmap(batchlift.grad(loss), (None, 0, 0), fallback="allow")

    def on(f: Callable[..., Any], keys: Tensor) -> Callable[[], Any]:
        return partial(f, parameters, workload.inputs, keys)

    compiled, clipped = batchlift.compile(eager), batchlift.clipped_grad(loss, 1.0)
    for f, keys in (eager, halves), (compiled, halves), (compiled, halves), (eager, distinct):
        torch.testing.assert_close(on(f, keys)(), on(partial(loop, loss), keys)())
    ratios = [ratio(on(f, halves), on(f, agreeing)) for f in (eager, compiled, clipped)]
    return [*ratios, ratio(on(eager, distinct), on(partial(loop, loss), distinct))]


def main() -> None:
    torch.manual_seed(0)
    print("| Model | Read | Two groups, eager | compiled | clipped | All disagree |")
    for name, workload in workloads().items():
        for read in "early", "late":
            ratios = measure(workload, read == "late")
            print(
                f"| {name} | {read} | " + " | ".join(f"{x:.2f}" for x in ratios) + " |", flush=True
            )
    print("Two groups are over a batch that agrees, and all that disagree over the plain loop.")


if __name__ == "__main__":
    main()
