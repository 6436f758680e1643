"""clipped_grad and the collectives, on modules."""

import gc
import types
import weakref

import batchlift as bl
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves


class TiedLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(90, 32, padding_idx=0)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.recurrent = nn.GRU(32, 32, batch_first=True)
        self.convolution = nn.Conv1d(32, 32, 2, padding="same", dilation=2)

    def forward(self, tokens):
        hidden = self.recurrent(self.block(self.embedding(tokens)))[0]
        return self.convolution(hidden.mT).mT @ self.embedding.weight.T


def test_clipped_grad_of_a_module_matches_autograd():
    torch.manual_seed(0)
    model, calls = TiedLanguageModel().double(), []
    params = dict(model.named_parameters())

    def loss(params, tokens):
        calls.append(None)
        logits = bl.functional_call(model, params, tokens[None])[0]
        return nn.functional.cross_entropy(logits[:-1], tokens[1:])

    batch = torch.randint(5, (6, 4))
    each = [torch.autograd.grad(loss(params, tokens), [*params.values()]) for tokens in batch]
    norms = torch.stack([nn.utils.get_total_norm(gradients) for gradients in each])
    bound = norms.median()
    calls.clear()
    clipped = bl.clipped_grad(loss, bound)
    for size in 6, 3, 6:
        weights = (bound / norms[:size]).clamp(max=1)
        expected = {
            name: sum(w * gradients[i] for w, gradients in zip(weights, each, strict=False))
            for i, name in enumerate(params)
        }
        torch.testing.assert_close(clipped(params, batch[:size]), (expected, norms[:size]))
    assert len(calls) == 1
    torch.testing.assert_close(bl.grad_norms(loss, chunk_size=4)(params, batch), norms)


def test_a_max_norm_in_a_tensor_is_read_on_every_call():
    max_norm, args = torch.tensor(1.0), (torch.zeros(1), torch.tensor([[5.0]]))
    clipped = bl.clipped_grad(torch.dot, max_norm)
    for bound in 1, 0.25, 0.25, 2:
        max_norm.fill_(bound)
        assert clipped(*args)[0].item() == pytest.approx(bound)
    max_norm.fill_(-1)
    with pytest.raises(bl.Error, match="max_norm must be positive"):
        clipped(*args)


def two_layers(params, x):
    return (params["head"] @ (params["body"]["w"] @ x + params["body"]["b"]).tanh()).sum()


def two_layer_params():
    return {"body": {"w": torch.randn(40, 30), "b": torch.randn(40)}, "head": torch.randn(2, 40)}


def test_clipping_by_layer_follows_its_bounds_without_recording_again():
    def loss(params, x):
        calls.append(None)
        return two_layers(params, x)

    params, xs, calls = two_layer_params(), torch.randn(6, 30), []
    each = torch.func.vmap(torch.func.grad(two_layers), (None, 0))(params, xs)
    in_a_tensor, in_an_array = torch.tensor(1.0), np.array(2.0)
    clipped = bl.clipped_grad(loss, {"head": in_an_array, "body": in_a_tensor}, chunk_size=4)
    for bounds in (1, 2), (9, 0.5), (1e9, 8):
        in_a_tensor.fill_(bounds[0]), in_an_array.fill(bounds[1])
        total, norms = clipped(params, xs)
        for name, bound in zip(params, bounds, strict=True):
            rows = torch.cat([leaf.flatten(1) for leaf in tree_leaves(each[name])], 1)
            expected = (bound / rows.norm(dim=1)).clamp(max=1) @ rows
            found = torch.cat([leaf.flatten() for leaf in tree_leaves(total[name])])
            torch.testing.assert_close((found, norms[name]), (expected, rows.norm(dim=1)))
    assert len(calls) == 1


