"""Draws the types, values and layouts of a fuzzed call.

A case has a kind, which fixes its function, types and feature axes, and a seed for the rest. Each kind compiles new
kernels, so many cases share one.
"""

import numpy as np
from hypothesis import strategies as st

from . import reference
from .libraries import BFLOAT16, E4M3, E5M2

FLOATS = [np.dtype(kind) for kind in (np.float32, np.float64, BFLOAT16, np.float16, E4M3, E5M2)]
INTEGERS = [np.dtype(f"{sign}{size}") for sign in "iu" for size in (8, 4, 2, 1)]
REALS = FLOATS + INTEGERS + [np.dtype(bool)]
NUMBERS = [*REALS, np.dtype(np.complex64), np.dtype(np.complex128)]
SEEDS = st.integers(0, 2**63)


class Dice:
    def __init__(self, *seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def axes(self, most):
        lengths = [1, 1, 2, 2, 3, 3, 4, 8, 0] + [17, 32, 72] * (most == 1)
        return tuple(self.pick(lengths) for _ in range(self.rng.integers(most + 1)))


class Source(Dice):
    """Draws the arrays of one case. Hypothesis supplies only two numbers, which keeps a case to milliseconds."""

    def __init__(self, kind, seed, library):
        super().__init__(kind, seed, *library.name.encode())
        self.kind, self.library = Dice(kind), library
        self.index_type = self.kind.pick([np.int64] * 8 + [np.int32] * 4 + INTEGERS)

    def dtype(self, options):
        dtype = self.kind.pick(options)
        return dtype if self.library.holds(dtype) else options[0]

    def has_out(self):
        return self.kind.chance(0.3) and self.library.is_mutable

    def length(self):
        return self.pick([0, 1, 2, 3, 5, 8, 13, 17, 21, 40] * 3 + [300])

    def values(self, shape, dtype, near_one=False):
        if dtype.kind in "iu" and self.chance(0.3):
            return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        if reference.is_exact(dtype):
            return self.rng.integers(-3 * (dtype.kind == "i"), 4, shape).astype(dtype)
        # Eighths make ties, and products near one neither overflow nor vanish.
        values = (
            self.rng.choice([0, -1, 1, 1, 0.875, 1.125], shape) if near_one else self.rng.integers(-24, 25, shape) / 8
        )
        if not near_one and self.chance(0.5):
            values = self.rng.standard_normal(shape)
        if dtype.kind == "c":
            return (values + 1j * self.rng.standard_normal(shape)).astype(dtype)
        if self.chance(0.25):
            special = self.rng.choice([np.nan, np.inf, -np.inf, -np.inf, -0.0], shape)
            values = np.where(self.rng.random(shape) < self.pick([0.03, 0.6]), special, values)
        return np.asarray(values).astype(dtype)

    def keys(self, shape, size):
        keys = self.rng.integers(0, max(size, 1), shape)
        return np.where(self.rng.random(shape) < 0.7, size // 2, keys) if self.chance(0.2) else keys

    def hold(self, array):
        """The array in the library, transposed, sliced, reversed or offset as users hold them."""
        if self.chance(0.5) or not array.size:
            return self.library.make(array)
        order = self.rng.permutation(array.ndim) if self.chance(0.4) else np.arange(array.ndim)
        steps = [self.pick([1, 1, 1, 2, -1]) for _ in order]
        pads = [self.pick([0, 0, 1, 4]) for _ in order]
        base = np.zeros(
            [array.shape[axis] * abs(step) + pad for axis, step, pad in zip(order, steps, pads, strict=True)],
            array.dtype,
        )
        view = base[(*(slice(pad, None) for pad in pads), ...)][(*(slice(None, None, step) for step in steps), ...)]
        view = view.transpose(np.argsort(order))
        view[...] = array
        held = self.library.view(base, view)
        return self.library.make(array) if held is None else held

    def hold_index(self, index, largest, shape=None):
        index = index.astype(self.index_type if largest <= np.iinfo(self.index_type).max else np.int64)
        if shape is None or not index.size:
            return self.hold(index)
        held = self.library.view(index, np.broadcast_to(index, shape))
        return self.library.make(index) if held is None else held
