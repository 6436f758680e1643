"""Checks that this torch is the one that the extension was built for, before that is loaded."""

import json
import warnings
from pathlib import Path

import torch


def _minor(version: str) -> list[str]:
    return version.split(".")[:2]


def _check() -> None:
    built = json.loads(Path(__file__).with_name("libtorch.json").read_text())
    if _minor(torch.__version__) != _minor(built["version"]):
        raise ImportError(
            f"this Batchlift was built for torch {built['version']}, but torch {torch.__version__} "
            f"is installed ({Path(torch.__file__).parent}). Build it again: "
            "pip install --force-reinstall --no-cache-dir <Batchlift's folder or URL>"
        )
    if not built["tried"]:
        warnings.warn(
            f"Batchlift is untried with torch {built['version']}: it passed a short self-check, "
            f"but the newest that it was tested with is {built['newest_tried']}",
            stacklevel=1,
        )


_check()
