"""Export to ONNX."""

import os
from collections.abc import Sequence
from typing import Any

from ._bridge import Bridge
from ._settings import integer, text
from ._surroundings import Watched
from ._transforms import Function


def export_onnx(
    path: str | os.PathLike[str],
    func: Function,
    args: tuple[Any, ...],
    *,
    opset: int = 18,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Saves what `func` does to `args` as an ONNX model for tensors of those shapes and dtypes.

    `input_names` has a name for each argument, and `output_names` one for each item of a tuple
    result, or one for all of it. A tensor within a tree adds its keys: "input0.dense.weight".
    Raises an Error that lists each op without a translation at this opset, and leaves no file.
    """
    if not callable(func):
        raise TypeError(f"export_onnx takes a function, not {type(func).__name__}")
    bridge = Bridge()
    names = [
        tuple(given) if isinstance(given, list) else given for given in (input_names, output_names)
    ]
    path, opset = text("the path", os.fsdecode(path)), integer("opset", opset)
    bridge.call("export_onnx", path, bridge.callback(Watched(func)), args, opset, *names)
