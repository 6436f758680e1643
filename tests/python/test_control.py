"""cond, switch, while_loop and scan from Python."""

import batchlift as bl
import pytest
import torch
from torch.testing import assert_close


def test_cond_hides_the_branch_not_taken_from_the_hosts_autograd():
    x = torch.tensor([4.0, -1.0], requires_grad=True)
    w = torch.tensor(1.0, requires_grad=True)
    y = bl.vmap(lambda x: bl.cond(x > 0, lambda: (w * x).sqrt(), lambda: 0 * x))(x)
    y.sum().backward()
    assert_close((x.grad, w.grad), (torch.tensor([0.25, 0.0]), torch.tensor(1.0)))


def test_switch_gives_per_example_gradients_of_experts():
    torch.manual_seed(0)
    experts = torch.nn.ModuleList(torch.nn.Linear(3, 2) for _ in range(3))
    experts.forward = lambda x: bl.switch(x.argmax(), experts, (x,))
    params = {name: p.detach() for name, p in experts.named_parameters()}
    gradient = bl.grad(lambda p, x: bl.functional_call(experts, p, (x,)).square().sum())
    xs = torch.randn(6, 3)
    each = [gradient(params, x) for x in xs]
    expected = {name: torch.stack([g[name] for g in each]) for name in params}
    assert_close(bl.vmap(gradient, in_dims=(None, 0))(params, xs), expected)


def test_while_loop_carries_pytrees_and_reports_its_bound():
    def collatz(start, **bound):
        def step(carry):
            count, n = carry
            return [count + 1, bl.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)]

        return bl.while_loop(lambda carry: carry[1] != 1, step, [0, start], **bound)

    starts = torch.tensor([1, 6, 7])
    assert bl.vmap(collatz)(starts)[0].tolist() == [0, 8, 16]
    (counts, _), cut_short = bl.vmap(collatz)(starts, max_iterations=8)
    assert (counts.tolist(), cut_short.tolist()) == ([0, 8, 8], [False, False, True])


def test_a_body_fills_a_buffer_in_its_carry():
    def squares(count):
        def step(carry):
            i, buffer = carry
            buffer[i] = i * i
            return i + 1, buffer

        return bl.while_loop(lambda c: c[0] < count, step, (0, torch.full((3,), -1)))[1]

    assert bl.vmap(squares)(torch.tensor([3, 0, 2])).tolist() == [[0, 1, 4], [-1] * 3, [0, 1, -1]]


def test_scan_skips_each_examples_padding():
    def product(xs, steps):
        return bl.scan(lambda c, x: (c * x["a"], None), 1.0, {"a": xs}, steps=steps)[0]

    xs = torch.tensor([[2.0, 3.0, torch.nan], [5.0, torch.nan, torch.nan]])
    gradients = bl.vmap(bl.grad(product))(xs, torch.tensor([2, 1]))
    assert gradients.tolist() == [[3, 2, 0], [1, 0, 0]]


def test_a_branch_cannot_update_running_statistics():
    def normalise(x, mean, variance):
        def train():
            return torch.nn.functional.batch_norm(x, mean, variance, training=True)

        return bl.cond(x.sum() > 0, train, lambda: x)

    xs = torch.tensor([[[1.0], [2.0]], [[-1.0], [-2.0]]])
    with pytest.raises(RuntimeError, match=r"running_mean.*outside a branch"):
        bl.vmap(normalise)(xs, torch.zeros(2, 1), torch.ones(2, 1))


def test_errors_reach_the_caller():
    with pytest.raises(ZeroDivisionError):
        bl.vmap(lambda x: bl.cond(x > 0, lambda: 1 // 0, lambda: x))(torch.tensor([1.0, -1.0]))
    with pytest.raises(TypeError, match="operands must be a tuple"):
        bl.cond(True, torch.sin, torch.cos, torch.ones(1))
    with pytest.raises(TypeError, match="takes functions"):
        bl.switch(0, [torch.ones(1)])


@pytest.mark.parametrize("nesting", ["vmap(grad)", "vmap(jacfwd)", "vmap(hessian)", "two vmaps"])
def test_custom_rules_in_a_branch_capture_only_what_its_examples_have(nesting):
    table = torch.tensor([3.0, 5.0])

    def f(x, i):
        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                ctx.save_for_forward(x)
                return x * x * table.take(i)

            @staticmethod
            def backward(ctx, vector):
                return 2 * vector * ctx.saved_tensors[0] * table.take(i)

            jvp = backward

        return bl.cond(i < 2, Square.apply, lambda x: -x, (x,))

    xs, indices = torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([1, 7, 9, 8])
    derivative = {"vmap(jacfwd)": bl.jacfwd, "vmap(hessian)": bl.hessian}.get(nesting, bl.grad)(f)
    expected = torch.tensor([10.0, *[0.0 if nesting == "vmap(hessian)" else -1.0] * 3])
    if nesting == "two vmaps":
        found = bl.vmap(bl.vmap(derivative))(xs.view(2, 2), indices.view(2, 2)).flatten()
    else:
        found = bl.vmap(derivative)(xs, indices)
    assert_close(found, expected)


def test_a_custom_rule_in_a_branch_adds_nothing_to_a_shared_gradient_for_the_others():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w, x):
            ctx.save_for_backward(w, x)
            return w * x

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[1], g * ctx.saved_tensors[0]

    def total(w, xs):
        return bl.vmap(lambda x: bl.cond(x > 0, lambda: Product.apply(w, x), lambda: x))(xs).sum()

    xs = torch.tensor([[2.0, -1.0, 3.0], [-1.0, -2.0, -3.0]])
    gradients = bl.vmap(bl.grad(total), (None, 0))(torch.tensor(1.0), xs)
    assert_close(gradients, torch.tensor([5.0, 0.0]))
