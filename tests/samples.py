"""Large inputs, and results for them that the plain loops of `reference` would be too slow to give."""

import numpy as np

from .graphs import offsets_of


def features(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def expected_of(name, src, index, size):
    """The float64 loop over groups, with whole rows at a time."""
    wide, order, indptr = src.astype(np.float64), np.argsort(index, kind="stable"), offsets_of(index, size)
    out, arg = np.zeros((size, *src.shape[1:])), np.full((size, *src.shape[1:]), len(src))
    for group in np.flatnonzero(np.diff(indptr)):
        members = order[indptr[group] : indptr[group + 1]]
        rows = wide[members]
        out[group] = {"logsumexp": np.logaddexp.reduce}.get(name, getattr(np, name, None))(rows, axis=0)
        if name == "max":
            arg[group] = members[rows.argmax(0)]
    return out, arg
