"""`Groups`, `Graph`, sparse matrices, and what users store."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import scatterops as so

from .libraries import require
from .processes import run_python

INDEX, X = np.array([2, 0, 2, 1]), np.array([1.0, 2.0, 4.0, 8.0])
EDGES = np.array([[0, 1, 3, 3], [2, 0, 2, 1]])


def prepared(library):
    index, indptr, edges = map(library.make, (INDEX, np.array([1, 1, 3]), EDGES))
    return (
        so.Groups(index, 4),
        so.Groups.from_indptr(indptr),
        so.Graph(edges, (4, 3)),
        so.Groups(library.make(INDEX[:0])),
    )


def check_prepared(library, objects):
    groups, offsets, graph, empty = objects
    x = library.make(X)
    assert library.read(so.scatter_sum(x, groups)).tolist() == [2, 8, 5, 0]
    assert library.read(so.segment_sum_csr(x, offsets)).tolist() == [0, 6]
    assert library.read(so.propagate(x, graph)).tolist() == [2, 8, 9]
    assert (groups.dim_size, offsets.dim_size, empty.dim_size, graph.num_nodes, graph.num_edges) == (4, 2, 0, (4, 3), 4)


def test_pickle_and_deepcopy(library):
    objects = prepared(library)
    for copied in (pickle.loads(pickle.dumps(objects)), copy.deepcopy(objects)):
        check_prepared(library, copied)
        assert library.read(copied[0].counts).tolist() == [1, 1, 2, 0]
        assert copied[0].device == copied[2].device == objects[0].device


def test_format_1_opens():
    check_prepared(require("numpy"), pickle.loads((Path(__file__).parent / "stored" / "format_1.pickle").read_bytes()))


@pytest.mark.parametrize("imports", ["scatterops, torch", "torch, scatterops"])
def test_a_default_torch_load_in_a_new_process(tmp_path, imports):
    torch = pytest.importorskip("torch")
    torch.save([prepared(require(name)) for name in ("numpy", "torch")], tmp_path / "saved.pt")
    run_python(f"""
        import {imports}
        for groups, offsets, graph, empty in torch.load({str(tmp_path / "saved.pt")!r}):
            assert groups.counts.tolist() == [1, 1, 2, 0] and graph.targets.counts.tolist() == [1, 1, 2]
    """)


def test_torch_load_maps_the_location(torch_device):
    import torch

    stream = io.BytesIO()
    torch.save(so.Groups(torch.tensor(INDEX, device=torch_device)), stream)
    assert torch.load(io.BytesIO(stream.getvalue()), map_location="meta").device.type == "meta"


def test_a_damaged_pickle_is_refused():
    state = so.Groups(INDEX).__getstate__()
    data = state["data"]
    flips = [{"data": data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]} for at in range(len(data))]
    for damage in [
        *flips,
        {"data": data[:-4]},
        {"sizes": [2]},
        {"kind": "indptr"},
        {"format": "int8"},
        {"data": None},
        {"library": "x"},
    ]:
        with pytest.raises(ValueError, match="damaged"):
            so.Groups.__new__(so.Groups).__setstate__(state | damage)
    with pytest.raises(ValueError, match="format 2"):
        so.Groups.__new__(so.Groups).__setstate__(state | {"version": 2})


def test_they_own_their_data():
    index, indptr, edges = INDEX.copy(), np.array([1, 1, 3]), EDGES.copy()
    objects = so.Groups(index, 4), so.Groups.from_indptr(indptr), so.Graph(edges, (4, 3)), so.Groups(index[:0])
    for array in (index, indptr, edges, objects[0].counts):
        array[...] = 10**9
    check_prepared(require("numpy"), objects)
    with pytest.raises(AttributeError):
        objects[0].dim_size = 1


def test_to_another_device_and_back(gpu):
    moved = [item.to("cuda") for item in prepared(require("numpy"))]
    check_prepared(gpu, moved)
    assert moved[0].device == moved[2].device == "cuda:0"
    check_prepared(require("numpy"), [item.to("cpu") for item in moved])


def test_the_ends_of_a_graph_are_groups(device):
    graph, x = so.Graph(device.make(EDGES), (4, 3)), device.make(X)
    assert device.read(so.scatter_sum(x, graph.targets)).tolist() == [2, 8, 5]
    assert device.read(so.gather(x, graph.sources)).tolist() == [1, 2, 8, 8]
    assert device.read(so.propagate(x[:3], graph.transpose())).tolist() == [4, 1, 0, 6]


DENSE = np.array([[0, 2, 0, -1], [0, 0, 0, 0], [3, 0, 5, 0]])


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_scipy_in_any_format(layout, container):
    graph, weight = so.from_sparse(getattr(scipy.sparse, f"{layout}_{container}")(DENSE))
    np.testing.assert_array_equal(so.propagate(X, graph, weight), DENSE @ X)


def test_duplicates_add_up_and_the_matrix_is_left_alone():
    matrix = scipy.sparse.csr_array((np.array([1.0, 2.0]), np.array([1, 1]), np.array([0, 2])), shape=(1, 4))
    graph, weight = so.from_sparse(matrix)
    assert so.propagate(X, graph, weight, "max").tolist() == [6]
    assert matrix.nnz == 2


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
def test_torch_sparse(torch_device, layout):
    import torch

    dense, x = torch.tensor(DENSE, dtype=torch.float64, device=torch_device), torch.tensor(X, device=torch_device)
    result = so.propagate(x, *so.from_sparse(dense.to_sparse(layout=getattr(torch, f"sparse_{layout}"))))
    assert result.tolist() == (DENSE @ X).tolist()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_gradient_reaches_a_torch_matrix_with_duplicates():
    torch = pytest.importorskip("torch")
    values = torch.ones(3, dtype=torch.float64, requires_grad=True)
    matrix = torch.sparse_coo_tensor([[0, 0, 1], [1, 1, 3]], values, (2, 4))
    so.propagate(torch.tensor(X), *so.from_sparse(matrix)).sum().backward()
    assert values.grad.tolist() == [2, 2, 8]


def test_cupy_sparse():
    library = require("cupy")
    import cupyx.scipy.sparse

    graph, weight = so.from_sparse(cupyx.scipy.sparse.csc_matrix(library.make(DENSE.astype(float))))
    assert library.read(so.propagate(library.make(X), graph, weight)).tolist() == (DENSE @ X).tolist()
