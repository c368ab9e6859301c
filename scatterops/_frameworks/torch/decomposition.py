"""The reductions as ATen operators, for TorchScript, ONNX and devices without our kernels.

It keeps to what TorchScript compiles and ONNX expresses, and makes no float64 of its own, which MPS lacks. torch
differentiates it, so `detach` and `where` are placed to give the kernels' gradients. See `aten_keys` for the keys.
The private functions work on `slots`: the groups, and a spare one for the rows in no group.
Results are in the type that they accumulate in, for the caller to round once.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .aten_keys import can_read_values, positions_along, resized


def widened(values: Tensor) -> Tensor:
    if values.is_complex() or values.dtype == torch.float64:
        return values
    return values.float() if values.is_floating_point() else values.long()


def with_spare_row(values: Tensor, dim: int) -> Tensor:
    return torch.cat([values, values.new_zeros(resized(list(values.shape), dim, 1))], dim)


def _per_edge(values: Tensor, keys: Tensor, dim: int) -> Tensor:
    return values.gather(dim, keys.expand(resized(list(values.shape), dim, keys.size(dim))))


def _sum(values: Tensor, keys: Tensor, dim: int, slots: int) -> Tensor:
    shape = list(values.shape)
    if can_read_values():
        # Long groups are dealt out to several partial sums, or float32 would stall.
        lanes = shape[dim] // (32 * slots + 1024)
        if lanes > 1:
            keys = (keys * lanes + positions_along(keys, dim) % lanes).expand_as(values)
            partial = values.new_zeros(resized(shape, dim, slots * lanes)).scatter_add(dim, keys, values)
            return partial.unflatten(dim, [slots, lanes]).sum(dim + 1)
    return values.new_zeros(resized(shape, dim, slots)).scatter_add(dim, keys.expand_as(values), values)


def _count(keys: Tensor, dim: int, slots: int) -> Tensor:
    return _sum(torch.ones_like(keys), keys, dim, slots)


def _combine(start: Tensor, values: Tensor, keys: Tensor, dim: int, how: str) -> Tensor:
    # Without the reshape, the older ONNX exporter takes the result for a flat one.
    return start.scatter_reduce(dim, keys.expand_as(values), values.detach(), how).reshape(start.shape)


def _peak(values: Tensor, keys: Tensor, dim: int, slots: int, largest: bool) -> Tensor:
    """A constant to autograd. Backends disagree about NaN, so no caller relies on the peak of a group with one."""
    shape = resized(list(values.shape), dim, slots)
    if values.is_floating_point():
        worst = values.new_full(shape, -math.inf if largest else math.inf)
    else:
        worst = values.new_full(shape, -0x7FFFFFFFFFFFFFFF - 1 if largest else 0x7FFFFFFFFFFFFFFF)
    return _combine(worst, values, keys, dim, "amax" if largest else "amin")


def _first_equal(values: Tensor, wanted: Tensor, keys: Tensor, dim: int) -> Tensor:
    """The position of each slot's first NaN, else of its first `wanted` value, else the length of the values."""
    length, positions = values.size(dim), positions_along(values, dim)
    ranks = torch.where(values == _per_edge(wanted, keys, dim), positions, torch.zeros_like(positions) + length)
    ranks = torch.where(values != values, positions - length, ranks)
    first = _combine(ranks.new_zeros(wanted.shape) + length, ranks, keys, dim, "amin")
    return torch.where(first < 0, first + length, first)


