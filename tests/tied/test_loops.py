import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from tied_reference import normal

import memconv
import memconv.linen
import memconv.nnx
from memconv import accumulate
from memconv._linearity import is_linear


def test_pytrees_against_float64():
    a, b, x, scale = normal(0, (6, 3)), normal(1, (6,)), normal(2, (3,)), np.float32(0.5)

    def total(xs, x, scale):
        def term(entry, x, kind):
            assert kind == "static"
            return {"wave": scale * jnp.sin(entry["a"] * x), "square": entry["b"] ** 2}

        sums = accumulate(term, xs, x, "static")
        return sums["wave"].sum() + sums["square"]

    value, (by_xs, by_x, by_scale) = jax.jit(jax.value_and_grad(total, (0, 1, 2)))({"a": a, "b": b}, x, scale)
    angle = a.astype(float) * x
    for got, want in [
        (value, 0.5 * np.sin(angle).sum() + (b.astype(float) ** 2).sum()),
        (by_xs["a"], 0.5 * np.cos(angle) * x),
        (by_xs["b"], 2 * b),
        (by_x, 0.5 * (np.cos(angle) * a).sum(0)),
        (by_scale, np.sin(angle).sum()),
    ]:
        np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("term", "linear"),
    [
        (lambda w, x: w * jnp.sin(x), True),
        (lambda w, x: (w @ x**2 - w.sum() / x).T, True),
        (lambda w, x: w * x + x, False),
        (lambda w, x: w * w * x, False),
        (lambda w, x: x / w, False),
        (lambda w, x: jax.nn.relu(w) * x, False),
        (lambda w, x: jax.lax.stop_gradient(w) * x, False),
        (lambda w, x: w.astype(jnp.int32) * x, False),
        (lambda w, x: x**2, False),
    ],
)
def test_derivatives_and_transforms_match_a_plain_sum(term, linear):
    w, x = normal(0, (4, 3)), normal(1, (3,))
    assert is_linear(jax.make_jaxpr(lambda w: term(w, x))(w[0]).jaxpr, range(1)) == linear

    def transformed(total):
        def loss(w, x):
            return (total(w, x) ** 2).sum()

        both = jax.vmap(jax.checkpoint(jax.grad(loss, (0, 1))))(jnp.stack([w, -w]), jnp.stack([x, x]))
        second = jax.grad(lambda w: jax.grad(loss, 1)(w, x).sum())(w)
        return jax.tree.leaves((both, second, jax.jvp(total, (w, x), (w, x))))

    actual = jax.jit(lambda: transformed(lambda w, x: accumulate(term, w, x)))()
    expected = jax.jit(lambda: transformed(lambda w, x: sum(term(row, x) for row in w)))()
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5 * max(1, np.abs(want).max()))


def test_a_term_with_side_effects_runs_each_time():
    calls = []

    def term(w):
        jax.debug.callback(lambda: calls.append(1))
        return 2 * w

    assert accumulate(term, jnp.ones(3)) == 6
    jax.effects_barrier()
    assert len(calls) == 3


def test_no_argument_outlives_the_call():
    def call():
        x = jnp.ones(3)
        accumulate(lambda w, x: jnp.sin(w * x), jnp.ones(2), x)
        return weakref.ref(x)

    argument = call()
    gc.collect()
    assert argument() is None


def test_no_terms_give_zeros():
    assert accumulate(lambda w, x: (w * x,), jnp.ones(0), jnp.full(2, jnp.inf))[0].tolist() == [0, 0]


def test_integer_terms_do_not_overflow():
    total = accumulate(lambda pixel: pixel, np.full(3, 200, np.uint8))
    assert (total.dtype, total.item()) == (jnp.float32, 600)


def test_xs_may_be_indices_or_keys():
    table, keys = jnp.array([1.0, 10.0]), jax.random.split(jax.random.key(0), 3)
    total = accumulate(lambda xs: table[xs[0]] + 0 * jax.random.normal(xs[1]), (jnp.array([1, 1, 0]), keys))
    assert total == 21


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_sums_in_float32(dtype):
    def total(x, closed_over):
        return accumulate(lambda w, x: w * x * closed_over, jnp.ones(4096, dtype), x)

    results = jax.tree.leaves(jax.jit(jax.value_and_grad(total, (0, 1)))(dtype(1), dtype(1)))
    assert [(result.dtype, float(result)) for result in results] == [(dtype, 4096)] * 3


