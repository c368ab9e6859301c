"""One table of calls and their results, for every library, device and backend."""
# ruff: noqa: E501

from typing import Any, NamedTuple

import numpy as np

from . import reference
from .libraries import BFLOAT16, E4M3

inf, nan = np.inf, np.nan


class Case(NamedTuple):
    label: str
    function: str
    arguments: tuple
    options: dict
    expected: Any  # an array, or a pair of them


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def case(label, function, *arguments, gives, **options):
    return Case(f"{function}: {label}", function, arguments, options, gives)


X, INDEX, SORTED, INDPTR = (
    f32([1, 3, 2, 4, 5, 6]),
    i64([0, 1, 0, 1, 1, 3]),
    i64([0, 0, 1, 1, 1, 3]),
    i64([0, 2, 5, 5, 6]),
)
ROWS = f32([[1, 2], [5, 6], [3, 4], [7, 8], [9, 10], [11, 12]])
TWO_X, TWO_INDEX = f32([[1, 5, 3], [2, 4, 6]]), i64([[0, 1, 0], [2, 2, 0]])
PAIRS, EDGES = i64([0, 0, 1, 1, 2, 2]), i64([[0, 1, 2, 2], [1, 1, 0, 1]])
NODES, HEADS = f32([[1, 2], [3, 4], [5, -6]]), f32([[[1, 2], [3, 4]], [[5, 6], [7, 8]], [[0, 1], [1, 0]]])
HALF = np.log(0.5)

