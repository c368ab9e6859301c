"""Fits a pair potential to Morse forces. The code is written for torch_scatter, and runs on the stand-in unchanged.

pip install ./compat/torch-scatter
python examples/force_field.py
"""

import torch
from torch_scatter import scatter_sum

MOLECULES, ATOMS, STEPS = 32, 8, 80


class PairPotential(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.6, 2.8, 16))
        self.mlp = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.SiLU(), torch.nn.Linear(32, 1))

    def forward(self, distance):
        return self.mlp(torch.exp(-16 * (distance[:, None] - self.centres) ** 2)).squeeze(1)


def morse(distance):
    return (1 - torch.exp(1.5 * (1.2 - distance))) ** 2 - 1


def random_molecules():
    """Shaken cubes: each atom's position and molecule, and every pair of atoms within a molecule."""
    corners = 1.2 * torch.cartesian_prod(*[torch.arange(2.0)] * 3)
    positions = corners.repeat(MOLECULES, 1) + 0.1 * torch.randn(MOLECULES * ATOMS, 3)
    molecule = torch.arange(MOLECULES).repeat_interleave(ATOMS)
    pairs = (molecule[:, None] == molecule).fill_diagonal_(False).nonzero().T
    return positions, molecule, pairs


def forces(potential, positions, molecule, pairs):
    positions = positions.detach().requires_grad_()
    distance = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=1)
    atom_energy = scatter_sum(potential(distance) / 2, pairs[1], dim=0, dim_size=len(positions))
    energy = scatter_sum(atom_energy, molecule, dim=0)
    return -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]


def force_error(model, batch):
    return (forces(model, *batch) - forces(morse, *batch).detach()).square().mean()


def main():
    torch.manual_seed(0)
    model, held_out = PairPotential(), random_molecules()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    before = force_error(model, held_out).item()
    for _ in range(STEPS):
        optimiser.zero_grad()
        force_error(model, random_molecules()).backward()
        optimiser.step()
    after = force_error(model, held_out).item()
    print(f"mean squared force error on held-out molecules: {before:.4f} before training, {after:.4f} after")
    assert after < before / 20, "the model did not learn the forces"


if __name__ == "__main__":
    main()
