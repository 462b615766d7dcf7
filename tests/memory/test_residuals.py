import inspect
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import memconv


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def here(offset):
    return f"{__file__}:{inspect.stack()[1].lineno + offset} "


@pytest.mark.parametrize("sin", [jnp.sin, jax.jit(jnp.sin)])
def test_a_reused_layer_counts_each_time(sin):
    def chain(x):
        for _ in range(30):
            x = sin(x)
        return x

    kept = memconv.saved_residuals(chain, floats(1024))
    assert (len(kept), kept.total_bytes, kept.activation_bytes) == (30, 122_880, 122_880)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_an_array_kept_twice_counts_once(wrap):
    product = wrap(lambda x, w: x @ w)
    kept = memconv.saved_residuals(lambda x, b, c: product(x, b) + product(x, c), floats(8, 4), *[floats(4, 2)] * 2)
    assert [(row.kind, row.name, row.nbytes) for row in kept] == [
        ("argument", "x", 128),
        ("argument", "b", 32),
        ("argument", "c", 32),
    ]
    assert kept.activation_bytes == 0


def test_rows_match_the_real_pullback():
    def fn(params, x):
        return jax.nn.gelu(x @ params["w"]).sum()

    args = {"w": jnp.ones((4, 16))}, jnp.ones((8, 4))
    real = {id(leaf): leaf for leaf in jax.tree.leaves(jax.vjp(fn, *args)[1]) if np.ndim(leaf)}.values()
    kept = memconv.saved_residuals(fn, *args)
    assert [row.nbytes for row in kept if row.shape] == sorted((leaf.nbytes for leaf in real), reverse=True)
    assert "params['w']" in [row.name for row in kept]


def test_argnums_leaves_out_what_other_gradients_need():
    args = floats(8, 4), floats(4, 2)
    assert [row.shape for row in memconv.saved_residuals(jnp.dot, *args, argnums=1)] == [(8, 4)]
    assert [row.shape for row in memconv.saved_residuals(jnp.dot, *args, argnums=(0,))] == [(4, 2)]


def test_the_source_is_the_users_line_even_through_cached_library_code():
    def fn(x):
        x = jax.nn.silu(x)
        return jax.nn.silu(x)

    sources = {row.source for row in memconv.saved_residuals(fn, floats(8)) if row.kind == "activation"}
    assert sources == {here(-4) + f"({fn.__qualname__})", here(-3) + f"({fn.__qualname__})"}


def test_the_source_is_inside_a_jitted_function():
    @jax.jit
    def inner(x):
        return jnp.sin(x)

    assert memconv.saved_residuals(lambda x: inner(x), floats(8))[0].source.startswith(here(-2))


def test_linen_layers_are_named():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.LayerNorm(name="norm")(linen.Dense(16)(x))

    variables = jax.eval_shape(Net().init, jax.random.key(0), floats(8, 4))
    assert memconv.saved_residuals(Net().apply, variables, floats(8, 4))[0].layer == "Net/norm"


def test_an_nnx_model_too_large_to_run():
    def build():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(2**16, 2**16, rngs=rngs), nnx.BatchNorm(2**16, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(*layers)

    kept = memconv.saved_residuals(lambda model, x: model(x).sum(), nnx.eval_shape(build), floats(2**20, 2**16))
    assert kept[0].nbytes == 2**38
    assert np.dtype(bool) in [row.dtype for row in kept]


def test_integers_keys_and_constants():
    table = np.ones((16, 4), np.float32)

    def fn(x, index, key, scale):
        return jax.checkpoint(lambda x: jax.random.normal(key, (4,)) * (x * table)[index] * scale)(x), index

    kept = memconv.saved_residuals(fn, floats(16, 4), jnp.arange(3), jax.random.key(0), 2.0)
    assert {(row.kind, row.nbytes) for row in kept} >= {("constant", 256), ("argument", 12), ("argument", 8)}


def test_the_table_shows_the_plan_and_keeps_names_as_text():
    def fn(x):
        with jax.named_scope("[bold]<b>"):
            for _ in range(32):
                x = jnp.sin(x)
        return x

    kept = memconv.saved_residuals(fn, floats(1024))
    for part in ("float32[1024]", "[bold]<b>", "test_residuals.py:", "32   activation", "131.1 kB", "XLA's plan for"):
        assert part in str(kept)
    assert "&lt;b&gt;" in kept._repr_html_()
    assert (kept.plan.argument_bytes, kept.plan.output_bytes // 4096) == (4096, 2)


@pytest.mark.parametrize("argnums", [1, -2, "x", (0, 5), ()])
def test_bad_argnums(argnums):
    with pytest.raises(ValueError, match="argnums="):
        memconv.saved_residuals(jnp.sin, floats(4), argnums=argnums)


def test_a_row_from_a_loop_or_a_branch_names_the_line_inside():
    def body(x, _):
        return jax.lax.cond(x[0] > 0, lambda: jnp.sin(x), lambda: x), None

    largest = memconv.saved_residuals(lambda x: jax.lax.scan(body, x, length=3)[0], floats(64))[0]
    assert (largest.shape, largest.name) == ((3, 64), "cos")
    assert largest.source.startswith(here(-4))


def test_an_offloaded_row_says_so():
    fn = jax.checkpoint(lambda x: jnp.sin(x @ x), policy=memconv.policies.offload_layer_outputs)
    rows = {row.name: row.on_host for row in memconv.saved_residuals(fn, floats(8, 8))}
    assert rows == {"x": False, "dot_general": True}


@pytest.mark.parametrize("method", [False, True])
def test_an_nnx_module_is_a_function(method):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs))
    fn, x = model.__call__ if method else model, floats(16, 8)
    assert memconv.saved_residuals(fn, x).total_bytes == memconv.saved_residuals(operator.call, model, x).total_bytes
    assert memconv.memory_report(fn, x).argument_bytes == (16 * 8 + 8 * 4 + 5 * 4) * 4
