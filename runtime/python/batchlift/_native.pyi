from collections.abc import Callable
from typing import Any

class Error(RuntimeError, ValueError): ...
class Ragged(tuple[Any, ...]): ...

class Handle:
    def __call__(self, *args: Any) -> Any: ...

MAX_TREE_DEPTH: int
MAX_TREE_SIZE: int
functions: dict[str, Handle]
version: str

def set_hooks(
    apply: Any,
    on_apply: Callable[..., Any],
    requires_grad: Any,
    backward_hooks: Any,
    float_tensor: Any,
    replacements: tuple[tuple[str, str, Any], ...],
) -> None: ...
def replaced(name: str, /) -> Any: ...
def in_transform() -> bool: ...
def host_apply(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