def extreme(
    src: Tensor, keys: Tensor, dim: int, size: int, largest: bool, start: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The values and their args."""
    values, length = widened(src), src.size(dim)
    # With its top bit flipped, a uint64 orders as an int64 does.
    flip = -0x7FFFFFFFFFFFFFFF - 1 if src.dtype == torch.uint64 else 0
    ordered = values + flip if flip != 0 else values
    arg = _first_equal(ordered, _peak(ordered, keys, dim, size + 1, largest), keys, dim).narrow(dim, 0, size)
    best = with_spare_row(values, dim).gather(dim, arg)
    if start is None:
        return best, arg
    holder = widened(start)
    fails = best + flip <= holder + flip if largest else best + flip >= holder + flip
    holds = fails | (holder != holder) | (arg == length)
    return torch.where(holds, holder, best), torch.where(holds, torch.zeros_like(arg) + length, arg)


def _divmod(values: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """The division is exact, because one of the ONNX exporters makes `floor_divide` truncate."""
    rest = values.remainder(divisor)
    return torch.floor_divide(values - rest, divisor), rest


def _halves(values: Tensor, is_unsigned: bool) -> tuple[Tensor, Tensor]:
    high, low = _divmod(values, values.new_full([1], 1 << 32))
    return high.remainder(1 << 32) if is_unsigned else high, low


def _integer_mean(values: Tensor, keys: Tensor, dim: int, slots: int, start: Tensor | None, unsigned: bool) -> Tensor:
    """Long division of a sum that is kept in two digits of 32 bits, so that it cannot wrap."""
    high, low = _halves(values, unsigned)
    high, low = _sum(high, keys, dim, slots), _sum(low, keys, dim, slots)
    if start is not None:
        start_high, start_low = _halves(start, unsigned)
        high, low = high + start_high, low + start_low
    carry, low = _halves(low, False)
    count = _count(keys, dim, slots).clamp(min=1)
    high, rest = _divmod(high + carry, count)
    return high * (1 << 32) + torch.floor_divide(rest * (1 << 32) + low, count)


def _plain_product(values: Tensor, keys: Tensor, dim: int, slots: int) -> Tensor:
    return _combine(values.new_ones(resized(list(values.shape), dim, slots)), values, keys, dim, "prod")


def _float_product(values: Tensor, keys: Tensor, dim: int, slots: int) -> Tensor:
    """torch's own has no forward mode, and no second derivative at two zeros."""
    is_zero = values == 0
    factors = values.masked_fill(is_zero | ~values.isfinite(), 1)
    # This is exactly 1, and carries every derivative with respect to the ordinary factors.
    unit = _sum((factors / factors.detach()).log(), keys, dim, slots).exp()
    nonzero = _plain_product(values.masked_fill(is_zero, 1), keys, dim, slots) * unit
    # One or two zeros stay differentiable factors. With more, the first two derivatives are 0.
    zeros, count = values.masked_fill(~is_zero, 0), _sum(is_zero.long(), keys, dim, slots)
    total = _sum(zeros, keys, dim, slots)
    pair = (total * total - _sum(zeros * zeros, keys, dim, slots)) / 2
    product = nonzero * torch.where(count == 1, total, pair).masked_fill(count > 2, 0).masked_fill(count == 0, 1)
    # Without its zeros a product may overflow, and then 0 times it is NaN.
    return torch.where(product != product, _plain_product(values, keys, dim, slots), product)


def _logsumexp(values: Tensor, keys: Tensor, dim: int, slots: int, start: Tensor | None) -> Tensor:
    is_empty, peak = _count(keys, dim, slots) == 0, _peak(values, keys, dim, slots, True)
    if start is not None:
        peak = torch.maximum(peak, start.detach())
    shift = peak.masked_fill(~peak.isfinite(), 0)
    total = _sum((values - _per_edge(shift, keys, dim)).exp(), keys, dim, slots)
    if start is not None:
        total = total + (start - shift).masked_fill(is_empty, 0).exp()
    result = (shift + total.masked_fill(total == 0, 1).log()).masked_fill(total == 0, -math.inf)
    return result.masked_fill(is_empty, 0) if start is None else torch.where(is_empty, start, result)


def _spread(values: Tensor, keys: Tensor, dim: int, slots: int, start: Tensor | None, name: str) -> Tensor:
    count = _count(keys, dim, slots)
    # Measured from one of the values, equal values have no deviation at all, and a large mean costs no digits.
    shifted = values - _per_edge(_peak(values, keys, dim, slots, True), keys, dim)
    deviations = shifted - _per_edge(_sum(shifted, keys, dim, slots) / count.clamp(min=1), keys, dim)
    squares = _sum(deviations * deviations, keys, dim, slots)
    if start is not None:
        squares = squares + start
    variance = squares / (count if name.startswith("biased") else count - 1).clamp(min=1)
    if name.endswith("var"):
        return variance
    return variance.masked_fill(variance == 0, 1).sqrt().masked_fill(variance == 0, 0)


def reduce(src: Tensor, keys: Tensor, dim: int, size: int, name: str, start: Tensor | None) -> Tensor:
    """`name` is that of a reducer of the kernels. `start` joins the reduction."""
    if name == "min" or name == "max":
        return extreme(src, keys, dim, size, name == "max", start)[0]
    values, slots = widened(src), size + 1
    is_integer = not (values.is_floating_point() or values.is_complex())
    if start is not None:
        start = with_spare_row(widened(start), dim)
    if name == "count":
        result = _count(keys, dim, slots).expand(resized(list(src.shape), dim, slots))
    elif name == "mean" and is_integer:
        result = _integer_mean(values, keys, dim, slots, start, src.dtype == torch.uint64)
    elif name == "sum" or name == "mean":
        result = _sum(values, keys, dim, slots)
        result = result if start is None else start + result
        result = result if name == "sum" else result / _count(keys, dim, slots).clamp(min=1)
    else:
        values = values.masked_fill(keys == size, 0)  # Or a NaN in no group would get a gradient of NaN.
        if name == "mul":
            result = (
                _plain_product(values, keys, dim, slots) if is_integer else _float_product(values, keys, dim, slots)
            )
            result = result if start is None else start * result
        elif name == "logsumexp":
            result = _logsumexp(values, keys, dim, slots, start)
        else:
            result = _spread(values, keys, dim, slots, start, name)
    return result.narrow(dim, 0, size).contiguous()


def gather(src: Tensor, keys: Tensor, dim: int) -> Tensor:
    """It widens too, since its gradient is a sum."""
    return _per_edge(with_spare_row(widened(src), dim), keys, dim)


def softmax(src: Tensor, keys: Tensor, dim: int, size: int, logarithmic: bool) -> Tensor:
    values = widened(src).masked_fill(keys == size, -math.inf)
    peak = _peak(values, keys, dim, size + 1, True)
    shifted = values - _per_edge(peak.masked_fill(peak == -math.inf, 0), keys, dim)
    powers = shifted.exp()
    total = _sum(powers, keys, dim, size + 1)
    total = total.masked_fill(total == 0, 1)  # a fully masked group
    return shifted - _per_edge(total.log(), keys, dim) if logarithmic else powers / _per_edge(total, keys, dim)


def stable_order(keys: Tensor, dim: int) -> Tensor:
    """ONNX has no stable sort, so the positions break the ties."""
    return (keys * keys.size(dim) + positions_along(keys, dim)).sort(dim)[1]


def _rank_and_weight(last: Tensor, q: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The whole part and the fraction of `q * last`."""
    if dtype == torch.float64:
        exact = q * last.double()
        return exact.long(), exact - exact.floor()
    unit = 1 << 30  # Fixed point, since float32 cannot count the rows of a long group.
    whole = math.floor(q * unit)
    scaled = last * whole + (last.float() * (q * unit - whole)).round().long()
    return torch.floor_divide(scaled, unit), scaled.remainder(unit).float() / unit


def quantile(src: Tensor, keys: Tensor, dim: int, size: int, q: float) -> list[Tensor]:
    """The values, the positions of their two neighbours, and the upper one's weight."""
    values = widened(src)
    ascending, order = values.detach().masked_fill(values != values, 0).sort(dim)
    grouped = ascending.gather(dim, stable_order(keys.expand_as(values).gather(dim, order), dim))
    grouped, padded = with_spare_row(grouped, dim), with_spare_row(values, dim)
    count = _count(keys, dim, size + 1)
    rank, weight = _rank_and_weight((count - 1).clamp(min=0), q, values.dtype)
    below = count.cumsum(dim) - count + rank
    lower = _first_equal(values, _per_edge(grouped, below, dim), keys, dim)
    upper = _first_equal(values, _per_edge(grouped, below + (weight > 0).long(), dim), keys, dim)
    low, high = padded.gather(dim, lower), padded.gather(dim, upper)
    result = torch.where(low == high, low, low * (1 - weight) + high * weight)
    return [part.narrow(dim, 0, size).contiguous() for part in [result, lower, upper, weight.expand_as(result)]]