CASES = [
    case("1-D", "scatter_sum", X, INDEX, gives=f32([3, 12, 0, 6])),
    case("1-D", "scatter_add", X, INDEX, dim_size=5, gives=f32([3, 12, 0, 6, 0])),
    case("1-D", "scatter_mul", X, INDEX, gives=f32([2, 60, 1, 6])),
    case("1-D", "scatter_mean", X, INDEX, gives=f32([1.5, 4, 0, 6])),
    case("1-D", "scatter_min", X, INDEX, gives=(f32([1, 3, 0, 6]), i64([0, 1, 6, 5]))),
    case("1-D", "scatter_max", X, INDEX, gives=(f32([2, 5, 0, 6]), i64([2, 4, 6, 5]))),
    case("values alone", "scatter", X, INDEX, reduce="max", gives=f32([2, 5, 0, 6])),
    case("rows", "scatter_sum", ROWS, INDEX, 0, gives=f32([[4, 6], [21, 24], [0, 0], [11, 12]])),
    case("along the last axis", "scatter_sum", TWO_X, i64([1, 0, 1]), gives=f32([[5, 4], [4, 8]])),
    case("an index for each row", "scatter_mean", TWO_X, TWO_INDEX, gives=f32([[2, 5, 0], [6, 0, 3]])),
    case("an index for each row", "scatter_max", TWO_X, TWO_INDEX, gives=(f32([[3, 5, 0], [6, 0, 4]]), i64([[2, 1, 3], [2, 3, 1]]))),
    case("an index for each column", "scatter_min", TWO_X, i64([[0, 1, 0], [0, 1, 1]]), 0, gives=(f32([[1, 0, 3], [0, 4, 6]]), i64([[0, 2, 0], [2, 1, 1]]))),
    case("size 1 expands", "scatter_sum", TWO_X, i64([[1], [0]]), gives=f32([[0, 9], [12, 0]])),
    case("one entry expands", "scatter_sum", X, i64([1]), gives=f32([0, 21])),
    case("no edges", "scatter_max", f32([]), i64([]), dim_size=2, gives=(f32([0, 0]), i64([0, 0]))),
    case("no edges or groups", "scatter_sum", np.zeros((0, 2), np.float32), i64([]), 0, gives=np.zeros((0, 2), np.float32)),
    case("no features", "scatter_mean", np.zeros((6, 0), np.float32), INDEX, 0, gives=np.zeros((4, 0), np.float32)),
    case("out joins", "scatter_sum", X, INDEX, out=f32([1, 1, 1, 1, 1]), gives=f32([4, 13, 1, 7, 1])),
    case("out joins", "scatter_mean", X, INDEX, out=f32([1, 3, 7, 1]), gives=f32([2, 5, 7, 7])),
    case("out joins", "scatter_mul", X, INDEX, out=f32([2, 2, 2, 2]), gives=f32([4, 120, 2, 12])),
    case("out wins ties", "scatter_max", X, INDEX, out=f32([2, 0, -1, 9]), gives=(f32([2, 5, -1, 9]), i64([6, 4, 6, 6]))),
    case("NaN wins", "scatter_max", f32([1, nan, nan, nan, inf, 2]), PAIRS, gives=(f32([nan, nan, inf]), i64([1, 2, 4]))),
    case("NaN wins", "scatter", f32([nan, 1, 1, nan, -inf, 2]), PAIRS, reduce="min", gives=f32([nan, nan, -inf])),
    case("first of equals", "scatter_max", f32([-inf, -inf, -0.0, 0, 2, 2]), PAIRS, gives=(f32([-inf, 0, 2]), i64([0, 2, 4]))),
    case("integer extremes", "scatter_min", i64([2**63 - 1, -(2**63)]), i64([0, 1]), gives=(i64([2**63 - 1, -(2**63)]), i64([0, 1]))),
    case("wraps", "scatter_sum", np.int8([100, 100]), i64([0, 0]), gives=np.int8([-56])),
    case("floors the unwrapped sum", "scatter_mean", np.int8([100, 101, -3, 0, -128, -127]), PAIRS, gives=np.int8([100, -2, -128])),
    case("beyond 64 bits", "scatter_mean", i64([2**63 - 1, 2**63 - 2, -(2**63), 1 - 2**63]), PAIRS[:4], gives=i64([2**63 - 2, -(2**63)])),
    case("bool is OR", "scatter_sum", np.bool_([1, 1, 0, 1, 0, 0]), PAIRS, gives=np.bool_([1, 1, 0])),
    case("complex", "scatter_mean", np.complex64([1 + 2j, 3 - 4j]), i64([1, 1]), gives=np.complex64([0, 2 - 1j])),
    case("bfloat16 passes 256", "scatter_sum", np.ones(512, BFLOAT16), np.zeros(512, np.int32), gives=np.array([512], BFLOAT16)),
    case("float16 does not overflow", "scatter_mean", np.float16([60000, 60000]), np.uint8([0, 0]), gives=np.float16([60000])),
    case("FP8 gives float32", "scatter_sum", f32([448, 448]).astype(E4M3), i64([0, 0]), gives=f32([896])),
    case("1-D", "segment_sum_coo", X, SORTED, gives=f32([4, 11, 0, 6])),
    case("1-D", "segment_add_coo", X, SORTED, dim_size=5, gives=f32([4, 11, 0, 6, 0])),
    case("out joins", "segment_mean_coo", X, SORTED, out=f32([2, 1, 5, 0]), gives=f32([3, 4, 5, 6])),
    case("1-D", "segment_min_coo", X, SORTED, gives=(f32([1, 2, 0, 6]), i64([0, 2, 6, 5]))),
    case("batched", "segment_max_coo", TWO_X, i64([[0, 0, 1], [0, 1, 1]]), gives=(f32([[5, 3], [2, 6]]), i64([[1, 2], [0, 2]]))),
    case("size 1 expands", "segment_coo", TWO_X, i64([[0, 0, 1]]), reduce="mul", gives=f32([[5, 3], [8, 6]])),
    case("rows", "segment_sum_csr", ROWS, INDPTR, gives=f32([[6, 8], [19, 22], [0, 0], [11, 12]])),
    case("out is overwritten", "segment_add_csr", X, INDPTR, out=f32([9, 9, 9, 9]), gives=f32([4, 11, 0, 6])),
    case("rows outside", "segment_mean_csr", f32([nan, 1, 2, nan]), i64([1, 3, 3]), gives=f32([1.5, 0])),
    case("1-D", "segment_min_csr", X, INDPTR, gives=(f32([1, 2, 0, 6]), i64([0, 2, 6, 5]))),
    case("batched", "segment_max_csr", TWO_X, i64([[0, 1, 2], [1, 1, 3]]), gives=(f32([[1, 5], [0, 6]]), i64([[0, 1], [3, 2]]))),
    case("size 1 expands", "segment_csr", TWO_X, i64([[0, 2, 3]]), reduce="mul", gives=f32([[5, 3], [8, 6]])),
    case("empty indptr", "segment_csr", X, i64([]), gives=f32([])),
    case("one offset", "segment_csr", X, i64([2]), gives=f32([])),
    case("rows", "gather", NODES, i64([2, 0]), 0, gives=f32([[5, -6], [1, 2]])),
    case("an index for each row", "gather", TWO_X, i64([[2, 2], [0, 1]]), gives=f32([[3, 3], [2, 4]])),
    case("any order", "gather_coo", X, i64([3, 0, 3]), out=f32([0, 0, 0]), gives=f32([4, 1, 4])),
    case("0 before the first offset", "gather_csr", f32([7, 8, 9]), i64([1, 3, 3, 4]), gives=f32([0, 7, 7, 9])),
    case("batched", "gather_csr", f32([[1, 2], [3, 4]]), i64([[0, 1, 3], [1, 2, 2]]), gives=f32([[1, 2, 2], [0, 3, 0]])),
    case("large values", "scatter_softmax", f32([1e30, 1e30, -inf, 5, 0, 0]), PAIRS, gives=f32([0.5, 0.5, 0, 1, 0.5, 0.5])),
    case("masked and NaN", "scatter_softmax", f32([-inf, -inf, nan, 5, 0, 0]), PAIRS, gives=f32([0, 0, nan, nan, 0.5, 0.5])),
    case("masked", "scatter_log_softmax", f32([-inf, -inf, -inf, 5, 9, 9]), PAIRS, gives=f32([-inf, -inf, -inf, 0, HALF, HALF])),
    case("infinities", "scatter_logsumexp", f32([-inf, -inf, inf, inf, inf, nan]), PAIRS, dim_size=4, gives=f32([-inf, inf, nan, 0])),
    case("out is an element", "scatter_logsumexp", f32([0, 5]), i64([0, 2]), out=f32([0, 7, -inf]), gives=f32([-HALF, 7, 5])),
    case("a large mean", "scatter_var", f32([1e7, 1e7 + 1, 1e7 + 2, 5]), i64([0, 0, 0, 2]), gives=f32([1, 0, 0])),
    case("biased", "scatter_std", f32([1, 5, 0.1, 0.1, 2, nan]), PAIRS, unbiased=False, gives=f32([2, 0, nan])),
    case("out adds to the squares", "scatter_std", f32([1, 5]), i64([0, 0]), out=f32([1, 4]), gives=f32([3, 2])),
    case("even and odd", "scatter_median", X, INDEX, gives=f32([1.5, 4, 0, 6])),
    case("interpolates", "scatter_quantile", X, INDEX, 0.75, gives=f32([1.75, 4.5, 0, 6])),
    case("NaN and infinities", "scatter_quantile", f32([1, nan, 3, inf, -inf, -inf]), PAIRS, 0.0, gives=f32([nan, 3, -inf])),
    case("sum", "propagate", NODES, EDGES, gives=f32([[5, -6], [9, 0], [0, 0]])),
    case("weights", "propagate", NODES, EDGES, f32([1, 2, 3, 1]), "mean", dim_size=2, gives=f32([[15, -18], [4, 4 / 3]])),
    case("max", "propagate", NODES, EDGES, f32([1, 2, -1, 1]), "max", gives=f32([[-5, 6], [6, 8], [0, 0]])),
    case("heads", "propagate", HEADS, EDGES[:, :2], f32([[1, 0], [2, 1]]), dim_size=2, gives=f32([[[0, 0], [0, 0]], [[11, 14], [7, 8]]])),
    case("whole weights", "propagate", NODES, EDGES[:, :2], f32([[1, 0], [2, 1]]), gives=f32([[0, 0], [7, 4], [0, 0]])),
    case("promotes", "propagate", NODES.astype(BFLOAT16), EDGES[:, :1], f32([1.001]), dim_size=2, gives=f32([[0, 0], [1.001, 2.002]])),
    case("integer weights", "propagate", NODES, EDGES[:, :1], i64([3]), dim_size=2, gives=f32([[0, 0], [3, 6]])),
    case("a scale for each row", "propagate", NODES.astype(E4M3), EDGES, scale=f32([0.3, 1, 2]), gives=f32([[10, -12], [13.3, -7.4], [0, 0]])),
    case("one scale", "propagate", NODES.astype(E4M3), EDGES, reduce="min", scale=-0.1, gives=f32([[-0.5, 0.6], [-0.5, -0.4], [0, 0]])),
    case("rows", "edge_dot", NODES, NODES, EDGES, gives=f32([11, 25, -7, -9])),
    case("heads", "edge_dot", HEADS, HEADS[:2].astype(np.float16), EDGES[:, 1:3], gives=f32([[61, 113], [2, 3]])),
    case("saturates", "quantize", f32([896, -inf, nan, 3]), "float8_e4m3fn", gives=(f32([448, -448, nan, 1.5]).astype(E4M3), f32(2))),
    case("per row", "quantize", f32([[0, 0], [7, -3.5]]), "float8_e4m3fn", per_row=True, gives=(f32([[0, 0], [448, -224]]).astype(E4M3), f32([1, 1 / 64]))),
]  # fmt: skip


def arrays_in(case):
    expected = case.expected if isinstance(case.expected, tuple) else (case.expected,)
    return [value for value in (*case.arguments, *case.options.values(), *expected) if isinstance(value, np.ndarray)]


def check_case(case, function, library):
    """Calls `function` on the case's arrays in `library`, and compares."""

    def convert(value):
        return library.make(value) if isinstance(value, np.ndarray) else value

    options = {name: convert(value) for name, value in case.options.items()}
    results, expected = function(*map(convert, case.arguments), **options), case.expected
    results, expected = (results, expected) if isinstance(expected, tuple) else ((results,), (expected,))
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert number or result is options.get("out", result)
        wide = wanted if reference.is_exact(wanted.dtype) else reference.widen(wanted)
        reference.assert_matches(library.read(result), wide, wanted.dtype, magnitude=0.1)
