import numpy as np
import pytest

import scatterops as so

from .cases import CASES, arrays_in, check_case


def is_expressible(case, library):
    return all(library.holds(array.dtype) for array in arrays_in(case)) and (
        library.is_mutable or "out" not in case.options
    )


def with_prepared_index(case):
    """The function, with its index made into a Groups or a Graph first; None where the case has no such index."""
    function = getattr(so, case.function)
    if case.function == "quantize":
        return None
    if case.function == "edge_dot":
        return lambda a, b, edges: function(a, b, so.Graph(edges, tuple(len(x) for x in case.arguments[:2])))
    src, index = case.arguments[:2]
    if case.function == "propagate":
        sizes = len(src), case.options.get("dim_size", len(src))
        return lambda x, edges, *rest, **options: function(x, so.Graph(edges, sizes), *rest, **options)
    if index.ndim != 1 or index.size == 1:
        return None
    if case.function.endswith("csr"):
        return lambda x, indptr, *rest, **options: function(x, so.Groups.from_indptr(indptr), *rest, **options)
    size = len(src) if "gather" in case.function else case.options.get("dim_size")
    size = len(case.options["out"]) if size is None and "out" in case.options else size
    return lambda x, keys, *rest, **options: function(x, so.Groups(keys, size), *rest, **options)


def check_all(library, functions):
    cases = [
        (case, function)
        for case, function in zip(CASES, functions, strict=True)
        if function and is_expressible(case, library)
    ]
    assert len(cases) > 40
    for case, function in cases:
        try:
            for _ in range(1 if library.is_cuda else 3):  # A call is planned when it repeats, and then replayed.
                check_case(case, function, library)
        except Exception as error:
            raise AssertionError(case.label) from error


def test_the_table(library):
    check_all(library, [getattr(so, case.function) for case in CASES])


def test_the_table_with_groups_and_graphs(library):
    check_all(library, [with_prepared_index(case) for case in CASES])


def test_the_table_covers_every_function():
    assert {case.function for case in CASES} == set(so.__all__) - {"Graph", "Groups", "from_sparse", "synchronize"}


@pytest.mark.parametrize("size", [np.int8(4), np.array(4), np.uint64(4)])
def test_dim_size_may_be_any_integer_scalar(size):
    assert so.scatter_sum(np.ones(2), np.array([0, 1]), dim_size=size).tolist() == [1, 1, 0, 0]
