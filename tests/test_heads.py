"""Several heads in one vector on the CPU. Each must get the bits that it gets alone."""

import numpy as np
import pytest

import scatterops as so
from scatterops._kernels.cpu import tiling

from .graphs import GRAPHS, with_sources
from .libraries import BFLOAT16, E4M3
from .specialisations import stop_replaying

EDGES, NODES = 50, 9  # Under one chunk, whose length would differ between a head and a row.
SHAPES = [(2, 2), (3, 2), (3, 5), (8, 4), (8, 7), (8, 8), (5, 12), (11, 8), (17, 3), (32, 2), (3, 40), (19, 16)]

pytestmark = pytest.mark.usefixtures("without_tables")


def numbers(shape, dtype):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture
def ends():
    return with_sources(GRAPHS["power_law"](EDGES, NODES), NODES)


def assert_same_bits(together, alone):
    expected = np.stack(alone, axis=1)
    assert (together.shape, together.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("dtype", [np.float32, BFLOAT16])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_head_has_its_own_weight(ends, shape, dtype):
    x, weight = numbers((NODES, *shape), dtype), numbers((EDGES, shape[0]), dtype)
    alone = [so.propagate(x[:, head], ends, weight[:, head]) for head in range(shape[0])]
    assert_same_bits(so.propagate(x, ends, weight), alone)


@pytest.mark.parametrize("register_bytes", [16, 64])
@pytest.mark.parametrize(("shape", "dtype"), [((5, 7), np.float32), ((8, 8), BFLOAT16), ((23, 7), BFLOAT16)])
def test_other_registers_give_the_same_bits(monkeypatch, ends, shape, dtype, register_bytes):
    x, weight = numbers((NODES, *shape), dtype), numbers((EDGES, shape[0]), dtype)
    alone = [so.propagate(x[:, head], ends, weight[:, head]) for head in range(shape[0])]
    stop_replaying(monkeypatch)
    monkeypatch.setattr(tiling, "vector_bytes", lambda: register_bytes)
    assert_same_bits(so.propagate(x, ends, weight), alone)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "reduce"),
    [
        (BFLOAT16, np.float32, "max"),
        (np.float16, np.float16, "mean"),
        (np.float64, np.float32, "min"),
        (E4M3, BFLOAT16, "sum"),
        (np.int32, np.int8, "sum"),
    ],
)
def test_weights_of_other_types_spread_over_their_heads(ends, dtype, weight_dtype, reduce):
    x, weight = (9 * numbers((NODES, 7, 3), float)).astype(dtype), (9 * numbers((EDGES, 7), float)).astype(weight_dtype)
    alone = [so.propagate(x[:, head], ends, weight[:, head], reduce) for head in range(7)]
    assert_same_bits(so.propagate(x, ends, weight, reduce), alone)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BFLOAT16])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_head_has_its_own_dot_product(ends, shape, dtype):
    x, y = numbers((2 * NODES, *shape), dtype).reshape(2, NODES, *shape)
    x[3, 1, -1] = np.inf  # It must stay in its head.
    alone = [so.edge_dot(x[:, head], y[:, head], ends) for head in range(shape[0])]
    assert_same_bits(so.edge_dot(x, y, ends), alone)
