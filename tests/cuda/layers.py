"""Small models, for each of which libtorch picks one of CUDA's own ops."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


@dataclasses.dataclass
class Layer:
    op: str  # part of the name of the op that it should reach
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]  # of one example
    dtype: torch.dtype = torch.float64
    backend: str | None = None

    def choosing_kernel(self):
        if not self.backend:
            return contextlib.nullcontext()
        return sdpa_kernel([BACKENDS[self.backend], SDPBackend.MATH])


class Recurrent(nn.Module):
    def __init__(self, layer, lengths=None):
        super().__init__()
        self.layer, self.lengths = layer, lengths

    def forward(self, x):
        output, state = self.layer(pack_padded_sequence(x, self.lengths) if self.lengths else x)
        parts = [output[0] if self.lengths else output]
        parts += state if isinstance(state, tuple) else [state]
        return torch.cat([part.flatten() for part in parts])


class TwoSteps(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state = self.cell(x[1], self.cell(x[0]))
        return torch.cat(state) if isinstance(state, tuple) else state


class Attention(nn.Module):
    """Takes [N, T, 16]. A mask is "causal", "shared", "own" (from the example) or "learned"."""

    def __init__(self, mask=None, key_heads=2, dropout=0.0, length=13):
        super().__init__()
        self.mask, self.heads, self.dropout = mask, [2, key_heads, key_heads], dropout
        self.project = nn.Linear(16, 8 * sum(self.heads))
        bias = torch.randn(length, length)
        if mask == "learned":
            self.bias = nn.Parameter(bias)
        else:
            self.register_buffer("bias", bias)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (-1, 8)).transpose(1, 2)
        mask = self.bias if self.mask in ("shared", "learned") else None
        if self.mask == "own":
            mask = (x[:, None, None, :, 0] > 0) | (torch.arange(x.shape[1], device=x.device) == 0)
        return F.scaled_dot_product_attention(
            *heads.split(self.heads, 1),
            mask,
            self.dropout,
            self.mask == "causal",
            enable_gqa=self.heads[1] != 2,
        )


class Warp(nn.Module):
    def __init__(self):
        super().__init__()
        self.grid = nn.Parameter(torch.rand(2, 3, 3, 2) * 1.6 - 0.8)

    def forward(self, x):
        return F.grid_sample(x, self.grid, align_corners=True)


def randomised(module):
    """A norm starts as the identity, which would hide a mistake."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.detach().uniform_(0.5, 1.5)
    return module


def attention(backend, mask, **options):
    dtype = torch.float32 if backend == "efficient" else torch.float16
    make = lambda: Attention(mask, **options)  # noqa: E731
    return Layer(f"{backend}_attention", make, (2, 13, 16), dtype, backend)


def recurrent(kind, lengths=None, train=True, **options):
    make = lambda: Recurrent(kind(3, 4, **options), lengths).train(train)  # noqa: E731
    return Layer("_cudnn_rnn", make, (3, 2, 3))


LAYERS = {
    "batch norm": Layer(
        "cudnn_batch_norm",
        lambda: randomised(nn.BatchNorm2d(2, track_running_stats=False)),
        (3, 2, 2, 3),
    ),
    "batch norm, eval": Layer(
        "cudnn_batch_norm", lambda: randomised(nn.BatchNorm2d(2)).eval(), (1, 2, 2, 3)
    ),
    "rms norm": Layer("_fused_rms_norm", lambda: randomised(nn.RMSNorm((3, 4))), (2, 3, 4)),
    "convolution": Layer("convolution", lambda: nn.Conv2d(2, 4, 3, 2, 1), (1, 2, 5, 5)),
    "depthwise": Layer("convolution", lambda: nn.Conv2d(2, 4, 3, groups=2), (1, 2, 5, 5)),
    "transposed": Layer("convolution", lambda: nn.ConvTranspose2d(2, 3, 3, 2), (1, 2, 3, 3)),
    "grid sample": Layer("cudnn_grid_sampler", Warp, (2, 2, 4, 4)),
    "lstm cell": Layer("fused_lstm_cell", lambda: TwoSteps(nn.LSTMCell(3, 4)), (2, 2, 3)),
    "gru cell": Layer("fused_gru_cell", lambda: TwoSteps(nn.GRUCell(3, 4)), (2, 2, 3)),
    "lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "lstm, projected": recurrent(nn.LSTM, proj_size=2, bias=False, batch_first=True),
    "lstm, packed": recurrent(nn.LSTM, [3, 1], bidirectional=True),
    "gru": recurrent(nn.GRU, num_layers=2),
    "gru, eval": recurrent(nn.GRU, train=False),
    "rnn": recurrent(nn.RNN, bidirectional=True),
    "flash": attention("flash", "causal"),
    "flash, grouped": attention("flash", None, key_heads=1),
    "efficient": attention("efficient", "causal"),
    "efficient, shared mask": attention("efficient", "shared"),
    "efficient, own mask": attention("efficient", "own"),
    "efficient, learned mask": attention("efficient", "learned"),
    "cudnn": attention("cudnn", "causal"),
    "cudnn, shared mask": attention("cudnn", "shared"),
    "cudnn, own mask": attention("cudnn", "own"),
}
