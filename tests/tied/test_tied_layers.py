import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from tied_reference import EqualRows, normal, positions, table

import memconv.linen
import memconv.nnx
from memconv.nnx._fixed import Fixed
from memconv.symmetry import P4, P4M, Circulant, Hashed, Mirror, group_pool

KEY = jax.random.key(0)
RANDOM = jax.nn.initializers.normal(1.0)


def constants_of(fn, *args):
    return [np.shape(value) for value in jax.make_jaxpr(fn)(*args).consts if np.size(value) > 1]


def built(api, shape, x, **options):
    """A layer of either API as `apply(state, x)`, its state, and its parameters as a dict."""
    *window, channels, features = shape
    name, sizes = ("SymmetricConv", (features, window)) if window else ("SymmetricDense", (features,))
    if api == "linen":
        layer = getattr(memconv.linen, name)(*sizes, **options)
        variables = layer.init(KEY, x)
        return layer.apply, variables, variables["params"]
    graph, state = nnx.split(getattr(memconv.nnx, name)(channels, *sizes, **options, rngs=nnx.Rngs(0)))
    return lambda state, x: nnx.merge(graph, state)(x), state, nnx.to_pure_dict(nnx.filter_state(state, nnx.Param))


both_apis = pytest.mark.parametrize("api", ["nnx", "linen"])


@both_apis
@pytest.mark.parametrize(
    ("symmetry", "shape"),
    [
        (Mirror((0, 1)), (3, 4)),
        (table((3, 4)), (3, 4)),
        (EqualRows(), (3, 4)),
        (Hashed(30, 0), (3, 4)),
        (table((2, 3, 4)), (2, 3, 4)),
        (P4(lift=True), (3, 3, 3, 8)),
    ],
    ids=str,
)
def test_a_layer_equals_the_ordinary_one_with_the_expanded_weight(api, symmetry, shape):
    x = normal(0, (2, 5, 5, 3))
    apply, state, params = built(api, shape, x, symmetry=symmetry, bias_init=RANDOM)
    assert sorted(params) == ["bias", "free"]
    ordinary = linen.Conv(shape[-1], shape[:-2]) if shape[:-2] else linen.Dense(shape[-1])
    kernel = np.ravel(params["free"])[positions(symmetry, shape)]
    bias = np.repeat(params["bias"], 4 if isinstance(symmetry, P4) else 1)
    expected = ordinary.apply({"params": {"kernel": kernel, "bias": bias}}, x)
    np.testing.assert_allclose(jax.jit(apply)(state, x), expected, atol=1e-5)
    assert constants_of(apply, state, x) == []


@both_apis
@pytest.mark.parametrize(("shape", "free_shape"), [((3, 4), (2, 2)), ((3, 3, 3, 4), (3, 2, 3, 4))])
def test_defaults_and_types(api, shape, free_shape):
    x = np.ones((1, 4, 4, 3), np.uint8)
    apply, state, params = built(api, shape, x, use_bias=False, dtype=jnp.bfloat16)
    assert jax.tree.map(lambda p: (p.shape, p.dtype), params) == {"free": (free_shape, jnp.float32)}
    assert jax.eval_shape(apply, state, x).dtype == jnp.bfloat16


def test_dense_takes_every_argument_of_linear():
    assert set(inspect.signature(nnx.Linear.__init__).parameters) < set(
        inspect.signature(memconv.nnx.SymmetricDense.__init__).parameters
    )


@both_apis
def test_dense_refuses_another_product(api):
    with pytest.raises(ValueError, match="dot_general="):
        built(api, (3, 4), np.ones(3), dot_general=jnp.dot)


@both_apis
@pytest.mark.parametrize(("symmetry", "shape"), [(Mirror((0, 1)), (100, 60)), (Hashed(1500, 0), (5, 5, 4, 16))])
def test_initialised_with_the_full_fan_in(api, symmetry, shape):
    _, _, params = built(api, shape, np.ones((1, 1, shape[-2])), symmetry=symmetry)
    assert np.std(params["free"]) == pytest.approx(0.1, rel=0.06)


def test_a_huge_weight_is_not_drawn_in_full():
    drawn = []

    def init(key, shape, dtype):
        drawn.append(shape)
        return jnp.zeros(shape, dtype)

    nnx.eval_shape(lambda: memconv.nnx.SymmetricDense(2**20, 2**20, Circulant(), kernel_init=init, rngs=nnx.Rngs(0)))
    assert drawn == [(2**20, 64)]


def test_layers_share_one_table_and_train_without_it():
    symmetry = table((4, 4))

    def make():
        return nnx.Sequential(*(memconv.nnx.SymmetricDense(4, 4, symmetry, rngs=nnx.Rngs(seed)) for seed in range(3)))

    model = make()
    for candidate in (model, nnx.eval_shape(make)):
        assert [leaf.shape for leaf in jax.tree.leaves(nnx.state(candidate, nnx.Not(nnx.Param)))] == [(4, 4)]
    optimizer = nnx.Optimizer(model, optax.sgd(0.01, momentum=0.9), wrt=nnx.Param)
    assert (4, 4) not in [leaf.shape for leaf in jax.tree.leaves(nnx.state(optimizer))]

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: ((model(jnp.ones(4)) - 1) ** 2).sum())(model)
        optimizer.update(model, gradients)
        return loss

    assert step(model, optimizer) > step(model, optimizer)


