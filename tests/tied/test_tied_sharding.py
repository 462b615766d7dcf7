import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tied_reference import normal, table

from memconv import accumulate, symmetric_conv, symmetric_dense
from memconv.memory._targets import compile_for
from memconv.symmetry import P4, Circulant, Hashed, Indexed, Mirror, Toeplitz, Transpose, group_pool


def dense(symmetry, n=5):
    return lambda x, free: symmetric_dense(x, free, symmetry, n), (4, n), symmetry.free_shape((n, n))


CASES = {
    "Mirror": dense(Mirror((0, 1))),
    "Transpose": dense(Transpose()),
    "Circulant": dense(Circulant()),
    "FFT": dense(Toeplitz(), 130),
    "Hashed": dense(Hashed(7, 0), 131),
    "Indexed": dense(table((5, 5))),
    "function": dense(Indexed(lambda i, j: (i + j) % 3, 3)),
    "P4": (
        lambda x, free: group_pool(symmetric_conv(x, free, P4(False), (3, 3), 4, padding="CIRCULAR"), 4),
        (4, 2, 3, 3, 4),
        (3, 3, 4, 1),
    ),
    "wide P4": (lambda x, free: symmetric_conv(x, free, P4(False), (2, 2), 128), (4, 2, 2, 128), (2, 2, 128, 32)),
    "accumulate": (lambda x, w: accumulate(lambda w, x: jnp.sin(w * x), w, x), (4, 5), (3,)),
    "linear sum": (lambda x, w: accumulate(lambda w, x: w * x, w, x), (4, 5), (3,)),
    "sharded terms": (lambda x, w: accumulate(lambda x, w: jnp.sin(w * x), x.T, w[0]), (4, 5), (3,)),
}


def step(layer):
    def run(x, free):
        y, pullback = jax.vjp(layer, x, free)
        return y, *pullback(y)

    return jax.jit(run)


@pytest.mark.parametrize("name", CASES)
def test_a_sharded_batch_stays_sharded(name):
    layer, x_shape, free_shape = CASES[name]
    x, free = normal(0, x_shape), normal(1, free_shape)
    expected = step(layer)(x, free)

    for axis_type, manual in [(AxisType.Auto, False), (AxisType.Explicit, False), (AxisType.Explicit, True)]:
        mesh = jax.make_mesh((2,), ("batch",), (axis_type,))
        args = jax.device_put((x, free), (NamedSharding(mesh, P("batch")), NamedSharding(mesh, P())))
        fn = jax.shard_map(layer, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch")) if manual else layer
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            compiled = step(fn).lower(*args).compile()
        assert "all-gather" not in compiled.as_text(), (axis_type, manual)
        actual = compiled(*args)
        assert [array.addressable_shards[0].data.shape[0] for array in actual[:2]] == [2, 2]
        for got, want in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("name", ["Mirror", "FFT", "Hashed", "P4", "accumulate"])
def test_two_h100s_gather_nothing(name):
    layer, x_shape, free_shape = CASES[name]
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Auto,))
    x = jax.ShapeDtypeStruct(x_shape, jnp.float32, sharding=NamedSharding(mesh, P("batch")))
    free = jax.ShapeDtypeStruct(free_shape, jnp.float32, sharding=NamedSharding(mesh, P()))
    program = compile_for("h100", step(layer), x, free).as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program
