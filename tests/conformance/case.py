"""What the suite checks: a function of tensors, and a few examples for it."""

import dataclasses
from collections.abc import Callable

import torch

BATCH = 4


@dataclasses.dataclass
class Case:
    """One sample. `function` takes one of `draws` and gives a list of tensors."""

    name: str
    function: Callable
    draws: list[list[torch.Tensor]]  # the tensors of each example
    arguments: list[list[int]]  # the positions that are shared together
    active: list[int]  # the positions to differentiate by
    smooth: Callable | None = None  # `function`, less any freedom in its results (signs, phases)
    uninitialised: bool = False
    generator_state: Callable = torch.get_rng_state  # that of its device
    misreads_strides: bool = False  # libtorch does, so the loop must get contiguous examples
