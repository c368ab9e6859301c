"""JAX under `jit`, `grad` and `vmap`. The eager calls are in the table."""

import numpy as np
import pytest

import scatterops as so

from . import reference
from .processes import run_python

jax = pytest.importorskip("jax")
jax.config.update("jax_enable_x64", True)

INDEX, INDPTR, EDGES = np.array([2, 0, 2, 4, 2, 0]), np.array([0, 2, 2, 6]), np.array([[0, 1, 5, 3], [2, 0, 2, 1]])
X = np.random.default_rng(0).standard_normal((6, 3))


def check_gradients(function, *inputs):
    from jax.test_util import check_grads

    check_grads(jax.jit(function), tuple(map(jax.numpy.asarray, inputs)), order=2, modes=["rev"], eps=1e-5)


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_jit_and_grad(reduce):
    traced = jax.jit(lambda x, index: so.scatter(x, index, 0, dim_size=5, reduce=reduce))(X, INDEX)
    np.testing.assert_allclose(traced, reference.reduce(reduce, X, INDEX, 0, 5)[0])
    groups, graph = so.Groups(jax.numpy.asarray(INDEX)), so.Graph(jax.numpy.asarray(EDGES), 6)

    def everything(x, weight):
        parts = [so.scatter(x, index, 0, reduce=reduce) for index in (INDEX, groups)]
        parts += [so.segment_csr(x, INDPTR, reduce=reduce), so.segment_coo(x, np.sort(INDEX), reduce=reduce)]
        return jax.numpy.concatenate([*parts, so.propagate(x, graph, weight, reduce), so.gather(x, INDEX, 0)]) ** 2

    check_gradients(everything, X, X[:4, 0])


def test_the_statistics_have_gradients_too():
    functions = so.scatter_softmax, so.scatter_logsumexp, so.scatter_std, so.scatter_median
    check_gradients(lambda x: jax.numpy.concatenate([function(x, INDEX, 0) for function in functions]), X)


def test_vmap():
    result = jax.vmap(lambda column: so.scatter_max(column, INDEX), in_axes=1, out_axes=1)(X)
    np.testing.assert_array_equal(result, reference.reduce("max", X, INDEX, 0, 5))


def test_a_traced_index_needs_dim_size():
    with pytest.raises(ValueError, match="pass dim_size"):
        jax.jit(lambda x, index: so.scatter(x, index, 0))(X, INDEX)


def test_a_jax_array_is_never_written():
    with pytest.raises(ValueError, match="read-only"):
        so.scatter(X, INDEX, 0, jax.numpy.zeros((5, 3)))


def test_without_64_bit_types_an_arg_is_int32():
    run_python("""
        import jax, jax.numpy as jnp, scatterops as so
        x, index = jnp.array([1.0, 3.0, 2.0], jnp.bfloat16), jnp.array([1, 1, 0])
        for function in (so.scatter_max, jax.jit(so.scatter_max, static_argnames="dim_size")):
            values, arg = function(x, index, dim_size=2)
            assert (values.tolist(), arg.tolist(), arg.dtype) == ([2, 3], [2, 1], jnp.int32)
        assert jax.grad(lambda x: so.scatter_mean(x, index).sum())(x).tolist() == [0.5, 0.5, 1]
    """)
