"""`fit_in_memory` meets its budget, and leaves values and gradients as they are."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import seeds
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import memconv
from benchmarks.memory import networks
from benchmarks.memory.compression import relative_error
from memconv import fit_in_memory
from memconv.memory import BudgetError, Fitted
from memconv.memory._placing import Placer

needs_extra = pytest.mark.skipif(sys.platform != "linux", reason="the target extra runs on Linux")
TARGETS = [None, pytest.param("h100", marks=needs_extra)]
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def run(fn, *args):
    return jax.jit(fn).lower(*args).compile({"xla_backend_optimization_level": 0})(*args)


def plan(loss, *args, target=None):
    return memconv.memory_report(jax.grad(loss), *args, target=target)


def budget_for(report, share):
    return report.peak_bytes - (1 - share) * report.temp_bytes


def assert_same_gradients(got, want, *args):
    (value, gradients), (right_value, right) = (run(jax.value_and_grad(f), *args) for f in (got, want))
    np.testing.assert_allclose(value, right_value, rtol=1e-5)
    assert relative_error(gradients, right) < 1e-4


def layers(weights, x, wrap=networks.unwrapped):
    for w in weights:
        x = wrap(jax.jit(lambda w, x: x + jnp.tanh(x @ w) @ w.T))(w, x)
    return jnp.square(x).mean()


def recurrence(w, xs, reverse=False):
    _, hs = jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h[0, 0]), jnp.zeros((16, 32)), xs, reverse=reverse)
    return (hs * jnp.arange(len(xs))).mean()


LAYERS = list(normal(8, 16, 128) / 16), normal(512, 16)
RECURRENCE = normal(32, 32) / 8, normal(211, 32)


@pytest.mark.parametrize("target", TARGETS)
def test_it_comes_down_to_a_placement_by_hand_with_no_more_work(target):
    by_hand = functools.partial(layers, wrap=jax.checkpoint)
    budget = 1.05 * plan(by_hand, *LAYERS, target=target).peak_bytes
    fitted = fit_in_memory(layers, *LAYERS, budget=budget, target=target)
    assert plan(fitted, *LAYERS, target=target).peak_bytes == fitted.report.peak_bytes <= budget
    assert fitted.compiles <= 6
    product = 2 * 512 * 16 * 128
    assert product < fitted.extra_flops < 8.5 * product
    assert_same_gradients(fitted, layers, *LAYERS)
    assert "test_fit.py" in str(fitted)


@pytest.mark.parametrize(("share", "work", "reverse"), [(0.2, 1, False), (0.7, 0.6, True)])
def test_a_long_scan_runs_in_chunks(share, work, reverse):
    loss = functools.partial(recurrence, reverse=reverse)
    budget = budget_for(plan(loss, *RECURRENCE), share)
    fitted = fit_in_memory(loss, *RECURRENCE, budget=budget)
    assert plan(fitted, *RECURRENCE).peak_bytes <= budget
    assert 0 < fitted.extra_flops < work * 0.4 * fitted.flops
    assert "of a loop's 211 steps again" in str(fitted)
    assert_same_gradients(fitted, loss, *RECURRENCE)
    assert_same_gradients(fitted, loss, RECURRENCE[0], RECURRENCE[1][:150])


@pytest.mark.parametrize("target", [None, pytest.param("h100", marks=[needs_extra, pytest.mark.slow])])
def test_attention_and_the_loss_run_in_parts(target):
    network = networks.transformer(blocks=1, width=16, heads=2, length=256, batch=2, words=1024)
    args = jax.tree.map(
        lambda a: RNG.integers(1024, size=a.shape, dtype=a.dtype) if a.dtype == np.int32 else normal(*a.shape) / 4,
        network.shapes(),
    )
    logits = 2 * 256 * 1024 * 4
    fitted = fit_in_memory(network.loss, *args, budget=logits // 2, target=target)
    assert fitted.report.peak_bytes <= logits // 2
    assert str(fitted).count("worked through") >= 2
    assert_same_gradients(fitted, network.loss, *args)


def test_a_function_that_fits_is_returned_as_it_is():
    assert fit_in_memory(recurrence, *RECURRENCE, budget="1 GiB") is recurrence


@pytest.mark.parametrize("budget", [1, 40_000])
def test_a_budget_that_cannot_be_met_gives_the_least_peak_and_what_fills_it(budget):
    with pytest.raises(BudgetError, match=r"(?s)the least peak found is.*test_fit\.py.*") as caught:
        fit_in_memory(recurrence, *RECURRENCE, budget=budget)
    least = caught.value.report
    assert budget < least.peak_bytes < least.argument_bytes + plan(recurrence, *RECURRENCE).temp_bytes / 3
    assert f"{least.peak_bytes:,} bytes" in str(caught.value)
    assert fit_in_memory(recurrence, *RECURRENCE, budget=least.peak_bytes).report.peak_bytes <= least.peak_bytes


@pytest.mark.parametrize("budget", ["plenty", "", -1, 0, "0GB", None, True, float("nan"), "16 gigs"])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(ValueError, match="budget must be a positive number of bytes"):
        fit_in_memory(recurrence, *RECURRENCE, budget=budget)


def test_argnums_keywords_and_further_results():
    def loss(xs, mode, w, scale=1.0):
        return scale * recurrence(w, xs), {"mode": mode, "count": jnp.int32(len(xs))}

    w, xs = RECURRENCE
    fitted = fit_in_memory(loss, xs, "train", w, budget="200kB", argnums=(0, 2))
    got, want = (jax.value_and_grad(f, (0, 2), has_aux=True)(xs, "train", w, scale=2.0) for f in (fitted, loss))
    assert got[0][1] == {"mode": "train", "count": 211}
    assert relative_error(got[1], want[1]) < 1e-5


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.wide, self.narrow = nnx.Linear(8, 128, rngs=rngs), nnx.Linear(128, 8, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        for _ in range(4):
            x = self.norm(self.drop(self.narrow(jnp.tanh(self.wide(x)))))
        return jnp.sin(x).sum()


@pytest.mark.parametrize("as_function", [False, True])
def test_masks_and_state_updates_are_unchanged(as_function):
    x, plain, model = normal(512, 8), Noisy(), Noisy()
    if as_function:
        fitted = fit_in_memory(model, x, budget="900kB")
        value, gradients = nnx.jit(nnx.value_and_grad(lambda fitted: fitted(x)))(fitted)
    else:
        fitted = fit_in_memory(Noisy.__call__, model, x, budget="900kB")
        value, gradients = nnx.jit(nnx.value_and_grad(fitted))(model, x)
    assert isinstance(fitted, Fitted)
    want = nnx.jit(nnx.value_and_grad(Noisy.__call__))(plain, x)
    states = [nnx.state(m, (nnx.BatchStat, nnx.RngCount)) for m in (model, plain)]
    assert max(relative_error(*pair) for pair in ((value, want[0]), (gradients, want[1]), states)) < 1e-4


def test_large_masks_are_not_all_made_at_the_start():
    def loss(weights, x, key):
        for index, w in enumerate(weights):
            hidden = jnp.tanh(x @ w)
            x += (hidden * jax.random.bernoulli(jax.random.fold_in(key, index), 0.9, hidden.shape)) @ w.T
        return jnp.square(x).mean()

    assert plan(tightest(loss, 1e9), *LAYERS, KEY).temp_bytes < 8 * 512 * 128 * 4


def test_side_effects_happen_once():
    seen = []

    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
            jax.debug.callback(seen.append, x[0, 0])
            x @= w.T
        return x.sum()

    run(jax.grad(tightest(loss)), *LAYERS)
    jax.effects_barrier()
    assert len(seen) == 8


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch(axis_type):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        args = LAYERS[0][:6], jax.device_put(LAYERS[1], NamedSharding(mesh, PartitionSpec("batch")))
        budget = budget_for(plan(layers, *args), 0.6)
        fitted = fit_in_memory(layers, *args, budget=budget)
        assert plan(fitted, *args).peak_bytes <= budget
        assert "all-gather" not in jax.jit(jax.grad(fitted)).lower(*args).compile().as_text()
        assert_same_gradients(fitted, layers, *args)


def tightest(loss, room=20_000):
    """`loss` under the schedule with the least peak, which no compile confirms."""
    return functools.partial(Placer(loss, [0], room).call, 0, loss)


MASK = np.tril(np.ones((48, 48), bool))
KEY = jax.random.key(0)
PIECES = [
    lambda h, w: jax.nn.gelu(h @ w) @ w.T,
    lambda h, w: jax.nn.relu(jax.nn.standardize(h @ w, 0)) @ w.T,
    lambda h, w: jax.nn.softmax(jnp.where(MASK, h @ h.mT, -1e9)) @ h,
    lambda h, w: jax.nn.softmax(h @ h.mT, 1) @ h,
    lambda h, w: jax.nn.dot_product_attention(*[h.reshape(4, 48, 2, 4)] * 3, is_causal=True).reshape(h.shape),
    lambda h, w: (jax.random.bernoulli(KEY, 0.5, (4, 48, 64)) * jnp.tanh(h @ w)) @ w.T,
    lambda h, w: jnp.abs(h[:, :, None] - h[:, None] + 0.1).mean(2),
    lambda h, w: jnp.exp(-jnp.square(h[..., None] - w)).mean(-1),
    lambda h, w: jnp.multiply(*jnp.split(jnp.sin(h @ w), 2, -1)) @ w.T[:32],
    lambda h, w: jnp.cumsum(jnp.tanh(h @ w), 1)[..., ::8] / 8,
    lambda h, w: h * optax.softmax_cross_entropy_with_integer_labels(h @ w, h.argmax(-1))[..., None] / 4,
    lambda h, w: linen.max_pool(jnp.pad(h @ w, ((0, 0), (1, 0), (0, 0))), (2,), (1,)).reshape(4, 48, 8, 8).mean(2),
    lambda h, w: jax.lax.scan(lambda s, x: (jnp.tanh(s @ w) @ w.T + x,) * 2, h[:, 0], h.swapaxes(0, 1))[1][-1, :, None],
    lambda h, w: jax.lax.scan(lambda h, s: (jnp.tanh(s * h @ w) @ w.T, None), h, jnp.arange(1.0, 4))[0],
    lambda h, w: jax.checkpoint(lambda h: jnp.sin(h @ w) @ w.T)(h),
    lambda h, w: jax.lax.cond(h.sum() > 0, lambda: jnp.sin(h @ w) @ w.T, lambda: h),
    lambda h, w: memconv.similarity_conv(h, w[None], w[None]) @ w.T,
    lambda h, w: h * memconv.distance_conv(h, w[None], reduce="softmin")[:, None, :8],
]


@pytest.mark.parametrize("seed", seeds(9))
def test_random_losses_keep_their_gradients(seed):
    rng = np.random.default_rng(seed)
    chosen = rng.permutation([2 * seed % len(PIECES), (2 * seed + 1) % len(PIECES), rng.integers(len(PIECES))])

    def loss(w, h):
        h = h * w[0, 0]
        for index in chosen:
            h = h + PIECES[index](h, w)
        return jnp.sin(h).sum()

    w, h = rng.standard_normal((8, 64), np.float32) / 8, rng.standard_normal((4, 48, 8), np.float32)
    fitted = tightest(loss, rng.choice([20_000, 60_000]))
    assert_same_gradients(fitted, loss, w, h)
    assert memconv.saved_residuals(fitted, w, h).total_bytes < memconv.saved_residuals(loss, w, h).total_bytes


def test_parts_give_second_derivatives_and_those_of_other_arguments():
    def loss(x, scale):
        return jax.nn.logsumexp(scale * x @ x.T, 1).sum()

    args = normal(128, 4), np.float32(0.5)
    assert "custom_vjp_call" in str(jax.make_jaxpr(tightest(loss))(*args))
    for transform in (lambda f: jax.hessian(f, 1), lambda f: lambda x, s: jax.vmap(jax.grad(f), (0, None))(x[None], s)):
        assert relative_error(run(transform(tightest(loss)), *args), run(transform(loss), *args)) < 1e-4
