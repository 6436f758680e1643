"""Random functions with state give the same results compiled as eagerly, call after call."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor

import batchlift as bl
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

POOL = ThreadPoolExecutor(1)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]  # not the derivative, so that it shows


class World:
    """All that a program can depend on. Each step takes a float64[3] and gives one."""

    def __init__(self):
        self.capture, self.total, self.rebound = torch.zeros(3, 3, dtype=torch.float64)
        self.weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        self.number = torch.ones((), dtype=torch.float64)
        self.array = np.ones(3)
        self.generator = np.random.default_rng(0)
        self.dropout = nn.Dropout(0.5)
        self.lazy = None

    def change(self, choose):
        with torch.no_grad():
            for target in (self.capture, self.weight, self.number, self.array):
                if choose.random() < 0.3:
                    target += choose.uniform(-1, 1)
        self.dropout.train(choose.random() < 0.5)

    def step_plain(self, x):
        return x.sin() + 1

    def step_capture(self, x):
        return x + self.capture

    def step_write(self, x):
        return x + self.total.add_(x)

    def step_rebind(self, x):
        self.rebound = self.rebound / 2 + x.detach()
        return x * self.rebound

    def step_lazy(self, x):
        if self.lazy is None:
            self.lazy = x.detach() * 2
        return x + self.lazy

    def step_literal(self, x):
        return x * torch.tensor([1.0, 2.0, 3.0])

    def step_tensor_of_capture(self, x):
        return x + torch.tensor([self.number])

    def step_array(self, x):
        return x * torch.as_tensor(self.array)

    def step_host_draw(self, x):
        return x + self.generator.random()

    def step_draw(self, x):
        return x + torch.rand(3)

    def step_dropout(self, x):
        return self.dropout(x)

    def step_guard(self, x):
        return x * 2 if x.sum() > 0 else x - 1

    def step_mask(self, x):
        return x + x[x > 0].sum()

    def step_thread(self, x):
        return x + POOL.submit(torch.cos, x.detach()).result()

    def step_thread_on_capture(self, x):
        return x + POOL.submit(torch.cos, self.capture).result()

    def step_custom_rule(self, x):
        return bl.vmap(bl.grad(Cube.apply))(x)

    def step_custom_rule_on_weight(self, x):
        return x + Cube.apply(self.weight).detach()


STEPS = [name for name in vars(World) if name.startswith("step_")]


def history(seed, transform):
    choose, world = random.Random(seed), World()
    steps = choose.choices(STEPS, k=choose.randint(1, 4))

    def program(x):
        for step in steps:
            x = getattr(world, step)(x)
        return x

    f, results = transform(program), []
    torch.manual_seed(seed)
    for _ in range(8):
        x = torch.tensor([choose.uniform(-1, 1) for _ in range(3)], dtype=torch.float64)
        results.append(f(x))
        world.change(choose)
    return steps, (results, world.total, world.rebound * 1, torch.rand(1), world.generator.random())


@pytest.fixture(autouse=True)
def quick_collections():
    """A recording that leaves tensors behind collects garbage, and torch has many objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_compiled_equals_eager(first):
    for seed in range(first, first + 100):
        steps, expected = history(seed, lambda f: f)
        found = history(seed, bl.compile)[1]
        assert_close(found, expected, msg=lambda text, about=(seed, steps): f"{about}: {text}")
