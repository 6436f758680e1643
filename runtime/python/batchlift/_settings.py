"""Process-wide settings, and the checks of options on their way to the library."""

import operator
from typing import Any, Literal

from . import _native

Fallback = Literal["allow", "warn", "error"]

# In the order of the C enums.
FALLBACKS: tuple[Fallback | None, ...] = (None, "allow", "warn", "error")
RANDOMNESSES = ("error", "same", "different")


def choice(option: str, value: str | None, choices: tuple[str | None, ...]) -> int:
    """The position of `value` among an option's choices."""
    if value not in choices:
        names = ", ".join(repr(name) for name in choices if name)
        raise _native.Error(f"{option} must be one of {names}, not {value!r}")
    return choices.index(value)


def integer(option: str, value: Any) -> int:
    """`value` as an integer that C can hold."""
    try:
        number = operator.index(value)
    except TypeError:
        raise _native.Error(f"{option} must be an integer, not {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise _native.Error(f"{option} is out of range: {number} does not fit in 64 bits")
    return number


def text(option: str, value: Any) -> str:
    """`value` as a string that C can hold."""
    if not isinstance(value, str):
        raise _native.Error(f"{option} must be a string, not {value!r}")
    if any(char == "\0" or "\ud800" <= char <= "\udfff" for char in value):
        raise _native.Error(f"{option} must be valid Unicode without a NUL, not {value!r}")
    return str.__str__(value)


def set_fallback(fallback: Fallback) -> Fallback:
    """Sets what vmap does with an op that it can only loop over. Returns the previous choice."""
    previous = FALLBACKS[_native.functions["set_fallback"](choice("fallback", fallback, FALLBACKS))]
    assert previous is not None
    return previous


def set_use_blas(use: bool) -> bool:
    """Sets whether new plans leave matrix products to the BLAS. Returns the previous choice."""
    return bool(_native.functions["set_use_blas"](bool(use)))


def set_pool_limit(limit: int) -> int:
    """Bounds the idle bytes that are kept for reuse. Returns the previous bound."""
    if type(limit) is not int or not 0 <= limit < 2**63:
        raise _native.Error(f"the pool's limit must be a number of bytes, not {limit!r}")
    return int(_native.functions["set_pool_limit"](limit))


def empty_pool() -> int:
    """Frees the idle buffers. Returns how many bytes they held."""
    return int(_native.functions["empty_pool"]())
