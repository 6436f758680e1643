"""The statistics of gradients, against gradients that autograd forms one example at a time."""

import pickle
import random

import batchlift as bl
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error")

WIDTH, WORDS = 24, 50
LAYERS = [
    lambda p, h, tokens: h @ p["square"],
    lambda p, h, tokens: F.linear(h, p["square"], p["bias"]),
    lambda p, h, tokens: h + p["square"] @ h.mean(0),
    lambda p, h, tokens: h * p["bias"] * p["gain"],
    lambda p, h, tokens: F.conv1d(h.T, p["kernel"], padding=1).T,
    lambda p, h, tokens: F.conv1d(h.T, p["kernel"][:, :1], padding=1, groups=WIDTH).T,
    lambda p, h, tokens: h @ p["kernel"].view(-1, WIDTH).T[:, :WIDTH],
    lambda p, h, tokens: h + p["table"][tokens],
    lambda p, h, tokens: h + (h @ p["table"].T).softmax(1)[:, :WIDTH],
    lambda p, h, tokens: h + (h[0] @ p["narrow"]).sum(),
    lambda p, h, tokens: h @ p["square"] if tokens[0] % 2 else -h,
]


def random_params():
    shapes = {
        "table": (WORDS, WIDTH),
        "square": (WIDTH, WIDTH),
        "kernel": (WIDTH, WIDTH, 3),
        "narrow": (WIDTH, 5),
        "bias": (WIDTH,),
        "gain": (),
        "unused": (3, 0),
    }
    return {name: torch.randn(shape, dtype=torch.float64) / 4 for name, shape in shapes.items()}


def random_loss(seed):
    layers = random.Random(seed).choices(LAYERS, k=4)

    def loss(params, tokens, target):
        hidden = F.embedding(tokens, params["table"], padding_idx=1)
        for layer in layers:
            hidden = layer(params, hidden, tokens).tanh()
        return (hidden.mean(0) * target).sum()

    return loss


def random_batch(lengths):
    tokens = [torch.randint(6, (length,)) for length in lengths]
    stacked = torch.stack(tokens) if len(set(lengths)) == 1 else bl.ragged(tokens)
    return stacked, torch.randn(len(lengths), WIDTH, dtype=torch.float64)


def flat(tree, leading=0):
    leaves = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tree.values()]
    return torch.cat([x.unsqueeze(-1).flatten(leading) for x in leaves], -1)


def formed(loss, params, *batch):
    """[B, *outputs, elements]"""
    tracked = {name: param.detach().requires_grad_() for name, param in params.items()}

    def gradient(output):
        found = torch.autograd.grad(
            output, [*tracked.values()], retain_graph=True, materialize_grads=True
        )
        return flat(dict(enumerate(found)))

    results = (loss(tracked, *example) for example in zip(*batch, strict=True))
    return torch.stack(
        [torch.stack([*map(gradient, r.flatten())]).view(*r.shape, -1) for r in results]
    )


def projected(rows, params, size, seed):
    """Through a loss whose gradients are the rows themselves, and have no factors."""
    project = bl.grad_projections(lambda p, row: flat(p) @ row, size, seed)
    return project(params, rows)


def clipped_sum(rows, bound):
    return (bound / rows.norm(dim=1)).clamp(max=1) @ rows


def check_all(loss, params, batch, rows, **options):
    directions = {name: torch.randn(2, *p.shape, dtype=p.dtype) for name, p in params.items()}
    bound = rows.norm(dim=1).median().item()
    total, norms = bl.clipped_grad(loss, bound, **options)(params, *batch)
    assert_close((flat(total), norms), (clipped_sum(rows, bound), rows.norm(dim=1)))
    assert_close(bl.grad_gram(loss, **options)(params, *batch), rows @ rows.T)
    assert_close(flat(bl.grad_squares(loss, **options)(params, *batch)), rows.square().sum(0))
    dots = bl.grad_dots(loss, **options)(params, directions, *batch)
    assert_close(dots, rows @ flat(directions, 1).T)
    projections = bl.grad_projections(loss, 7, 3, **options)(params, *batch)
    assert_close(projections, projected(rows, params, 7, 3))


