"""Batches whose examples disagree on what the function reads on the host, or on their shapes."""

import collections
import random
import warnings

import batchlift as bl
import pytest
import torch
from batchlift import grad, jacfwd, ragged, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_map

pytestmark = pytest.mark.filterwarnings("ignore:vmap")

XS = torch.tensor([[1.0, 2.0], [-3.0, 1.0], [0.5, 4.0], [-1.0, -2.0], [2.0, 2.0]])


def each(f, *batches):
    results = [f(*example) for example in zip(*batches, strict=True)]
    return tree_map(lambda *leaves: torch.stack(leaves), *results)


def plain_grad(f):
    def gradient(w, *args):
        w = w.clone().requires_grad_()
        return torch.autograd.grad(f(w, *args), w)[0]

    return gradient


def counted(f):
    def call(*args):
        call.count += 1
        return f(*args)

    call.count = 0
    return call


def branching(x):
    return x.sin() if x.sum() > 0 else x * x


def halving(w, x):
    while x.abs().max() > 0.8:
        x = x / 2 + 0.01 * w[0].tanh()
    return x


def writing(w, x):
    y = x.clone()
    y[x.argmax()][...] = w[0, 0]
    return y


def catching(w, x):
    try:
        return x * torch.linalg.cholesky(x[:1, None])[0]
    except torch.linalg.LinAlgError:
        return x.cos()


STEPS = [
    lambda w, x: (w @ x).tanh(),
    lambda w, x: x.exp() / 3 if x[0] > 0 else w[1] * x,
    lambda w, x: x.roll(int(x.argmax())) + w[0],
    lambda w, x: x * sum((x > 0).tolist()) - 0.1,
    lambda w, x: x + x[x > 0].sum() / 2,
    lambda w, x: x - w[: x.argmin() + 1].mean(),
    lambda w, x: -x if 1 in (x > 0.5).long() else x + w[2],
    lambda w, x: x * torch.tensor([x.argmax(), 1, 2]),
    lambda w, x: x + x.detach().numpy().max(),
    lambda w, x: x.clone().mul_(w[0]) if x.sum() > 0 and x[1] < 0 else x,
    lambda w, x: x / (1 + abs(float(x[0].detach()))),
    lambda w, x: bl.cond(x[2] > 0, branching, torch.neg, (x,)),
    lambda w, x: vmap(branching)(w * x)[0],
    halving,
    writing,
    catching,
]


def random_loss(seed):
    steps = random.Random(seed).choices(STEPS, k=3)

    def loss(w, x):
        for step in steps:
            x = step(w, x)
        return (w @ x).sin().sum()

    return loss


@pytest.mark.filterwarnings("ignore:clipped_grad")
@pytest.mark.parametrize("seed", range(48))
def test_random_programs_match_the_loop(seed):
    torch.manual_seed(seed)
    loss, w = random_loss(seed), torch.randn(3, 3, dtype=torch.float64)
    per_example = vmap(grad(loss), (None, 0))
    compiled, clipped = bl.compile(per_example), bl.clipped_grad(loss, 1.0)
    for _ in range(3):
        xs = torch.randn(8, 3, dtype=torch.float64)
        gradients = each(lambda x: plain_grad(loss)(w, x), xs)
        assert_close(per_example(w, xs), gradients)
        assert_close(compiled(w, xs), gradients)
        norms = gradients.flatten(1).norm(dim=1)
        total = torch.tensordot((1 / norms).clamp(max=1), gradients, 1)
        assert_close(clipped(w, xs), (total, norms))
    mapped = vmap(loss, (None, 0))
    assert_close(vmap(per_example, (None, 0))(w, xs.view(2, 4, 3)).flatten(0, 1), gradients)
    assert_close(vmap(grad(loss), (None, 0), chunk_size=3)(w, xs), gradients)
    assert_close(grad(lambda w: mapped(w, xs).sum())(w), gradients.sum(0))
    assert_close(plain_grad(lambda w: mapped(w, xs).sum())(w), gradients.sum(0))


def test_forward_mode_goes_through_groups():
    assert_close(vmap(jacfwd(branching))(XS), each(jacfwd(branching), XS))
    assert_close(jacfwd(vmap(branching))(XS), jacfwd(lambda xs: each(branching, xs))(XS))


def test_each_group_runs_once_and_the_report_names_the_read():
    f = counted(branching)
    found, rows = bl.report(vmap(f))(XS)
    assert_close(found, each(branching, XS))
    assert f.count == 3
    assert [(row["op"], row["groups"]) for row in rows if row["way"] == "split"] == [
        ("is_nonzero", 2)
    ]


