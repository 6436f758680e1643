"""Published architectures with random weights, in float32 and eval mode, each with its batch."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# torchvision's wheel has compiled ops that need CUDA's libtorch, and this module needs them.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("stub")

import torchvision  # noqa: E402
import transformers  # noqa: E402

CLASSES = 10


class Workload(NamedTuple):
    model: nn.Module
    inputs: Tensor
    targets: Tensor


def images(model: nn.Module, size: int) -> Workload:
    return Workload(model.eval(), torch.randn(32, 3, size, size), torch.randint(CLASSES, (32,)))


def mlp() -> Workload:
    """As in workloads.c."""
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CLASSES)
    return Workload(nn.Sequential(*layers), torch.randn(128, 784), torch.randint(CLASSES, (128,)))


def cnn() -> Workload:
    """As in workloads.c."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, CLASSES)),
    )
    return Workload(model, torch.randn(256, 1, 28, 28), torch.randint(CLASSES, (256,)))


def resnet() -> Workload:
    norm = functools.partial(nn.GroupNorm, 8)
    return images(torchvision.models.resnet18(num_classes=CLASSES, norm_layer=norm), 64)


def mobilenet() -> Workload:
    norm = functools.partial(nn.GroupNorm, 8)
    model = torchvision.models.mobilenet_v2(num_classes=CLASSES, width_mult=0.5, norm_layer=norm)
    return images(model, 64)


def vit() -> Workload:
    sizes = {"hidden_size": 192, "intermediate_size": 768, "num_attention_heads": 3}
    config = transformers.ViTConfig(
        num_hidden_layers=6, image_size=32, patch_size=4, num_labels=CLASSES, **sizes
    )
    return images(transformers.ViTForImageClassification(config), 32)


def llama() -> Workload:
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    config = transformers.LlamaConfig(
        num_hidden_layers=4, vocab_size=16_000, tie_word_embeddings=True, use_cache=False, **sizes
    )
    tokens = torch.randint(config.vocab_size, (8, 129))
    return Workload(transformers.LlamaForCausalLM(config).eval(), tokens[:, :-1], tokens[:, 1:])


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)

    def forward(self, x: Tensor) -> Any:
        return self.frozen(x) + self.up(self.down(x))


def lora() -> Workload:
    workload = llama()
    model: Any = workload.model.requires_grad_(False)
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = (
            Adapted(attention.q_proj, 8),
            Adapted(attention.v_proj, 8),
        )
    return workload


WORKLOADS: dict[str, Callable[[], Workload]] = {
    make.__name__: make for make in (resnet, mobilenet, vit, llama, lora)
}
