"""Compressed gradients stay within 5% on losses that are not smooth in the rounding of their residuals."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import seeds
from flax import linen

import memconv
import memconv.linen
from benchmarks.memory import networks
from benchmarks.memory.compression import FORMATS, relative_error
from memconv import compress_residuals

ROWS, WIDTH = 48, 32
X, W, V, G = np.random.default_rng(0).standard_normal((4, ROWS, WIDTH), np.float32)
W, V = W[:WIDTH] / WIDTH**0.5, V[:WIDTH] / WIDTH**0.5
MASK = np.random.default_rng(1).random((ROWS, WIDTH)) < 0.7
SCALES = np.logspace(-3, 3, WIDTH, dtype=np.float32)


def errors(loss, formats, *args):
    """Of the gradient in each argument, beside the uncompressed one. One program computes them all."""
    forms = [loss(lambda fn: fn), *(loss(lambda fn, dtype=dtype: compress_residuals(fn, dtype)) for dtype in formats)]
    step = jax.jit(lambda *args: [jax.grad(form, range(len(args)))(*args) for form in forms])
    exact, *packed = step.lower(*args).compile({"xla_backend_optimization_level": 0})(*args)
    return [relative_error(got, want) for one in packed for got, want in zip(one, exact, strict=True)]


@jax.custom_vjp
def attention(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


def attention_forward(q, k, v):
    out = attention(q, k, v)
    return out, (q, k, v, out, jax.nn.logsumexp(q @ k.T, 1, keepdims=True))


def attention_backward(kept, g):
    q, k, v, out, log_sum = kept
    p = jnp.exp(q @ k.T - log_sum)
    scores = p * (g @ v.T - (g * out).sum(1, keepdims=True))
    return scores @ k, scores.T @ q, p.T @ g


attention.defvjp(attention_forward, attention_backward)


def entropy(h):
    p = jax.nn.softmax(5 * h)
    return -p * jnp.log(p + 1e-30)


def softmax_by_hand(h):
    e = jnp.exp(h - h.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


def leaky_memory(h):
    def step(state, _):
        return state * jax.nn.sigmoid(7 + h / 10) + h, None

    return jax.lax.scan(step, h, length=500)[0]


def deep(h):
    rotation = np.linalg.qr(V)[0]
    return jax.lax.fori_loop(0, 300, lambda _, h: jnp.tanh(h @ rotation), h)


def batch_norm(h):
    return linen.BatchNorm(False, use_bias=False, use_scale=False).init_with_output(jax.random.key(0), h)[0]


def squared_distances(a, b):
    return (a * a).sum(1)[:, None] - 2 * a @ b.T + (b * b).sum(1)


HARD = {
    "checkpointed masked softmax": lambda h: jax.checkpoint(jax.nn.softmax)(jnp.where(MASK, h, -1e9)),
    "rsqrt near 0": lambda h: jax.lax.rsqrt(h * h + 1e-8),
    "sign by rsqrt": lambda h: h * jax.lax.rsqrt(h * h + 1e-3),
    "entropy": entropy,
    "mex 100": lambda h: memconv.mex_pool(h, (2,), beta=100.0),
    "mex infinite": lambda h: memconv.mex_pool(h, (2,), beta=jnp.inf),
    "cold softmin": lambda h: memconv.distance_conv(h, V[None], reduce="softmin", temperature=0.01),
    "attention with a custom rule": lambda h: attention(3 * h, 3 * h @ V, h),
    "attention to keys with an offset": lambda h: jax.nn.softmax(h @ (h @ V + 30 * G[0]).T / 6) @ X,
    "confident softmax": lambda h: softmax_by_hand(h + 12 * np.eye(ROWS, WIDTH)[np.arange(ROWS) % WIDTH]),
    "saturated tanh": lambda h: jnp.tanh(h / 2 + 5 * np.sign(G)) @ V,
    "log of a sigmoid": lambda h: jnp.log(jax.nn.sigmoid(6 * h)),
    "gelu with outliers": lambda h: jax.nn.gelu(h * SCALES) @ (V / SCALES[:, None].clip(1)),
    "max pool of close values": lambda h: linen.max_pool(h / 100 + G[0], (2,), (2,)),
    "batch norm of unlike features": lambda h: batch_norm(h * SCALES) @ V,
    "a norm's own length": lambda h: jnp.square(jax.nn.standardize(h)) * (1 + G / 100) / G,
    "lengths of unlike columns": lambda h: jnp.sqrt(jnp.square(h * SCALES).sum(0)) / SCALES,
    "expanded distances far from 0": lambda h: squared_distances(h + 50 * G[0], h @ V + 50 * G[0]),
    "similarity far from 0": lambda h: memconv.similarity_conv(h + 300, V[None] + 300, W[None]),
    "linear solve": lambda h: jnp.linalg.solve(h[:WIDTH], V),
    "inverse of a Gram matrix": lambda h: jnp.linalg.inv(jnp.tanh(h).T @ jnp.tanh(h)),
    "finite difference of a layer": lambda h: jnp.tanh(h @ V + 1e-2) @ W - jnp.tanh(h @ V) @ W,
    "twins that end in an activation": lambda h: jnp.tanh(jnp.tanh(h + 1e-3) @ V) - jnp.tanh(jnp.tanh(h) @ V),
    "leaky memory": leaky_memory,
    "300 steps": deep,
}


def weighted(y):
    return (y * np.resize(G, y.shape)).sum()


@pytest.mark.parametrize("case", HARD)
def test_a_hard_loss(case):
    def loss(wrap):
        return wrap(lambda w: weighted(HARD[case](X @ w)))

    assert max(errors(loss, ["int8"], W)) < 0.05


@pytest.mark.parametrize("last", [jax.nn.softmax, jax.nn.sigmoid, jax.nn.softplus, jnp.square])
def test_a_logarithm_outside_the_wrapped_function(last):
    def loss(wrap):
        return lambda w: weighted(jnp.log(wrap(lambda w: last(5 * X @ w))(w)))

    assert max(errors(loss, ["int8"], W)) < 0.05


@pytest.mark.parametrize("offset", [0, 30])
@pytest.mark.parametrize("layer", ["SimilarityConv", "AdderConv"])
def test_a_centred_layers_input_takes_16_bits(layer, offset):
    conv = getattr(memconv.linen, layer)(8, (3,))
    variables = conv.init(jax.random.key(0), X)

    def loss(wrap):
        return wrap(lambda w, variables: weighted(conv.apply(variables, jax.nn.relu(X @ w) + offset)))

    assert max(errors(loss, ["int8"], W, variables)) < 0.05
    kept = memconv.saved_residuals(loss(lambda fn: compress_residuals(fn, "int8")), W, variables)
    assert {row.dtype.itemsize for row in kept if row.kind == "activation" and row.shape == X.shape} <= {1, 2}


def recurrence(h, w):
    return jax.lax.scan(lambda state, row: (jnp.tanh(state @ w + row),) * 2, h[0], h)[1]


PIECES = [
    *(lambda h, w, f=f: f(h) for f in (jnp.tanh, jnp.sin, jax.nn.gelu, jax.nn.silu, jax.nn.relu, jax.nn.softplus)),
    lambda h, w: jnp.exp(jnp.tanh(h) * 4),
    lambda h, w: jnp.log(h * h + 1e-3),
    lambda h, w: 1 / (jnp.abs(h) + 0.01),
    lambda h, w: h * jax.nn.sigmoid(h @ w),
    lambda h, w: h + jax.nn.gelu(h @ w),
    lambda h, w: h @ w + 20,
    lambda h, w: h @ w,
    lambda h, w: jnp.where(MASK, h, 0),
    lambda h, w: jax.nn.softmax(jnp.where(MASK, 4 * h, -1e9)),
    lambda h, w: jax.nn.log_softmax(h),
    lambda h, w: entropy(h),
    lambda h, w: jax.nn.standardize(h) @ w,
    lambda h, w: batch_norm(h) @ w,
    lambda h, w: h * jax.lax.rsqrt(jnp.square(h).mean(1, keepdims=True) + 1e-6),
    lambda h, w: h - h.max(1, keepdims=True),
    lambda h, w: jax.checkpoint(lambda h: softmax_by_hand(h) @ w)(h),
    lambda h, w: attention(h, h @ w, h),
    recurrence,
]


@pytest.mark.parametrize("seed", seeds(10))
def test_random_losses(seed):
    rng = np.random.default_rng(seed)
    pieces = [PIECES[index] for index in rng.integers(len(PIECES), size=rng.integers(2, 6))]
    finish = [weighted, lambda h: jnp.square(h - G).mean(), lambda h: optax.softmax_cross_entropy(h, MASK / 20).sum()]

    def composed(x, w):
        h = x @ w
        for piece in pieces:
            h = piece(h, w)
        return finish[seed % 3](h)

    assert max(errors(lambda wrap: wrap(composed), FORMATS, X, W)) < 0.05


@pytest.mark.parametrize(
    "network",
    [
        networks.transformer(blocks=2, width=32, heads=2, length=64, batch=8, words=64),
        networks.recurrent(steps=100, width=32, batch=8, inputs=4),
        networks.unet(levels=1, width=8, side=32, batch=2),
    ],
    ids=["transformer", "recurrent", "unet"],
)
def test_a_network_keeps_its_gradients_in_a_lower_plan(network):
    rng = np.random.default_rng(0)

    def drawn(a):
        return (rng.integers(4, size=a.shape) if a.dtype == np.int32 else rng.normal(0, 0.2, a.shape)).astype(a.dtype)

    args = jax.tree.map(drawn, network.shapes())
    plain, packed = (
        jax.jit(jax.grad(f)).lower(*args).compile() for f in (network.loss, compress_residuals(network.loss, "int8"))
    )
    assert relative_error(packed(*args), plain(*args)) < 0.05
    assert packed.memory_analysis().temp_size_in_bytes < 0.9 * plain.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_a_whole_scan_is_packed_step_by_step(dtype):
    def loss(w, x):
        return jax.lax.scan(lambda h, row: (jnp.tanh(h @ (w * w) + row), None), x[0], x)[0].sum()

    args = jax.ShapeDtypeStruct((256, 256), np.float32), jax.ShapeDtypeStruct((200, 64, 256), np.float32)
    plain, packed = (memconv.memory_report(jax.grad(f), *args) for f in (loss, compress_residuals(loss, dtype)))
    assert packed.temp_bytes < 0.6 * plain.temp_bytes


def test_a_large_mask_takes_a_bit_an_entry():
    x = np.random.default_rng(0).standard_normal((1024, 64), np.float32)
    loss = compress_residuals(lambda x: jax.nn.relu(x).sum(), "int8")
    assert memconv.saved_residuals(loss, x).total_bytes == x.size // 8
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(x), x > 0)