def test_the_fallback_says_what_is_allowed():
    with pytest.raises(RuntimeError, match="true for some examples"):
        vmap(branching, fallback="error")(XS)
    with pytest.warns(UserWarning, match="one by one") as seen:
        vmap(lambda x: x * x[0].item(), fallback="warn")(XS)
    assert [warning.filename for warning in seen] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        vmap(branching, fallback="warn")(XS)
        vmap(lambda x: x * x[0].item(), fallback="allow")(XS)


@pytest.mark.parametrize("read", [lambda x: x.sum() > 0, lambda x: x[0].item() > 0])
def test_writes_happen_once(read):
    def f(x, count):
        x.add_(0.25)
        count.add_(1)
        return x.mul_(2) if read(x) else -x

    xs, expected, count = XS.clone(), XS.clone(), torch.zeros(())
    assert_close(vmap(f, (0, None))(xs, count), each(f, expected, torch.zeros(5)))
    assert_close(xs, expected)
    assert count == 1


def test_groups_cannot_write_different_data_to_a_shared_tensor():
    total = torch.zeros(())
    with pytest.raises(bl.Error, match="all examples share"):
        vmap(lambda x: x + total.add_(1 if x.sum() > 0 else 2))(XS)


def test_a_branch_on_a_draw_keeps_the_odds():
    def f(x):
        u = torch.rand(())
        return (u, x + 1) if u < 0.2 else (u, x)

    us, taken = vmap(f, randomness="different")(torch.zeros(4000))
    assert torch.equal(us < 0.2, taken == 1)
    assert 0.17 < taken.mean() < 0.23
    assert len(us.unique()) > 3900


def test_groups_share_their_draws_or_refuse_to_draw():
    def f(x):
        return torch.rand(2) + (torch.rand(()) if x.sum() > 0 else torch.rand(()) + 0)

    torch.manual_seed(1)
    expected, after = f(XS[0]), torch.rand(())
    torch.manual_seed(1)
    assert_close(vmap(f, randomness="same")(XS), expected.expand(5, 2))
    assert torch.rand(()) == after
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(lambda x: x * x[0].item() * torch.rand(()))(XS)


def test_the_exception_is_the_loop_s_first():
    def f(x):
        if x[1] < 0:
            raise KeyError("late")
        if x[0] < 0:
            raise ValueError(f"negative: {x}")
        return x

    with pytest.raises(ValueError, match=r"negative: tensor\(\[-3.,  1.\]\)"):
        vmap(f)(XS)


def test_a_collective_cannot_cross_groups():
    with pytest.raises(bl.Error, match="split into groups"):
        vmap(lambda x: bl.axis_sum(branching(x), "batch"), axis_name="batch")(XS)


def test_compiled_groups_keep_their_plans_through_dropout():
    def f(x):
        return torch.dropout(torch.ones(2), 0.5, True), branching(x)

    f = counted(f)
    compiled = bl.compile(vmap(f, randomness="different"))
    batches = torch.randn(30, 32, 2)
    for xs in *batches, *batches:
        assert_close(compiled(xs)[1], each(branching, xs))
    recorded = f.count
    masks = [compiled(xs)[0] for xs in batches]
    assert f.count == recorded < 40
    assert not torch.equal(masks[0], masks[1])


def autocasting(w, x):
    with torch.autocast("cpu", torch.bfloat16):
        return (w @ x[:, None]).float().square().sum()


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: branching(w @ x.sign()).sum() if x[0] > 0 else (w * x).sum(),
        lambda w, x: (w @ x)[x.argmax()].sin(),
        lambda w, x: bl.cond(x[0] > 0, torch.sin, torch.tanh, (w @ x,)).sum(),
        autocasting,
    ],
)
def test_clipping_keeps_a_recipe_for_each_path(loss):
    w, f = torch.tensor([[1.0, 0.5], [0.25, -2.0]]), counted(loss)
    norms_of = bl.grad_norms(f)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for xs in XS, -XS, XS[:3], XS:
            expected = each(lambda x: plain_grad(loss)(w, x).norm(), xs)
            assert_close(norms_of(w, xs), expected, rtol=1e-2, atol=0)
    assert f.count <= 3


def test_clipping_tells_autocast_s_dtypes_apart():
    def loss(w, x):
        return (w @ x[:, None]).float().square().sum()

    w, f = torch.randn(2, 2), counted(loss)
    clipped = bl.clipped_grad(f, 1e6)
    for dtype, enabled in [(torch.bfloat16, True), (torch.float16, True), (None, False)] * 2:
        with torch.autocast("cpu", dtype, enabled, cache_enabled=False):
            expected = plain_grad(loss)(w, XS[2] / 3)
            assert_close(clipped(w, XS[2:3] / 3)[0], expected, rtol=5e-3, atol=0)
    assert f.count == 3


