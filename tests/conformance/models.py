"""Per-example gradients of two unmodified models, with no op allowed to run in a loop."""

import argparse
import pathlib
import sys
import types

parser = argparse.ArgumentParser("scripts/check-models", description=__doc__)
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
DEVICE = parser.parse_args().device
if DEVICE == "cuda":
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "cuda"))
    import gpu  # noqa: F401

import torch  # noqa: E402
import transformers  # noqa: E402
from batchlift import functional_call, grad, vmap  # noqa: E402
from torch.nn.functional import cross_entropy  # noqa: E402

BATCH = 4
TOLERANCE = 1e-9  # of each gradient's largest magnitude, in float64


def import_torchvision():
    """Its wheel's compiled ops need CUDA's libtorch. The models do not use them, but one module
    fails without them, so it is left out."""
    name = "torchvision._meta_registrations"
    sys.modules[name] = types.ModuleType(name)
    import torchvision

    return torchvision


def resnet18():
    def loss(run, image, label):
        return cross_entropy(run(image[None]), label[None])

    images = torch.randn(BATCH, 3, 64, 64, dtype=torch.float64)
    return import_torchvision().models.resnet18(), loss, (images, torch.randint(1000, (BATCH,)))


def gpt2():
    def loss(run, tokens, mask):
        logits = run(tokens[None, :-1], attention_mask=mask[None]).logits
        return cross_entropy(logits[0], tokens[1:])

    config = transformers.GPT2Config(
        vocab_size=1000, n_embd=128, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
    )
    masks = torch.arange(32) < torch.randint(8, 32, (BATCH, 1))
    tokens = torch.randint(1000, (BATCH, 33))
    return transformers.GPT2LMHeadModel(config), loss, (tokens, masks.long())


def largest_difference(model, loss, batch):
    def loss_at(parameters, *example):
        return loss(lambda *a, **k: functional_call(model, parameters, a, k), *example)

    batch = [tensor.to(DEVICE) for tensor in batch]
    parameters = dict(model.to(DEVICE, torch.float64).eval().named_parameters())
    constants = {name: tensor.detach() for name, tensor in parameters.items()}
    in_dims = (None, *[0] * len(batch))
    found = vmap(grad(loss_at), in_dims, fallback="error")(constants, *batch)
    differences = []
    for i, example in enumerate(zip(*batch, strict=True)):
        expected = torch.autograd.grad(loss(model, *example), list(parameters.values()))
        for name, gradient in zip(parameters, expected, strict=True):
            differences.append((found[name][i] - gradient).abs().max() / gradient.abs().max())
    return torch.stack(differences).max().item()


def main():
    passed = True
    for make in (resnet18, gpt2):
        torch.manual_seed(0)
        difference = largest_difference(*make())
        matches = difference <= TOLERANCE
        print(f"{make.__name__}: {'matches' if matches else 'DIFFERS from'} the loop", end="")
        print(f" (largest relative difference {difference:.1e})")
        passed &= matches
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
