"""What is different about a GPU, whatever the op."""

import threading

import batchlift
import gpu
import pytest
import torch
import torch.nn.functional as F
from batchlift import grad, vmap
from torch.testing import assert_close

WITH_A_SCALAR = {
    "mul": torch.mul,
    "reversed": lambda x, s: s - x,
    "in place": lambda x, s: x.clone().mul_(s),
    "half": lambda x, s: (x.half() / 1024) * (s * 40000),
    "compare": torch.gt,
    "where": lambda x, s: torch.where(x < 0, x, s),
    "masked_fill": lambda x, s: x.masked_fill(x > 0, s),
    "fill": lambda x, s: x.clone().fill_(s),
    "index_fill": lambda x, s: x.index_fill(0, torch.tensor([1], device="cuda"), s),
    "index": lambda x, s: x[s.long()],
    "put": lambda x, s: x.index_put([torch.tensor([0], device="cuda")], s),
    "lerp": lambda x, s: torch.lerp(x, x.exp(), s),
    "foreach": lambda x, s: torch._foreach_mul([x, x], s)[1],
    "cond": lambda x, s: batchlift.cond(s > 1, torch.sin, torch.cos, (x,)),
    "cond on the host": lambda x, s: x * batchlift.cond(x[0] > 0, torch.sin, torch.cos, (s,)),
    "while": lambda x, s: batchlift.while_loop(
        lambda carry: carry[0] < 2, lambda carry: (carry[0] + 1, carry[1] * s), (s, x)
    )[1],
}


@pytest.mark.parametrize("in_dims", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("name", WITH_A_SCALAR)
def test_a_cpu_scalar_meets_the_device_as_in_the_loop(name, in_dims):
    f = WITH_A_SCALAR[name]
    batch = torch.randn(4, 3).cuda(), torch.tensor([0.5, 1.5, 2.0, 0.25])
    args = [x if dim == 0 else x[1] for x, dim in zip(batch, in_dims, strict=True)]
    examples = zip(*[arg.expand_as(x) for arg, x in zip(args, batch, strict=True)], strict=True)
    expected = torch.stack([f(x, s) for x, s in examples])
    assert_close(vmap(f, in_dims, fallback="error")(*args), expected)


def test_the_gradient_of_a_cpu_scalar_is_on_the_cpu():
    xs = torch.randn(4, 3).cuda()
    found = vmap(grad(lambda s, x: (x * s * s).sum()))(torch.ones(4), xs)
    assert_close(found, 2 * xs.sum(1).cpu())


def test_a_scalar_drawn_on_the_cpu():
    found = vmap(lambda x: x * torch.rand(()), randomness="different")(torch.ones(4, 3).cuda())
    assert found.is_cuda and len(found.unique()) == 4


def test_a_cpu_tensor_with_dims_is_refused_as_in_the_loop():
    with pytest.raises(RuntimeError, match="same device"):
        vmap(torch.mul)(torch.ones(4, 3).cuda(), torch.ones(4, 3))


def test_an_empty_batch_ends_on_the_right_device():
    assert vmap(lambda x: x.cuda() + 1)(torch.ones(0, 3)).is_cuda
    assert vmap(lambda s, x: s * x)(torch.ones(0), torch.ones(0, 3).cuda()).is_cuda


def test_a_backward_pass_inside_a_transform_finds_its_levels():
    def slope(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].sum()

    xs = torch.randn(4, 3).cuda()
    assert_close(grad(slope)(xs[0]), -xs[0].sin())
    assert_close(vmap(grad(slope))(xs), -xs.sin())


def test_the_host_gets_its_device_thread_back():
    threads = []
    x = torch.ones(2).cuda().requires_grad_()
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    vmap(torch.sin)(x).sum().backward()
    assert threads and threads != [threading.get_ident()]


def cuda(values):
    return torch.tensor(values, device="cuda")


BAD_CALLS = {
    "out of range": lambda: vmap(F.embedding)(cuda([[0], [2]]), torch.ones(2, 2, 3).cuda()),
    "class label": lambda: vmap(lambda label: F.one_hot(label, 3))(cuda([0, 5])),
    "exceeds dimension size": lambda: vmap(lambda x, i: x.narrow(0, i, 2))(
        torch.ones(2, 3).cuda(), cuda([0, 2])
    ),
    "different numbers": lambda: vmap(torch.nonzero, fallback="error")(cuda([[1, 1], [0, 0]])),
}


def test_examples_may_select_different_numbers_of_elements():
    found = vmap(lambda x: x.nonzero().sum(), fallback="allow")(cuda([[1, 1, 1], [0, 1, 0]]))
    assert found.tolist() == [3, 1]


@pytest.mark.parametrize("message", BAD_CALLS)
def test_our_checks_fail_on_the_host(message):
    with gpu.no_device_assertion(), pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message]()