@pytest.mark.parametrize("seed", range(18))
def test_random_models(seed):
    torch.manual_seed(seed)
    loss, params = random_loss(seed), random_params()
    batch = random_batch([[1] * 5, [3] * 5, [2, 30, 1, 2, 1, 4]][seed % 3])
    check_all(loss, params, batch, formed(loss, params, *batch), chunk_size=[None, 2][seed % 2])


@pytest.mark.parametrize("seed", range(4))
def test_groups_count_as_one_example(seed):
    loss, params = random_loss(seed), random_params()
    batch = random_batch([[2] * 7, [2, 3, 2, 3, 1, 2, 3]][seed % 2])
    ids = torch.tensor([40, -3, 7, 40, 9, -3, 40])
    rows = torch.stack([formed(loss, params, *batch)[ids == i].sum(0) for i in ids.unique()])
    check_all(loss, params, (ids, *batch), rows, by_group=True)

    def with_aux(params, tokens, target):
        return loss(params, tokens, target), {"tokens": tokens, "first": target[0]}

    aux = bl.clipped_grad(with_aux, 1, by_group=True, has_aux=True)(params, ids, *batch)[2]
    assert_close([*aux["tokens"]], [*batch[0]])
    assert_close(aux["first"], batch[1][:, 0])


@pytest.mark.parametrize("positions", [1, 2])
def test_large_layers_use_their_factors(positions):
    def loss(params, tokens, x):
        hidden = (x + params["words"][tokens] + params["tied"][tokens]) @ params["wide"]
        return ((hidden.tanh() @ params["tall"]).sin() @ params["tied"].T).cos().sum()

    shapes = {"words": (90, 64), "tied": (300, 64), "wide": (64, 200), "tall": (200, 64)}
    params = {name: torch.randn(shape, dtype=torch.float64) / 8 for name, shape in shapes.items()}
    batch = torch.randint(3, (4, positions)), torch.randn(4, positions, 64, dtype=torch.float64)
    check_all(loss, params, batch, formed(loss, params, *batch))
    for function in bl.grad_gram(loss), bl.grad_projections(loss, 7):
        assert function.plan(params, *batch).count(": factors") == 4


@pytest.mark.parametrize("seed", range(6))
def test_gram_of_several_outputs_between_two_batches(seed):
    scalar, params = random_loss(seed), random_params()

    def outputs(params, tokens, target):
        losses = [scalar(params, tokens, target.roll(i)) for i in range(2)]
        return torch.stack(losses)[:, None] * target[:3]

    first, second = random_batch([[2] * 3, [1, 9, 1]][seed % 2]), random_batch([3] * 4)
    a, b = formed(outputs, params, *first), formed(outputs, params, *second)
    chunks = [None, 2, 1][seed % 3]
    assert_close(bl.grad_gram(outputs, chunk_size=chunks)(params, *first), a.inner(a))
    between = bl.grad_gram(outputs, two_batches=True, chunk_size=chunks)
    assert_close(between(params, first, second), a.inner(b))
    as_tree = bl.grad_gram(lambda *args: dict(zip("xy", outputs(*args), strict=True)))
    assert_close(as_tree(params, *second), b.flatten(1, 2).inner(b.flatten(1, 2)))


@pytest.mark.parametrize("replays", [True, False])
def test_a_gram_matrix_in_chunks_sees_each_draw_once(replays):
    calls = torch.zeros(())

    def outputs(w, x):
        kept = F.dropout(x, 0.5)
        if not replays:
            calls.add_(1)
        return w @ kept, kept

    gram = bl.grad_gram(outputs, randomness="different", chunk_size=2, has_aux=True)
    args = torch.randn(3, 40), torch.randn(7, 40)
    if not replays:
        with pytest.warns(match="forms every example's gradient"):
            gram(*args)
    matrix, kept = gram(*args)
    assert_close(matrix, torch.einsum("ai,bi,kl->akbl", kept, kept, torch.eye(3)))
    masks = torch.cat([kept, gram(*args)[1]]) != 0
    assert len(masks.unique(dim=0)) == 14


