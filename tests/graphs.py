"""Indices of the shapes that real graphs have."""

import numpy as np


def power_law(edges, nodes):
    rng = np.random.default_rng(0)
    chances = 1 / rng.permutation(np.arange(1, nodes + 1))
    return rng.choice(nodes, edges, p=chances / chances.sum())


def hub(edges, nodes):
    rng = np.random.default_rng(0)
    return np.where(rng.random(edges) < 0.5, nodes // 3, rng.integers(0, nodes, edges))


def mostly_empty(edges, nodes):
    rng = np.random.default_rng(0)
    return rng.choice(rng.choice(nodes, nodes // 100), edges)


GRAPHS = {"power_law": power_law, "hub": hub, "mostly_empty": mostly_empty}


def with_sources(targets, nodes):
    """An edge_index, whose sources are uniform."""
    return np.stack([np.random.default_rng(1).integers(0, nodes, len(targets)), targets])


def offsets_of(index, size):
    return np.concatenate([[0], np.bincount(index, minlength=size).cumsum()])
