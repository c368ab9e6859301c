"""The contract as plain loops, in float64 or in Python's exact integers. It is the oracle of every test."""

import math

import numpy as np

from .libraries import BFLOAT16, E4M3, E5M2


def is_exact(dtype):
    return dtype.kind in "iub"


def widen(array):
    return array.astype(object if is_exact(array.dtype) else np.complex128 if array.dtype.kind == "c" else np.float64)


def result_type(dtype):
    return np.dtype(np.float32) if dtype in (E4M3, E5M2) else dtype


def narrow(values, dtype):
    """Integers wrap. Floats stay wide, to be compared within rounding."""
    if dtype.kind == "b":
        return values.astype(bool)
    if is_exact(dtype):
        return np.array([int(value) % 2**64 for value in values.flat], np.uint64).astype(dtype).reshape(values.shape)
    return values


def align(index, ndim, dim):
    return index.reshape(
        (1,) * dim * (index.ndim == 1) + index.shape + (1,) * (ndim - index.ndim - dim * (index.ndim == 1))
    )


def index_from_offsets(indptr, length):
    """-1 for a row in no group."""
    index = np.full((*indptr.shape[:-1], length), -1)
    for batch in np.ndindex(indptr.shape[:-1]):
        for group in range(indptr.shape[-1] - 1):
            index[batch][int(indptr[batch][group]) : int(indptr[batch][group + 1])] = group
    return index


def each_group(shape, index, dim, size):
    """Yields where each output is, and where its members are."""
    keys = np.broadcast_to(align(index, len(shape), dim), shape)
    for rest in np.ndindex(shape[:dim] + shape[dim + 1 :]):
        members = [[] for _ in range(size)]
        for position, key in enumerate(keys[(*rest[:dim], slice(None), *rest[dim:])].tolist()):
            if key >= 0:
                members[key].append(position)
        for group, positions in enumerate(members):
            yield (*rest[:dim], group, *rest[dim:]), positions, (*rest[:dim], positions, *rest[dim:])


def first_extreme(values, largest):
    best = 0
    for number, value in enumerate(values):
        if value != value:
            return number
        if value > values[best] if largest else value < values[best]:
            best = number
    return best


def logsumexp(values):
    peak = np.max(values)
    return peak + math.log(sum(math.exp(value - peak) for value in values)) if math.isfinite(peak) else peak


def quantile(values, q):
    if any(value != value for value in values):
        return math.nan
    values, position = sorted(values), q * (len(values) - 1)
    low, high, weight = values[math.floor(position)], values[math.ceil(position)], position % 1
    return low if low == high else low * (1 - weight) + high * weight


def reduce_values(name, values, start, exact, unbiased, q):
    count, joined = len(values), values if start is None else [start, *values]
    if name == "mul":
        return math.prod(joined)
    if name in ("sum", "mean"):
        total, divisor = sum(joined), max(count, 1) if name == "mean" else 1
        return total // divisor if exact else total / divisor
    if name in ("var", "std"):
        mean = sum(values) / max(count, 1)
        variance = ((start or 0) + sum((value - mean) * (value - mean) for value in values)) / max(count - unbiased, 1)
        return variance if name == "var" else np.sqrt(variance)
    if not joined:
        return 0
    return logsumexp(joined) if name == "logsumexp" else quantile(values, q)


@np.errstate(all="ignore")
def reduce(name, src, index, dim, size, start=None, unbiased=True, q=0.5):
    """The values and the args."""
    wide, length = widen(src), src.shape[dim]
    shape = (*src.shape[:dim], size, *src.shape[dim + 1 :])
    out, arg = np.zeros(shape, wide.dtype), np.full(shape, length)
    start = None if start is None else widen(start)
    for where, positions, members in each_group(src.shape, index, dim, size):
        values, first = list(wide[members]), None if start is None else start[where]
        if name not in ("min", "max"):
            out[where] = reduce_values(name, values, first, is_exact(src.dtype), unbiased, q)
            continue
        if first is not None:
            values, positions = [first, *values], [length, *positions]
        if values:
            best = first_extreme(values, name == "max")
            out[where], arg[where] = values[best], positions[best]
    return narrow(out, src.dtype), arg


@np.errstate(all="ignore")
def log_softmax(src, index, dim, size):
    wide, out = widen(src), np.full(src.shape, -np.inf)
    for _, positions, members in each_group(src.shape, index, dim, size):
        if positions and not (wide[members] == -np.inf).all():
            shifted = wide[members] - np.max(wide[members])
            out[members] = shifted - np.log(np.exp(shifted).sum())
    return out


def gather(src, index, dim, length):
    wide = widen(src)
    out = np.zeros((*src.shape[:dim], length, *src.shape[dim + 1 :]), wide.dtype)
    for where, _, members in each_group(out.shape, index, dim, src.shape[dim]):
        out[members] = wide[where]
    return narrow(out, src.dtype)


@np.errstate(all="ignore")
def propagate(x, edge_index, size, weight=None, name="sum"):
    messages = x[edge_index[0]]
    if weight is not None:
        messages = messages.astype(float) * weight.astype(float).reshape(weight.shape + (1,) * (x.ndim - weight.ndim))
    return reduce(name, messages, edge_index[1], 0, size)[0]


@np.errstate(all="ignore")
def edge_dot(x_source, x_target, edge_index):
    products = x_source.astype(float)[edge_index[0]] * x_target.astype(float)[edge_index[1]]
    return products.sum(-1) if products.ndim > 1 else products


def assert_matches(actual, expected, dtype, magnitude=1.0):
    """Within one rounding to the result's type, and the error of accumulating terms of this `magnitude`."""
    assert actual.dtype == dtype
    assert actual.shape == expected.shape
    if is_exact(dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    accumulation = 1e-13 if dtype in (np.float64, np.complex128) else 2e-6
    rounding = {BFLOAT16: 2.0**-8, np.dtype(np.float16): 2.0**-11}.get(dtype, 0)
    with np.errstate(over="ignore"):
        overflows = np.isinf(expected.astype(dtype))
        expected = np.where(overflows, widen(expected.astype(dtype)), expected)
    np.testing.assert_allclose(widen(actual), expected, rtol=rounding + 4 * accumulation, atol=accumulation * magnitude)
