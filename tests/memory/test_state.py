"""The memory tools keep what an NNX module shares, draws and sows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import memconv
from benchmarks.memory.compression import relative_error
from memconv.memory._placing import Placer

X = np.random.default_rng(0).standard_normal((32, 16), np.float32)
WRAPS = {
    "compress": lambda fn, *_: memconv.compress_residuals(fn, "float16"),
    "fit": lambda fn, *_: functools.partial(Placer(fn, [0], 1000).call, 0, fn),
}


class Shared(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.second = nnx.Linear(16, 16, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.drop, self.other_drop = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.other_drop.rngs = self.drop.rngs

    def __call__(self, x):
        hidden = self.drop(jnp.tanh(self.first(x)))
        self.sow(nnx.Intermediate, "hidden", hidden)
        return jnp.sin(self.other_drop(self.norm(self.second(self.norm(hidden))))).sum()


USES = {
    "module": lambda wrap, model, x: wrap(model, x)(x),
    "method": lambda wrap, model, x: wrap(model.__call__, x)(x),
    "two arguments": lambda wrap, model, x: wrap(lambda a, b, x: a(b(x)), model, model.drop, x)(model, model.drop, x),
    "closure": lambda wrap, model, x: wrap(lambda x: model(x) + model(x), x)(x),
}


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("wrap", WRAPS)
def test_value_masks_statistics_and_sown_values(wrap, use):
    def run(wrap):
        model = Shared()
        results = nnx.jit(nnx.value_and_grad(lambda model, x: USES[use](wrap, model, x)))(model, X)
        assert model.first is model.second
        return *results, nnx.state(model, (nnx.BatchStat, nnx.RngCount)), model.hidden.get_value()

    for got, want, tolerance in zip(run(WRAPS[wrap]), run(lambda fn, *_: fn), (1e-5, 5e-3, 1e-5, 1e-5), strict=True):
        assert relative_error(got, want) < tolerance


def test_captured_values():
    class Outer(nnx.Module):
        def __init__(self, wrap):
            self.inner, self.wrap = Shared(), wrap

        def __call__(self, x):
            return self.wrap(self.inner)(x)

    got, want = (nnx.capture(Outer(wrap), nnx.Intermediate)(X) for wrap in (WRAPS["compress"], lambda fn: fn))
    assert len(jax.tree.leaves(got)) == 2
    assert relative_error(got, want) < 1e-5


def test_a_module_from_outside_jit_that_changes_nothing():
    layer = nnx.Linear(16, 4, rngs=nnx.Rngs(0))
    np.testing.assert_allclose(jax.jit(memconv.compress_residuals(layer, "int8"))(X), layer(X), atol=1e-5)


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(1000, 16, rngs=nnx.Rngs(0))
        self.output = nnx.Linear(1000, 16, use_bias=False, rngs=nnx.Rngs(0))
        self.output.kernel = self.embed.embedding

    def __call__(self, tokens):
        return jnp.tanh(self.output(self.embed.attend(self.embed(tokens)))).sum()


@pytest.mark.parametrize("target", [None, "h100"])
def test_a_tied_parameter_counts_once(target):
    model, tokens = nnx.eval_shape(Tied), jax.ShapeDtypeStruct((8,), jnp.int32)
    step = nnx.grad(Tied.__call__)
    report = memconv.memory_report(step, model, tokens, target=target)
    assert (report.argument_bytes, report.output_bytes) == (64_000 + 32, 64_000)
    assert memconv.memory_report(nnx.jit(step), model, tokens, target=target).argument_bytes == 64_000 + 32
    kept = memconv.saved_residuals(model, tokens, target=target)
    assert [row.kind for row in kept if row.nbytes == 64_000].count("argument") == 1
