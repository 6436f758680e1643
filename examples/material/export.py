"""Exports a neural material law, from six strains to six stresses, into the current folder.

It also writes 10,000 strains for tangent.c and tangent.f90, and the tangents that they must give.
"""

import torch
from torch import nn


class Material(nn.Module):
    """Linear elasticity, with a learned correction. The weights here are random."""

    def __init__(self) -> None:
        super().__init__()
        self.elastic = nn.Linear(6, 6, bias=False)
        self.correction = nn.Sequential(
            nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 6)
        )

    def forward(self, strain: torch.Tensor) -> torch.Tensor:
        stress: torch.Tensor = self.elastic(strain) + self.correction(strain)
        return stress


torch.manual_seed(0)
law = Material().double().eval()
strains = torch.randn(10_000, 6, dtype=torch.float64)

torch.export.save(torch.export.export(law, (strains[:1],)), "material.pt2")

strains.numpy().tofile("strains.bin")
torch.func.vmap(torch.func.jacfwd(law))(strains).detach().numpy().tofile("expected.bin")
