"""Times per-example gradients and their clipped sum on published models, beside the peers at their
best. Each system runs in a process of its own, and its norms must agree with the loop's."""

import argparse
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from measure import measure
from published_models import WORKLOADS, Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

OURS = ("compiled", "clipped_grad")
PEERS = ("loop", "torch.func", "torch.compile")
SYSTEMS = (*PEERS, *OURS, "ordinary", "limit")
# This spares a peer its page faults.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
TOLERANCE = 5e-3

Parameters = dict[str, Tensor]


def call_of(system: str, workload: Workload) -> Callable[[], Any]:
    model, inputs, targets = workload
    tracked = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
    parameters = {name: tensor.detach() for name, tensor in tracked.items()}

    def loss_of(outputs: Any, targets: Tensor) -> Tensor:
        logits = getattr(outputs, "logits", outputs)
        return torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())

    def ordinary(inputs: Tensor = inputs, targets: Tensor = targets) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss_of(model(inputs), targets), list(tracked.values()))

    def loop() -> Parameters:
        each = list(map(ordinary, inputs[:, None], targets[:, None]))
        return {name: torch.stack([own[i] for own in each]) for i, name in enumerate(tracked)}

    def loss(parameters: Parameters, x: Tensor, target: Tensor) -> Tensor:
        return loss_of(torch.func.functional_call(model, parameters, x[None]), target)

    if system in ("ordinary", "loop"):
        return ordinary if system == "ordinary" else loop
    function: Callable[..., Any]
    if system in OURS:
        import batchlift as bl

        per_example = bl.vmap(bl.grad(loss), (None, 0, 0))
        function = bl.compile(per_example) if system == "compiled" else bl.clipped_grad(loss, 1.0)
    else:
        function = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
        function = torch.compile(function) if system == "torch.compile" else function
    return lambda: function(parameters, inputs, targets)


def limit_ms(workload: Workload, seconds: float) -> float:
    """The time of the gradient's products alone, at the best rate seen for any one product."""
    import batchlift as bl

    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        call_of("ordinary", workload)()

    def ms_per_flop(multiply: Callable[..., Tensor], side: int) -> float:
        left, right = torch.randn(2, side, side)
        figures = measure(lambda: multiply(left, right), seconds / 2, wait=False)
        return float(figures["median_ms"]) / (2 * side**3)

    quickest = min(ms_per_flop(torch.mm, 2048), ms_per_flop(bl.compile(torch.mm), 704))
    return float(counter.get_total_flops()) * quickest


def run_here(system: str, name: str, seconds: float) -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if system == "limit":
        print(json.dumps({"median_ms": limit_ms(WORKLOADS[name](), seconds)}))
        return
    call = call_of(system, WORKLOADS[name]())
    figures: dict[str, Any] = measure(call, seconds, wait=False)
    if system == "clipped_grad":
        figures["norms"] = call()[1].tolist()
    elif system != "ordinary":
        squares = [gradient.flatten(1).square().sum(1) for gradient in call().values()]
        figures["norms"] = torch.stack(squares).sum(0).sqrt().tolist()
    print(json.dumps(figures))


def run_apart(system: str, name: str, seconds: float) -> Any:
    """None for a peer that fails."""
    command = [
        sys.executable,
        __file__,
        "--here",
        f"--system={system}",
        f"--workload={name}",
        f"--seconds={seconds}",
    ]
    variables = os.environ | ({} if system in OURS else KEEPING_MEMORY)
    done = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=system in OURS)
    return json.loads(done.stdout) if done.returncode == 0 else None


def compare(systems: list[str], names: list[str], seconds: float) -> None:
    print("| Model | " + " | ".join(systems) + " | Best peer over compiled |")
    for name in names:
        found = {system: run_apart(system, name, seconds) for system in systems}
        times = {system: figures["median_ms"] for system, figures in found.items() if figures}
        norms = [figures["norms"] for figures in found.values() if figures and "norms" in figures]
        for own in norms:
            torch.testing.assert_close(own, norms[0], rtol=TOLERANCE, atol=0)
        best = min((times[peer] for peer in PEERS if peer in times), default=None)
        cells = [f"{times[system]:.0f}" if system in times else "fails" for system in systems]
        cells.append(f"{best / times['compiled']:.2f}" if best and "compiled" in times else "")
        print(f"| {name} | " + " | ".join(cells) + " |", flush=True)
    print('Times are in ms. "ordinary" is torch\'s gradient of the whole batch.')


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench published", description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--system", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--seconds", type=float, default=2, help="for each system and workload")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        run_here(options.system[0], options.workload[0], options.seconds)
    else:
        compare(options.system, options.workload, options.seconds)


if __name__ == "__main__":
    main()