def test_a_layer_with_an_outlier_is_clipped_like_the_others():
    def loss(params, x, y):
        return params[0] @ x + params[1] @ y

    xs, ys = torch.tensor([[1e30], [torch.nan]]), torch.tensor([[0.5], [4.0]])
    total, norms = bl.clipped_grad(loss, [3, 1])([torch.zeros(1), torch.zeros(1)], xs, ys)
    torch.testing.assert_close(torch.cat(total), torch.tensor([3, 1.5]))
    torch.testing.assert_close(norms, [xs[:, 0], ys[:, 0]], equal_nan=True)


@pytest.mark.parametrize(
    ("max_norm", "message"),
    [
        ({"body": 1}, "max_norm is .* does not match"),
        ({"body": 1, "head": 0}, 'max_norm\\["head"\\] must be positive'),
        ({"body": 1, "head": None}, "must be a real number"),
        (torch.ones(2), "a tensor of one"),
        (torch.tensor(torch.nan), "must be positive"),
    ],
)
def test_a_bad_max_norm_is_named(max_norm, message):
    with pytest.raises(bl.Error, match=message):
        bl.clipped_grad(two_layers, max_norm)(two_layer_params(), torch.randn(2, 30))


def test_aux_and_shared_and_keyword_arguments():
    def loss(w, x, batch, *, scale, dtype=torch.float32):
        value = (w @ x * batch["shared"] + batch["own"]) * scale
        return value, {"loss": value.to(dtype), "none": None}

    w, xs, own = torch.randn(3), torch.randn(3, 5), torch.randn(5)
    in_dims = None, 1, {"own": 0, "shared": None}
    clipped = bl.clipped_grad(loss, 1e9, has_aux=True, in_dims=in_dims, chunk_size=2)
    for shared, scale in (torch.tensor(2.0), 3), (torch.tensor(5.0), torch.tensor(-1.0)), (7, 2):
        batch = {"shared": shared, "own": own}
        total, norms, aux = clipped(w, xs, batch, scale=scale, dtype=torch.float64)
        torch.testing.assert_close(total, xs.sum(1) * shared * scale)
        torch.testing.assert_close(norms, xs.norm(dim=0) * abs(shared * scale))
        losses = (w @ xs * shared + own) * scale
        torch.testing.assert_close(aux["loss"].float(), losses)
        assert (aux["loss"].dtype, aux["none"]) == (torch.float64, None)


def test_a_shared_object_is_looked_at_on_every_call():
    settings = types.SimpleNamespace(scale=2)
    norms = bl.grad_norms(lambda w, x, settings: w @ x * settings.scale)
    with pytest.warns(match="on every call: an argument is a SimpleNamespace"):
        assert norms(torch.ones(1), torch.ones(1, 1), settings=settings) == 2
    settings.scale = 3
    assert norms(torch.ones(1), torch.ones(1, 1), settings=settings) == 3


def under_autocast(w, x, label):
    with torch.autocast("cpu", torch.bfloat16):
        return (w @ x).float().logsumexp(0)


def with_conds(w, x, label):
    for i in range(3):
        x = bl.cond(x[i] > 0, lambda x: (w @ x).sin(), lambda x: x + 1, (x,))
    return x.sum()


def with_a_sampled_label(w, x, label):
    logits = (w @ x).log_softmax(0)
    drawn = torch.distributions.Categorical(logits=logits).sample()
    return logits[drawn], drawn


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("loss", "given_the_draw"),
    [
        (under_autocast, None),
        (lambda w, x, label: (w @ x).log_softmax(0)[label] + w[label] @ x, None),
        (with_conds, None),
        (with_a_sampled_label, lambda w, x, drawn: (w @ x).log_softmax(0)[drawn]),
    ],
)
def test_the_fast_path_survives(loss, given_the_draw):
    w = (torch.randn(96, 96) / 10).requires_grad_()
    xs, labels = torch.randn(40, 96), torch.arange(40)
    draws = given_the_draw is not None
    norms = bl.grad_norms(loss, has_aux=draws, randomness="different")
    assert {line.split(": ")[1][:7] for line in norms.plan(w, xs, labels).splitlines()[1::2]} <= {
        "factors",
        "zero, s",
    }
    assert "all gradients" not in norms.plan(w, xs, labels)
    found, others = norms(w, xs, labels) if draws else (norms(w, xs, labels), labels)
    losses = [
        (given_the_draw or loss)(w, *pair) + 0 * w.sum() for pair in zip(xs, others, strict=True)
    ]
    expected = torch.stack([torch.autograd.grad(each, w)[0].norm() for each in losses])
    torch.testing.assert_close(
        found, expected, atol=0, rtol=2e-2 if loss is under_autocast else 1e-4
    )
    assert len(others.unique()) > 1


