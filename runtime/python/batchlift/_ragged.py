"""Batches whose examples differ in shape."""

from collections.abc import Iterable

import torch
from torch.utils import _pytree as pytree

from ._native import Ragged

pytree.register_pytree_node(
    Ragged,
    lambda examples: (list(examples), None),
    lambda examples, _: Ragged(examples),
    serialized_type_name="batchlift.Ragged",
    flatten_with_keys_fn=lambda examples: (
        [(pytree.SequenceKey(i), example) for i, example in enumerate(examples)],
        None,
    ),
)


def ragged(examples: Iterable[torch.Tensor]) -> Ragged:
    """A batch of tensors that may differ in shape, for `vmap` or `clipped_grad` to map over.

    It is a tuple of them. So is a result of `vmap` whose shape differs between examples.
    """
    batch = Ragged(examples)
    for i, example in enumerate(batch):
        if not isinstance(example, torch.Tensor | Ragged):
            raise TypeError(f"ragged: example {i} must be a tensor, not {type(example).__name__}")
    return batch
