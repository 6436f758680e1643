"""Times compile's product kernel beside the BLAS, on float32 matrices of a range of shapes."""

import functools

import batchlift
import torch
from groups import ratio

# (rows, terms, columns)
SHAPES = [
    (32, 32, 32),
    (128, 784, 256),
    (2048, 192, 192),
    (2048, 192, 768),
    (1024, 384, 1024),
    (1024, 384, 16000),
    (384, 1024, 384),
    (16, 4096, 512),
    (4096, 16, 512),
    (700, 700, 700),
]


def main() -> None:
    print("| Rows x terms x columns | The BLAS over the kernel | With the second transposed |")
    for rows, terms, columns in SHAPES:
        left, right = torch.randn(rows, terms), torch.randn(terms, columns)
        ratios = []
        for second in right, right.T.contiguous().T:
            blas, kernel = (
                functools.partial(batchlift.compile(torch.mm), left, second) for _ in "ab"
            )
            batchlift.set_use_blas(True)
            blas()
            batchlift.set_use_blas(False)
            kernel()
            torch.testing.assert_close(kernel(), blas(), rtol=1e-3, atol=1e-3)
            ratios.append(ratio(blas, kernel))
        print(f"| {rows} x {terms} x {columns} | {ratios[0]:.2f} | {ratios[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
