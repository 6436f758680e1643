from collections.abc import Callable
from typing import Any

class Error(RuntimeError, ValueError): ...

class Handle:
    def __call__(self, *args: Any) -> Any: ...

MAX_TREE_DEPTH: int
MAX_TREE_SIZE: int
functions: dict[str, Handle]
version: str

def set_hooks(
    apply: Any,
    on_apply: Callable[..., Any],
    print_namespace: dict[str, Any],
    on_print: Callable[..., str],
    requires_grad: Any,
) -> None: ...
def host_apply(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
