"""torch.compile around a transform and inside one. Either way, the function runs uncompiled."""

from typing import Any

from . import _native

MODULE = "torch._dynamo.eval_frame"


def is_eager_on_nested_compile() -> Any:
    return _native.in_transform() or _native.replaced("_is_eager_on_nested_compile")()


def callback_from_stance(callback: Any) -> Any:
    """For versions of torch that lack the above."""
    return None if _native.in_transform() else _native.replaced("_callback_from_stance")(callback)