def test_a_group_network_is_invariant():
    size, rngs = P4M.group_size, nnx.Rngs(0)
    model = nnx.Sequential(
        memconv.nnx.SymmetricConv(1, 2 * size, (3, 3), symmetry=P4M(lift=True), bias_init=RANDOM, rngs=rngs),
        memconv.nnx.GroupBatchNorm(2 * size, group_size=size, scale_init=RANDOM, bias_init=RANDOM, rngs=rngs),
        nnx.relu,
        memconv.nnx.SymmetricConv(2 * size, size, (3, 3), 2, symmetry=P4M(lift=False), bias_init=RANDOM, rngs=rngs),
        lambda x: group_pool(x, size).mean((1, 2)),
    )
    run, x = nnx.jit(lambda model, x: model(x)), normal(0, (2, 7, 7, 1))
    moved = np.rot90(x, 1, (1, 2))[:, :, ::-1]
    np.testing.assert_allclose(run(model, moved), run(model, x), atol=1e-5)


@both_apis
@pytest.mark.parametrize("masked", [False, True])
def test_group_batch_norm(api, masked):
    x = normal(0, (6, 8)) + np.arange(8, dtype=np.float32)
    mask = (np.arange(6) < 4)[:, None] if masked else None
    if api == "nnx":
        layer = memconv.nnx.GroupBatchNorm(8, group_size=4, momentum=0.0, rngs=nnx.Rngs(0))
        y, running = layer(x, mask=mask), layer.mean[...]
        layer.eval()
        later = layer(x[:1])
    else:
        layer = memconv.linen.GroupBatchNorm(group_size=4, momentum=0.0)
        variables = layer.init(KEY, x, False)
        y, stats = layer.apply(variables, x, False, mask=mask, mutable="batch_stats")
        running, later = stats["batch_stats"]["mean"], layer.apply(variables | stats, x[:1], True)
    seen = x[: 4 if masked else 6].reshape(-1, 2, 4).astype(float)
    mean, variance = seen.mean((0, 2)), seen.var((0, 2))
    expected = (x - mean.repeat(4)) / np.sqrt(variance.repeat(4) + 1e-5)
    for got, want in [(y, expected), (later, expected[:1]), (running, mean)]:
        np.testing.assert_allclose(got, want, atol=2e-5)


def test_errors():
    with pytest.raises(ValueError, match="num_features=6"):
        memconv.nnx.GroupBatchNorm(6, group_size=4, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="axis=1"):
        memconv.linen.GroupBatchNorm(False, axis=1, group_size=4).init(KEY, jnp.ones((2, 4, 4)))
    with pytest.raises(ValueError, match=r"in_features=4.*inputs.shape=\(3,\)"):
        memconv.nnx.SymmetricDense(4, 4, rngs=nnx.Rngs(0))(jnp.ones(3))
    with pytest.raises(ValueError, match="lift=True"):
        memconv.nnx.SymmetricConv(3, 4, (3, 3), symmetry=P4(lift=False), rngs=nnx.Rngs(0))
    with pytest.raises(TypeError, match="symmetry=None"):
        memconv.linen.SymmetricDense(4, symmetry=None).init(KEY, jnp.ones(3))


@both_apis
def test_weighted_sum_holds_its_fixed_tensor_as_state(api):
    m, x = normal(0, (4, 4)), normal(1, (2, 4, 4))

    def term(w, m, x):
        return jnp.sin(w * m * x)

    if api == "nnx":
        layer = memconv.nnx.WeightedSum(5, term, fixed=m, rngs=nnx.Rngs(0))
        graph, params, rest = nnx.split(layer, nnx.Param, ...)

        def apply(params, rest):
            return nnx.merge(graph, params, rest)(jnp.asarray(x))
    else:
        layer = memconv.linen.WeightedSum(5, term, fixed=m)
        params, rest = (layer.init(KEY, x)[collection] for collection in ("params", "constants"))

        def apply(params, rest):
            return layer.apply({"params": params, "constants": rest}, jnp.asarray(x))

    (w,) = jax.tree.leaves(params)
    assert len(set(w.tolist())) == 5
    np.testing.assert_allclose(apply(params, rest), np.sin(np.multiply.outer(w, m * x)).sum(0), atol=1e-5)
    assert m.shape not in constants_of(apply, params, rest)
    by_w, by_m = jax.tree.leaves(jax.jit(jax.grad(lambda *state: apply(*state).sum(), (0, 1)))(params, rest))
    assert by_w.all()
    assert not by_m.any()


def test_weighted_sums_share_a_tensor_only_if_asked():
    def count(fixed):
        layers = [memconv.nnx.WeightedSum(2, jnp.multiply, fixed=fixed, rngs=nnx.Rngs(0)) for _ in range(2)]
        return len(jax.tree.leaves(nnx.state(nnx.List(layers), Fixed)))

    m = jnp.ones(3)
    assert (count(m), count(nnx.Param(m)), count(Fixed(m))) == (2, 2, 1)
