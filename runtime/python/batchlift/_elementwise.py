"""Elementwise functions that torch lacks."""

from typing import Any

import torch

from ._bridge import Bridge
from ._settings import integer


def _call(name: str, *args: Any) -> torch.Tensor:
    result: torch.Tensor = Bridge().call(name, *args)
    return result


def cbrt(x: torch.Tensor) -> torch.Tensor:
    """The real cube root, or for a complex tensor the principal one."""
    return _call("cbrt", x)


def reduce_precision(x: torch.Tensor, exponent_bits: int, mantissa_bits: int) -> torch.Tensor:
    """`x` rounded to a narrower floating format, in its own dtype. The derivative is 1."""
    bits = integer("exponent_bits", exponent_bits), integer("mantissa_bits", mantissa_bits)
    return _call("reduce_precision", x, *bits)


def popcount(x: torch.Tensor) -> torch.Tensor:
    """The number of bits that are set in each integer."""
    return _call("popcount", x)


def count_leading_zeros(x: torch.Tensor) -> torch.Tensor:
    """The number of zeros above each integer's highest set bit."""
    return _call("count_leading_zeros", x)
