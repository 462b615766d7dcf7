import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from tied_reference import EqualRows, normal, positions, table

import memconv
import memconv.linen
import memconv.nnx
from memconv import policies
from memconv.symmetry import P4M, Hashed, Mirror, Toeplitz, Transpose

X, FREE = normal(0, (4, 16)), normal(1, (8, 8)) / 4
every_policy = pytest.mark.parametrize("name", policies.POLICIES)


def block(x, free):
    for _ in range(2):
        x = jnp.sin(jnp.sin(memconv.symmetric_dense(x, free, Mirror((0, 1)), 16)))
    return x


def kept(fn, *args):
    """The bytes that the backward pass keeps on the device, beyond the arguments."""
    jaxpr = jax.make_jaxpr(lambda *args: jax.vjp(fn, *args)[1])(*args).jaxpr
    made = {out for step in jaxpr.eqns for out in step.outvars} & set(jaxpr.outvars)
    return sum(v.aval.size * v.aval.dtype.itemsize for v in made if "host" not in str(v.aval))


def gradient(fn, *args):
    return jax.tree.leaves(jax.jit(jax.grad(lambda *args: fn(*args).sum(), range(len(args))))(*args))


@pytest.mark.parametrize(
    ("name", "arrays"),
    [
        ("save_nothing", 0),
        ("offload_layer_outputs", 0),
        ("save_layer_outputs", 2),
        ("save_all_but_expanded_weights", 5),
    ],
)
def test_bytes_kept_and_gradients(name, arrays):
    wrapped = jax.checkpoint(block, policy=policies.named(name))
    assert kept(block, X, FREE) == 5 * X.nbytes
    assert kept(wrapped, X, FREE) == arrays * X.nbytes
    for got, want in zip(gradient(wrapped, X, FREE), gradient(block, X, FREE), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_ordinary_products_count_as_layers():
    wrapped = jax.checkpoint(lambda x, w: jnp.sin(jnp.sin(x @ w)), policy=policies.save_layer_outputs)
    assert kept(wrapped, X, normal(1, (16, 16))) == X.nbytes


@pytest.mark.parametrize(
    "symmetry", [Mirror((2, 3)), Transpose(), Toeplitz(), P4M(False), Hashed(9), table((1, 1, 16, 16))], ids=str
)
@pytest.mark.parametrize("by_hand", [False, True])
def test_an_expanded_weight_is_dropped_and_the_rest_kept(symmetry, by_hand):
    shape = (1, 1, 16, 16)
    free, index = normal(1, symmetry.free_shape(shape)), jnp.asarray(positions(symmetry, shape))

    def layer(x, free):
        weight = free.ravel()[index] if by_hand else symmetry.expand(free, shape)
        return jnp.sin(x @ weight.reshape(16, 16).T)

    wrapped = jax.checkpoint(layer, policy=policies.save_all_but_expanded_weights)
    assert kept(layer, X, free) >= X.nbytes + 4 * 16 * 16
    assert kept(wrapped, X, free) == X.nbytes
    for got, want in zip(gradient(wrapped, X, free), gradient(layer, X, free), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize(
    "policy", [policies.save_all_but_expanded_weights, jax.checkpoint_policies.everything_saveable]
)
@pytest.mark.parametrize("symmetry", [Transpose(), Hashed(9), EqualRows()], ids=str)
def test_no_policy_makes_a_layer_keep_its_weight(symmetry, policy):
    layer = jax.checkpoint(lambda x, free: memconv.symmetric_dense(x, free, symmetry, 16), policy=policy)
    assert kept(layer, X.astype(jnp.bfloat16), jnp.ones(symmetry.free_shape((16, 16)), jnp.bfloat16)) == 0


def test_the_plan_of_an_h100():
    x = jax.ShapeDtypeStruct((2**18, 16), jnp.float32)

    def plan(block):
        def loss(x, free):
            return jax.lax.scan(lambda x, _: (block(x, free), None), x, length=12)[0].sum()

        return memconv.memory_report(jax.value_and_grad(loss, 1), x, FREE, target="h100")

    names = "save_layer_outputs", "save_nothing", "offload_layer_outputs"
    outputs, nothing, offloaded = (plan(jax.checkpoint(block, policy=policies.named(name))) for name in names)
    assert outputs.temp_bytes < 0.65 * plan(block).temp_bytes
    assert max(nothing.temp_bytes, offloaded.temp_bytes) < 0.5 * outputs.temp_bytes
    assert offloaded.host_temp_bytes == 24 * 4 * x.size


def test_dropping_expanded_weights_lowers_the_plan_of_an_h100():
    def layer(x, free):
        return jnp.tanh(x @ Mirror((0, 1)).expand(free, (2048, 2048))), None

    def full_weights(layer):
        step = jax.value_and_grad(lambda frees, x: jax.lax.scan(layer, x, frees)[0].sum())
        args = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(12, 1024, 1024), (32, 2048)])
        return memconv.memory_report(step, *args, target="h100").temp_bytes / (4 * 2048**2)

    assert full_weights(layer) > 12
    assert full_weights(jax.checkpoint(layer, policy=policies.save_all_but_expanded_weights)) < 3


@every_policy
def test_nnx_remat(name):
    layer = memconv.nnx.SymmetricDense(16, 16, table((16, 16)), rngs=nnx.Rngs(0))

    def loss(layer):
        return jnp.sin(layer(X)).sum()

    got, want = (nnx.jit(nnx.grad(fn))(layer) for fn in (nnx.remat(loss, policy=policies.named(name)), loss))
    np.testing.assert_allclose(got["free"][...], want["free"][...], atol=1e-4)


@every_policy
def test_linen_remat(name):
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jnp.sin(memconv.linen.SymmetricDense(16)(x))

    variables = Block().init(jax.random.key(0), X)
    wrapped = linen.remat(Block, policy=policies.named(name))()
    for got, want in zip(gradient(wrapped.apply, variables, X), gradient(Block().apply, variables, X), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"save_nothing.*name='all'"):
        policies.named("all")