def lookup_loss(table, tokens, label):
    scores = F.embedding(tokens, table).mean(0)
    return F.cross_entropy(scores, label) + (scores * F.one_hot(label, 4)).sum()


@pytest.mark.parametrize("clipped", [False, True])
def test_lookups_are_replayed_without_waiting(clipped):
    def draw():
        return (
            torch.randn(9, 4).cuda(),
            torch.randint(9, (5, 3)).cuda(),
            torch.randint(4, (5,)).cuda(),
        )

    eager = vmap(grad(lookup_loss), (None, 0, 0))
    f = batchlift.clipped_grad(lookup_loss, 1e6) if clipped else batchlift.compile(eager)
    for _ in range(3):
        f(*draw())
    args = draw()
    with gpu.no_device_assertion(), gpu.no_waiting():
        found = f(*args)
    assert_close(found[0] if clipped else found.sum(0), eager(*args).sum(0))


CHECKED = {
    "masked_scatter": lambda source, x: x.masked_scatter(x > 0, source),
    "embedding_bag": lambda table, x: F.embedding_bag((x > 0).long().view(2, 3), table.view(2, 3)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_ops_with_checks_of_ours_are_replayed_without_waiting(name):
    eager = vmap(grad(lambda *args: CHECKED[name](*args).square().sum()))
    compiled = batchlift.compile(eager)
    for _ in range(3):
        compiled(torch.randn(4, 6).cuda(), torch.randn(4, 6).cuda())
    args = torch.randn(4, 6).cuda(), torch.randn(4, 6).cuda()
    with gpu.no_device_assertion(), gpu.no_waiting():
        found = compiled(*args)
    assert_close(found, eager(*args))


def test_clipping_leaves_out_an_example_that_is_not_finite():
    xs = cuda([[3.0, 4.0], [torch.inf, 1.0], [0.0, 0.5]])
    clipped = batchlift.clipped_grad(torch.dot, 1.0)
    for _ in range(4):
        assert_close(clipped(torch.ones(2).cuda(), xs)[0], cuda([0.6, 1.3]))


@pytest.mark.parametrize(
    ("inputs", "slopes"),
    [([1e-23], [1e19]), ([1e30], [1e-30]), ([1, 1, 1], [1e10, 2e10, -3e10]), ([1e15], [1e15])],
)
def test_clipping_bounds_an_outlier_without_waiting(inputs, slopes):
    clipped = batchlift.clipped_grad(lambda w, x, c: (F.linear(x, w) * c).sum(), 1e-6)
    x, c = torch.zeros(2, 2, len(inputs), 32)
    x[0, 0], c[0, 0] = 1e-4, 1e-4
    x[1], c[1] = torch.tensor(inputs)[:, None], torch.tensor(slopes)[:, None]
    args = torch.zeros(32, 32).cuda(), x.cuda(), c.cuda()
    for _ in range(3):
        clipped(*args)
    with gpu.no_waiting():
        total, _ = clipped(*args)
    assert (total.cpu().double() - 1e-8).norm() <= 1.0001e-6


def test_the_count_notices_a_read():
    x = torch.ones(2).cuda()
    for read in (lambda: x[0].item(), x.cpu, x.nonzero):
        with (
            pytest.raises((AssertionError, RuntimeError), match=r"device|synchroniz"),
            gpu.no_waiting(),
        ):
            read()


def test_a_fused_kernel_under_an_outer_derivative_alone():
    query, scale = torch.randn(1, 2, 8, 8), torch.tensor(2.0)

    def mixed(query):
        inner = lambda u: (F.scaled_dot_product_attention(*[query * 1] * 3) * u).sum()  # noqa: E731
        return grad(inner)(scale.to(query.device))

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
        found = grad(mixed)(query.cuda())
    assert_close(found.cpu(), grad(mixed)(query), atol=1e-3, rtol=1e-3)


def test_autocast():
    weight, xs = torch.randn(4, 3).cuda(), torch.randn(5, 3).cuda()

    def loss(weight, x):
        return F.linear(x, weight).softmax(0)[0]

    with gpu.autocast():
        found = vmap(grad(loss), (None, 0))(weight, xs)
        leaf = weight.clone().requires_grad_()
        expected = [torch.autograd.grad(loss(leaf, x), leaf)[0] for x in xs]
    assert_close(found, torch.stack(expected), atol=2e-3, rtol=2e-2)
