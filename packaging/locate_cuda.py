#!/usr/bin/env python3
"""Prints folders that may hold the CUDA headers of the libtorch in the given folder, best first."""

import os
import sys
from pathlib import Path

root = Path(sys.argv[1])
folders = [
    root.parent / "triton/backends/nvidia/include",  # a wheel's: only triton has the whole set
    *root.glob("targets/*/include"),  # conda's
    Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
]
print(*(folder for folder in folders if (folder / "cuda_runtime_api.h").is_file()), sep="\n")
