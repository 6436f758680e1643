"""What torch.func has no name for: the report, the checker, and rules for custom ops."""

from collections.abc import Callable
from typing import Any, Literal

from ._bridge import Bridge
from ._settings import RANDOMNESSES, text
from ._transformed import Transformed
from ._transforms import Argnums, Function, P, R


def report(func: Callable[P, R]) -> Callable[P, tuple[R, Any]]:
    """The function that gives `(result, rows)`, where the rows tell how vmap ran each op.

    A row is a dict with the keys "op", "way", "calls" and "seconds". The slowest comes first.
    A read on the host that split a batch has the way "split", and the number of "groups".
    """
    return Transformed("report", func)


def check(
    func: Function,
    *args: Any,
    in_dims: Any = 0,
    argnums: Argnums | Literal["all"] | None = "all",
    tolerance: float | None = None,
) -> None:
    """Checks vmap of `func` against the loop, and its derivatives against finite differences.

    Raises an Error that names the first op that differs. `argnums` chooses what to differentiate
    by: every floating tensor, the arguments at those positions, or nothing.
    """
    bridge = Bridge()
    options = in_dims, isinstance(argnums, str) and argnums == "all", argnums, float(tolerance or 0)
    bridge.call("check", bridge.callback(func), args, *options)


def register_batching_rule(op: str, rule: Callable[[Any, Any, str], Any] | None) -> None:
    """Makes `rule(args, in_dims, randomness)` the rule of an op such as "mylib::scale".

    `args` has all of the schema's arguments, with the batch as dim 0 of each mapped tensor, and
    `in_dims` has 0 for those and None for the rest. Each result must have the batch as dim 0.
    None restores what the op had before.
    """

    def call(args: Any, in_dims: Any, randomness: int) -> Any:
        assert rule is not None
        result = rule(args, in_dims, RANDOMNESSES[randomness])
        return _as_tuples(result)

    Bridge().call("register_batching_rule", text("the op's name", op), rule and call)


def _as_tuples(result: Any) -> Any:
    return tuple(map(_as_tuples, result)) if isinstance(result, list | tuple) else result