def test_the_plan_says_which_way_each_parameter_takes():
    def loss(params, x):
        return (params["w"] @ x * params["gain"].exp()).sum() + (
            params["small"] @ x.view(2, 30)
        ).sum()

    shapes = {"w": (50, 60), "gain": (50,), "small": (2, 2), "unused": (1,)}
    params = {name: torch.ones(shape) for name, shape in shapes.items()}
    assert bl.clipped_grad(loss, 1, chunk_size=2).plan(params, torch.ones(3, 60)).splitlines() == [
        "3 examples, at most 2 at a time:",
        '  params["w"], float32[50, 60]: factors, 50 x 60 from products at 1 position',
        '  params["gain"], float32[50]: formed, since mul.Tensor gives no factors',
        '  params["small"], float32[2, 2]: formed, which costs less than factors for 2 x 2 from '
        "products at 30 positions",
        '  params["unused"], float32[1]: zero, since the loss does not depend on it',
    ]


def test_record_each_call_follows_the_host():
    def loss(w, x):
        return w @ x * scale

    args = torch.zeros(1), torch.tensor([[1.0], [2.0], [4.0]])
    clipped = bl.clipped_grad(loss, 4, chunk_size=2, record_each_call=True)
    norms = bl.grad_norms(loss, record_each_call=True)
    for scale, total in (1, 7), (2, 10), (-1, -7):
        expected = args[1][:, 0] * abs(scale)
        torch.testing.assert_close(clipped(*args), (torch.tensor([float(total)]), expected))
        torch.testing.assert_close(norms(*args), expected)


def test_an_exception_in_the_loss_arrives_unchanged():
    def loss(w, x):
        raise KeyError("no such layer")

    with pytest.raises(KeyError, match="no such layer"):
        bl.clipped_grad(loss, 1)(torch.ones(2), torch.ones(3, 2))
    with pytest.raises(bl.Error, match="max_norm"):
        bl.clipped_grad(loss, -1)


def test_an_object_that_holds_its_own_clipped_grad_is_freed():
    class Trainer:
        def __init__(self):
            self.clipped = bl.clipped_grad(self.loss, 1)

        def loss(self, w, x):
            return w @ x

    trainer = Trainer()
    gc.collect()
    assert trainer.clipped(torch.ones(1), torch.tensor([[3.0], [0.5]]))[0] == 1.5
    watch = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert watch() is None


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda x: x * bl.axis_index("i") + bl.axis_size("i"), [[2, 2], [5, 6]]),
        (lambda x: bl.axis_sum([x], "i")[0], [[4, 6], [4, 6]]),
        (lambda x: bl.axis_mean(x, "i"), [[2, 3], [2, 3]]),
        (lambda x: bl.axis_max(x, "i"), [[3, 4], [3, 4]]),
        (lambda x: bl.all_gather(x[0], "i"), [[1, 3], [1, 3]]),
        (lambda x: bl.all_to_all(x, "i"), [[1, 3], [2, 4]]),
        (lambda x: bl.reduce_scatter(x, "i"), [4, 6]),
        (lambda x: bl.axis_permute(x, "i", [[0, 1]]), [[0, 0], [1, 2]]),
        (lambda x: bl.axis_broadcast(x, "i", 1), [[3, 4], [3, 4]]),
    ],
)
def test_collectives(collective, expected):
    xs = torch.tensor([[1.0, 2], [3, 4]])
    assert bl.vmap(collective, axis_name="i")(xs).tolist() == expected
    with pytest.raises(bl.Error, match='axis_name "i"'):
        bl.vmap(collective)(xs)