def test_projections_keep_inner_products_in_expectation():
    def loss(params, x):
        return (params["w"] @ x + params["b"]).square().sum()

    params, xs = {"w": torch.randn(60, 50) / 8, "b": torch.randn(60)}, torch.randn(4, 50) + 1
    rows, size, count = formed(loss, params, xs), 32, 100
    each = torch.stack([bl.grad_projections(loss, size, s)(params, xs) for s in range(count)])
    errors = (each @ each.mT - rows @ rows.T) / rows.norm(dim=1).outer(rows.norm(dim=1))
    assert errors.var(0).max() < 8 / size
    assert errors.mean(0).abs().max() < 4 * (8 / size / count) ** 0.5


def test_the_projection_is_the_documented_one():
    def mixed(state):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        return state ^ state >> 31

    params, size, seed = {"a": torch.zeros(3, 2, 2), "b": torch.zeros(4)}, 5, 11
    columns = []
    for number, (height, width) in enumerate([(3, 4), (4, 1)]):
        words = [mixed(mixed(mixed(seed) + number) + i) for i in range(height + width)]
        columns += [
            F.one_hot(torch.tensor((r // 2 + c // 2) % size), size) * (-1.0) ** ((r + c) % 2)
            for r in words[:height]
            for c in words[height:]
        ]
    assert_close(projected(torch.eye(16), params, size, seed), torch.stack(columns))


def test_a_complex_element_counts_as_two():
    def loss(params, x):
        return (params["w"] @ x * params["gain"]).sin().abs().sum()

    params = {"w": torch.randn(2, 4, dtype=torch.complex128), "gain": torch.ones(2).double()}
    xs = torch.randn(5, 4, dtype=torch.complex128) / 4
    rows = formed(loss, params, xs)
    directions = {name: torch.randn(2, *p.shape, dtype=p.dtype) for name, p in params.items()}
    assert_close(bl.grad_gram(loss)(params, xs), rows @ rows.T)
    assert_close(bl.grad_dots(loss)(params, directions, xs), rows @ flat(directions, 1).T)
    assert_close(bl.grad_projections(loss, 6, 1)(params, xs), projected(rows, params, 6, 1))
    squares = rows.square().sum(0)[:16].view(2, 4, 2).sum(2)
    assert_close(bl.grad_squares(loss)(params, xs)["w"], squares)


def bilinear(w, left, right):
    return left @ w @ right


def test_factors_far_apart_in_size_and_terms_that_cancel():
    w, left, right = torch.zeros(64, 64), torch.randn(3, 64) * 1e-25, torch.randn(3, 64) * 1e25
    rows = (left[:, :, None] * right[:, None]).flatten(1)
    assert_close(bl.grad_gram(bilinear)(w, left, right), rows @ rows.T, rtol=1e-4, atol=1e-2)
    assert_close(bl.grad_squares(bilinear)(w, left, right).flatten(), rows.square().sum(0))

    def difference(w, x, y):
        return (w @ x).sum() - (w @ y).sum()

    xs = torch.randn(3, 64)
    ys = xs + 1e-4 * torch.randn(3, 64)
    assert_close(
        bl.grad_gram(difference)(w, xs, ys), 64 * (xs - ys) @ (xs - ys).T, rtol=1e-3, atol=1e-9
    )


def test_an_example_that_is_not_finite_spoils_only_its_own_results():
    w, left, right = torch.zeros(64, 64), torch.randn(4, 64), torch.randn(4, 64)
    left[3, 0] = torch.nan
    gram = bl.grad_gram(bilinear)
    assert_close(gram(w, left, right)[:3, :3], gram(w, left[:3], right[:3]))
    assert gram(w, left, right)[3].isnan().all()


def test_half_precision_is_summed_in_float32():
    w, ones = torch.zeros(1, dtype=torch.bfloat16), torch.ones(1029, 1, dtype=torch.bfloat16)
    assert bl.grad_squares(torch.dot)(w, ones).dtype == torch.bfloat16
    assert bl.grad_squares(torch.dot, float32_sum=True)(w, ones).tolist() == [1029]
    assert_close(bl.grad_gram(torch.dot)(ones[:, 0], ones.T), torch.tensor([[1029.0]]))


def test_empty_batches():
    def loss(w, x):
        return (w @ x).sum(), x[:2]

    w, none, some = torch.ones(3, 4), torch.ones(0, 4), torch.ones(2, 4)
    aux, options = torch.ones(0, 2), {"has_aux": True}
    assert_close(bl.clipped_grad(loss, 1, **options)(w, none), (0 * w, torch.ones(0), aux))
    assert_close(bl.grad_squares(loss, **options)(w, none), (0 * w, aux))
    assert_close(bl.grad_dots(loss, **options)(w, w[None], none), (torch.ones(0, 1), aux))
    assert_close(bl.grad_projections(loss, 5, **options)(w, none), (torch.ones(0, 5), aux))
    assert_close(bl.grad_gram(loss, **options)(w, none), (torch.ones(0, 0), aux))
    between = bl.grad_gram(torch.mv, two_batches=True)
    assert between(w, (none,), (some,)).shape == (0, 3, 2, 3)
    assert between(w, (some,), (none,)).shape == (2, 3, 0, 3)
    assert bl.grad_dots(loss, **options)(w, torch.ones(0, 3, 4), some)[0].shape == (2, 0)


def test_statistics_compose_with_transforms():
    def loss(w, x):
        return (w @ x).sin().sum()

    def formed_rows(w):
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(w, xs).flatten(1)

    ws, xs = torch.randn(2, 30, 20).double(), torch.randn(5, 20).double()
    for function, expected in [
        (bl.grad_gram(loss), lambda w: formed_rows(w) @ formed_rows(w).T),
        (bl.grad_squares(loss), lambda w: formed_rows(w).square().sum(0).view_as(w)),
        (lambda w, x: bl.grad_dots(loss)(w, ws, x), lambda w: formed_rows(w) @ ws.flatten(1).T),
        (bl.grad_projections(loss, 4), lambda w: bl.grad_projections(loss, 4)(w, xs)),
    ]:
        each = torch.stack([*map(expected, ws)])
        assert_close(bl.vmap(function, (0, None))(ws, xs), each)
        compiled = bl.compile(function)
        assert_close(torch.stack([compiled(w, xs) for w in ws]), each)
        slope = bl.grad(lambda w, f=function: f(w, xs).sum())(ws[0]).flatten() @ ws[1].flatten()
        difference = (expected(ws[0] + 1e-6 * ws[1]) - expected(ws[0] - 1e-6 * ws[1])).sum() / 2e-6
        assert_close(slope, difference, rtol=1e-5, atol=1e-5)


def test_a_statistic_can_be_pickled():
    args = torch.zeros(2, 2), torch.randn(3, 2), torch.randn(3, 2)
    project = bl.grad_projections(bilinear, 4, 9, chunk_size=2)
    assert_close(pickle.loads(pickle.dumps(project))(*args), project(*args))


W, XS = torch.ones(3), torch.ones(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bl.grad_dots(torch.dot)(W, W, XS), "directions is float32\\[3\\], but must be"),
        (lambda: bl.grad_dots(torch.dot)(W, XS), "the directions and then a batch"),
        (lambda: bl.grad_dots(torch.dot)({"w": W}, {"v": XS}, XS), "directions.*missing"),
        (lambda: bl.grad_projections(torch.dot, 0), "size must be from 1"),
        (lambda: bl.grad_gram(torch.dot, two_batches=True)(W, XS, XS), "two tuples"),
        (lambda: bl.grad_gram(torch.outer)(W, bl.ragged([W, W[1:]])), "outputs differs"),
        (lambda: bl.grad_gram(torch.eq)(W, XS), "floating-point"),
        (lambda: bl.grad_gram(F.dropout, two_batches=True, randomness="same"), "share their"),
        (lambda: bl.grad_squares(torch.mul)(W, XS), "float32\\[3\\]"),
        (lambda: bl.grad_squares(torch.dot, has_aux=True)(W, XS), "must return \\(result, aux\\)"),
        (lambda: bl.grad_squares(torch.dot, by_group=True)(W, XS[:, 0], XS), "2 integers"),
        (lambda: bl.grad_squares(torch.dot, in_dims=(0, 0)), "starts with none"),
        (lambda: bl.grad_squares(torch.dot, in_dims=(None, 0, 0))(W, XS), "3 entries"),
        (lambda: bl.grad_squares(torch.dot, in_dims=2)(W, XS), "no such dim"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(bl.Error, match=message):
        call()