@pytest.mark.parametrize("target", [None, "h100"])
@pytest.mark.parametrize("term", [lambda w, m, x: w * (m * x), lambda w, m, x: jnp.sin(w * m * x)])
def test_memory_does_not_grow_with_the_terms(term, target):
    step = jax.value_and_grad(lambda w, x, m: (accumulate(term, w, m, x) ** 2).sum(), (0, 1))
    x, m = jax.ShapeDtypeStruct((10, 1024, 1024), jnp.float32), jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    few, many = (memconv.memory_report(step, np.ones(n, np.float32), x, m, target=target) for n in (30, 3000))
    assert many.temp_bytes <= few.temp_bytes + 4 * 3000
    assert few.temp_bytes <= 3.01 * 4 * x.size


@pytest.mark.parametrize("xs", [1.0, [1.0, 2.0], (), (np.ones(2), np.ones(3))])
def test_xs_needs_one_leading_axis(xs):
    with pytest.raises(ValueError, match=r"xs must be.*got shapes"):
        accumulate(lambda x: x, xs)


def noisy_layer():
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


@pytest.mark.parametrize(
    "total",
    [
        lambda layer, w, x: accumulate(lambda w, layer, x: w * layer(x), w, layer, x),
        lambda layer, w, x: accumulate(lambda w: w * layer(x), w),
    ],
    ids=["given", "closed over"],
)
def test_a_module_carries_its_state_from_term_to_term(total):
    def run(total):
        layer = noisy_layer()
        step = nnx.value_and_grad(lambda *args: jnp.sin(total(*args)).sum(), argnums=(0, 1))
        results = nnx.jit(step)(layer, normal(0, (3,)), normal(1, (16, 8)))
        return jax.tree.leaves((results, nnx.state(layer, (nnx.BatchStat, nnx.RngCount))))

    for got, want in zip(run(total), run(lambda layer, w, x: sum(a * layer(x) for a in w)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


def test_each_term_of_a_weighted_sum_has_its_own_mask():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    layer = memconv.nnx.WeightedSum(4, lambda w, x: dropout(w * x), w_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    first, second = layer(jnp.ones(256)), layer(jnp.ones(256))
    assert set(first.tolist()) == {0, 2, 4, 6, 8}
    assert first.tolist() != second.tolist()


def test_a_linen_dropout_draws_a_mask_for_each_term():
    class Noisy(linen.Module):
        @linen.compact
        def __call__(self, x):
            dropout = linen.Dropout(0.5, deterministic=False)
            return accumulate(lambda w: w * dropout(x), 2.0 ** jnp.arange(3))

    total = Noisy().apply({}, jnp.ones(256), rngs={"dropout": jax.random.key(0)})
    assert set(total.tolist()) == set(range(0, 16, 2))


def test_a_term_that_makes_its_own_keys_stays_a_loop():
    def total(key):
        dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(key))
        return accumulate(lambda i: dropout(jax.random.normal(jax.random.fold_in(key, i), (4,))), jnp.arange(50))

    assert "length=50" in str(jax.make_jaxpr(total)(jax.random.key(0)))


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_each_term_sows():
    class Recorder(nnx.Module):
        def __call__(self, w):
            self.sow(nnx.Intermediate, "seen", w)
            return w * w

    recorder = Recorder()
    assert accumulate(recorder, jnp.arange(3.0)) == 5
    assert [float(w) for w in recorder.seen.get_value()] == [0, 1, 2]


@pytest.mark.parametrize("api", ["nnx", "linen", "gradient", "new lambda"])
def test_calls_without_jit_compile_once(api, caplog):
    def term(w, x):
        return jax.nn.relu(w * x)

    x, layer, module = (
        jnp.ones(5),
        memconv.nnx.WeightedSum(3, term, rngs=nnx.Rngs(0)),
        memconv.linen.WeightedSum(3, term),
    )
    variables = linen.FrozenDict(params={"w": jnp.ones(3)})
    call = {
        "nnx": layer,
        "linen": lambda x: module.apply(variables, x),
        "gradient": jax.grad(lambda x: layer(x).sum()),
        "new lambda": lambda x: accumulate(lambda w: jnp.sin(w * x), x),
    }[api]
    call(x + 0)
    with jax.log_compiles():
        for _ in range(3):
            call(x + 0)
    assert "Compiling" not in caplog.text


def test_a_term_that_changes_between_calls_is_not_taken_for_the_old_one():
    settings = {}

    def term(w):
        return jnp.abs(w) * settings["scale"] + settings["shift"].sum()

    for scale, shift in [(1.0, 0), (1.0000002, 0), (1.0, 1)]:
        settings.update(scale=scale, shift=jnp.full(2, shift))
        assert accumulate(term, jnp.ones(2)) == 2 * (np.float32(scale) + 2 * shift)
