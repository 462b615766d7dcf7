"""Programs exported for any batch size, serialised and loaded again."""

import jax
import numpy as np
import pytest
from flax import nnx
from tied_reference import normal, table

import memconv
import memconv.nnx
from memconv.symmetry import P4, Circulant, Hashed, Indexed, Mirror, Toeplitz, Transpose


def assert_exports(fn, shape, *args):
    specs = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("b"), *shape), np.float32), *args
    loaded = jax.export.deserialize(jax.export.export(jax.jit(fn))(*specs).serialize(vjp_order=1))
    x = normal(0, (3, *shape))
    expected = jax.jit(fn)(x, *args)
    for batch in (1, 3):
        np.testing.assert_allclose(loaded.call(x[:batch], *args), expected[:batch], atol=1e-4)


@pytest.mark.parametrize(
    ("symmetry", "side"),
    [(Mirror((0, 1)), 5), (Transpose(), 5), (Circulant(), 128), (Toeplitz(), 5), (Hashed(7), 130)],
    ids=str,
)
def test_dense(symmetry, side):
    free = normal(1, symmetry.free_shape((side, side)))
    assert_exports(lambda x: memconv.symmetric_dense(x, free, symmetry, side), (2, side))


def test_a_table_as_an_argument():
    symmetry = table((3, 4))
    free = normal(1, symmetry.free_shape((3, 4)))
    assert_exports(lambda x, symmetry: memconv.symmetric_dense(x, free, symmetry, 4), (3,), symmetry)


def test_layers_and_pooling():
    rngs = nnx.Rngs(0)
    options = {"kernel_init": lambda key, shape, dtype: normal(2, shape), "rngs": rngs}
    model = nnx.Sequential(
        memconv.nnx.SymmetricConv(1, 8, (3, 3), symmetry=P4(lift=True), padding="CIRCULAR", **options),
        memconv.nnx.GroupBatchNorm(8, group_size=4, use_running_average=True, rngs=rngs),
        lambda x: memconv.mex_pool(x, (3, 3), beta=2.0, strides=2, padding="SAME", count_include_pad=False),
        lambda x: memconv.symmetry.group_pool(memconv.mex_pool(x, (2, 2), beta=-1.0), 4),
        memconv.nnx.SymmetricDense(2, 3, Indexed(lambda i: 1 - i, 2), **options),
    )
    assert_exports(lambda x: model(x), (5, 5, 1))