SEQUENCES = [torch.arange(2.0 * n).view(n, 2) / (i + 1) for i, n in enumerate([2, 3, 2, 1, 3, 2])]


def sequence_loss(w, sequence, label):
    return ((sequence @ w).tanh().sum() - label) ** 2


@pytest.mark.parametrize("chunk_size", [None, 1, 4])
def test_a_ragged_batch_gives_stacked_gradients_and_clips(chunk_size):
    w, labels = torch.randn(2, 3), torch.randn(6)
    expected = each(lambda *example: plain_grad(sequence_loss)(w, *example), SEQUENCES, labels)
    args = w, ragged(SEQUENCES), labels
    per_example = vmap(grad(sequence_loss), (None, 0, 0), chunk_size=chunk_size, fallback="error")
    norms = expected.flatten(1).norm(dim=1)
    total = torch.tensordot((0.5 / norms).clamp(max=1), expected, 1)
    clipped = bl.clipped_grad(sequence_loss, 0.5, chunk_size=chunk_size)
    for f, wanted in (per_example, expected), (clipped, (total, norms)):
        compiled = bl.compile(f)
        for call in f, compiled, compiled, compiled:
            assert_close(call(*args), wanted)


@pytest.mark.parametrize("chunk_size", [None, 2])
def test_results_that_differ_in_shape_are_ragged(chunk_size):
    kept, counts = vmap(lambda x: (x[x > 0], (x > 0).sum()), chunk_size=chunk_size)(XS)
    assert type(kept) is bl.Ragged
    assert_close(tuple(kept), tuple(x[x > 0] for x in XS))
    assert_close(vmap(torch.sum)(kept), XS.relu().sum(1))
    assert_close(counts, (XS > 0).sum(1))
    assert type(tree_map(torch.neg, kept)) is bl.Ragged
    assert_close(grad(lambda xs: vmap(torch.sum)(xs).sum())(kept)[1], torch.ones(1))


def test_a_bad_ragged_batch_says_what_is_wrong():
    with pytest.raises(TypeError, match="example 1 must be a tensor, not list"):
        ragged([XS, [1.0]])
    with pytest.raises(bl.Error, match="no such dim"):
        vmap(torch.sum, 1)(ragged(SEQUENCES))
    with pytest.raises(bl.Error, match="sizes differ"):
        vmap(torch.add)(ragged(SEQUENCES), XS)
    with pytest.raises(bl.Error, match="only dim 0"):
        vmap(torch.sin, out_dims=1)(ragged(SEQUENCES))


def test_results_of_different_structure_are_an_error():
    pair = collections.namedtuple("pair", "a b")
    with pytest.raises(bl.Error, match="another structure"):
        vmap(lambda x: pair(x, x) if x.sum() > 0 else x)(XS)


def layered(w, x):
    return torch.nn.functional.linear(x if x.sum() > 0 else -x, w).tanh().sum()


class Exposing(torch.autograd.Function):
    """Its rule reads the memory of the whole batch."""

    forward = staticmethod(lambda x: x.clone())
    setup_context = staticmethod(lambda ctx, inputs, result: None)
    vmap = staticmethod(lambda info, dims, x: (torch.tensor(x.numpy()), 0))


@pytest.mark.parametrize("shape", [(96,), (1, 96), (5, 96)])
@pytest.mark.parametrize(
    "finish",
    [
        lambda g, x: g,
        lambda g, x: (g.T, g.flatten(), g.T.flatten(), g.view(2, -1).T),
        lambda g, x: (g, g[0], g.sum(), torch.linalg.cholesky(g[:1, :1].abs())),
        lambda g, x: (x.zero_(), g)[1],
        lambda g, x: g.T if x.sum() > 0 else g,
        lambda g, x: g if x.sum() > 0 else g.mul_(2),
        lambda g, x: g[:48] if x.sum() > 0 else g[48:],
        lambda g, x: Exposing.apply(g),
    ],
)
def test_large_products_are_right_whatever_becomes_of_them(shape, finish):
    def f(x, gradient=grad):
        x = x.clone()
        return finish(gradient(layered)(w, x), x)

    w, compiled = torch.randn(96, 96).double() / 10, bl.compile(vmap(f))
    for xs in torch.randn(3, 16, *shape).double():
        expected = each(lambda x: f(x, plain_grad), xs)
        for call in vmap(f), compiled, compiled:
            assert_close(call(xs), expected)


@pytest.mark.parametrize("kind", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_a_refused_update_of_running_statistics_leaves_them_alone(kind):
    norm = kind(2, track_running_stats=True)
    with pytest.raises(RuntimeError, match="share"):
        vmap(norm)(torch.randn(4, 1, 2, 5))
    assert norm.running_mean.tolist() == [0, 0]
    assert norm.running_var.tolist() == [1, 1]
