"""clipped_grad and the collectives, on modules."""

import gc
import weakref

import batchlift as bl
import pytest
import torch
from torch import nn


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
