"""Users' own terms, against the plain formula in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, normal, random_geometry, seeds, shaped
from jax import lax
from jax.scipy import special

import memconv
from memconv import custom_conv

COMBINE = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min, "logsumexp": special.logsumexp}


def plain(term, x, *params, combine="sum", padding="SAME", strides=1, kernel_dilation=1, feature_group_count=1):
    """Shares no code with memconv: Flax's convolution of an index array with one-hot filters finds the windows."""
    from flax import linen

    *window, channels, features = params[0].shape
    spatial, taps, groups = x.shape[-len(window) - 1 : -1], int(np.prod(window)), feature_group_count
    conv = linen.Conv(taps, window, strides, padding, kernel_dilation=kernel_dilation, use_bias=False)
    with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
        numbers = np.arange(1.0, 1 + np.prod(spatial), dtype=np.float32).reshape(*spatial, 1)
        hot = np.eye(taps, dtype=np.float32).reshape(*window, 1, taps)
        index = np.rint(conv.apply({"params": {"kernel": hot}}, numbers)).astype(int)
    flat = x.reshape(*x.shape[: -len(window) - 1], -1, groups, channels)
    inside = (index > 0)[..., None, None, None]
    windows = jnp.where(inside, flat[..., index - 1, :, :, None], 0 if combine == "sum" else 1)
    split = (taps, channels, groups, -1)
    params = [jnp.broadcast_to(p, params[0].shape).reshape(split).swapaxes(1, 2) for p in params]
    terms = lax.optimization_barrier(term(*jnp.broadcast_arrays(windows, *params)))
    if combine != "sum":
        terms = jnp.where(inside, terms, jnp.inf if combine == "min" else -jnp.inf)
    y = COMBINE[combine](terms, (-4, -2))
    return y.reshape(*y.shape[:-2], features)


UNARY = [
    jnp.tanh, jnp.sin, jnp.abs, special.erf, jax.nn.gelu, jax.nn.softplus, jax.nn.elu, jax.nn.relu, jax.nn.silu,
    jnp.arctan, jax.jit(jnp.cos), lambda a: jnp.exp(-a * a), lambda a: jnp.log(1.5 + a**2), lambda a: (1 + a * a) ** -2,
    lambda a: (0.5 + a * a) ** 0.7, lambda a: jnp.clip(a, -1, 0.8), lambda a: jnp.where(a > 0.1, a, 0.2 * a),
]  # fmt: skip
BINARY = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, lambda a, b: a / (1 + b * b)]


def random_term(rng):
    f, g, h = (UNARY[i] for i in rng.integers(len(UNARY), size=3))
    a, b, c = (BINARY[i] for i in rng.integers(len(BINARY), size=3))
    return lambda x, t, w: b(f(a(x, t)), g(w)) + 0.3 * h(c(t, x)) * w


def derivatives(fn, args, second):
    """The value, a directional derivative, the gradients of a loss, and that loss's Hessian times a vector."""
    gradients = jax.grad(lambda *args: jnp.sin(fn(*args) / 4).sum(), range(len(args)))
    direction = tuple(jnp.cos(3 * a) for a in args)
    first = jax.jvp(fn, args, direction), gradients(*args)
    return jax.tree.leaves((first, jax.jvp(gradients, args, direction)[1] if second else ()))


def check(term, *args, implementation, second=False, tolerance=2e-5, **options):
    fn = partial(custom_conv, term, implementation=implementation, **options)
    got = jax.jit(lambda *args: derivatives(fn, args, second))(*args)
    with jax.enable_x64():
        want = jax.jit(lambda *args: derivatives(partial(plain, term, **options), args, second))(
            *(np.float64(a) for a in args)
        )
    for pair in zip(got, want, strict=True):
        assert_close(*pair, tolerance)


def check_random(seed, implementation, second):
    rng, x_shape, shape, options = random_geometry(seed + 900, rank=1 + seed % 2)
    if not isinstance(options["padding"], str):
        options["padding"] = "SAME"  # Wider padding can leave a window empty.
    args = normal(rng, x_shape, shape, [shape, shape[-1:], ()][seed % 3])
    combine = list(COMBINE)[seed % 4]
    check(random_term(rng), *args, implementation=implementation, second=second, combine=combine, **options)


@pytest.mark.parametrize("seed", seeds(8))
def test_random_terms(seed):
    check_random(seed, ("auto", "xla", "reference")[seed % 3], second=seed < 4)


@pytest.mark.parametrize("seed", seeds(2))
def test_random_terms_in_kernels(kernels, seed):
    check_random(seed + 8, "pallas", second=seed == 0 or jax.default_backend() == "gpu")


def test_equal_extremes_share_the_gradient(implementation):
    x, t = np.float32([[1], [3], [3], [0]]), np.float32([0, 0, 0]).reshape(3, 1, 1)
    fn = partial(custom_conv, jnp.add, combine="max", implementation=implementation)
    y, gradients = jax.jit(jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1)))(x, t)
    assert (y, gradients[0].ravel().tolist(), gradients[1].ravel().tolist()) == (12, [0, 2, 2, 0], [1.5, 1, 1.5])


def test_a_winner_is_found_again_whatever_the_compiler_fuses(fused):
    x, t, w = normal(np.random.default_rng(0), (3, 40, 3), (2, 3, 8), (2, 3, 8))
    fn = partial(
        custom_conv, lambda x, t, w, b: (x * w) ** 2 / 3 + x * w - t * t + b, combine="max", implementation=fused
    )
    optimised = {"xla_backend_optimization_level": 3}
    gradients = jax.jit(jax.grad(lambda *args: fn(*args).sum(), range(4)), compiler_options=optimised)(x, t, w, 0.0)
    assert gradients[3] == pytest.approx(3 * 40 * 8, abs=0.01)


@pytest.mark.parametrize("combine", ["sum", "logsumexp"])
def test_a_term_that_is_infinite_at_zero(implementation, combine):
    x, t = (np.abs(a) + 0.5 for a in normal(np.random.default_rng(0), (3, 9, 3), (3, 3, 5)))
    options = {"combine": combine, "padding": "VALID" if combine == "sum" else "SAME", "strides": 2}
    check(lambda x, t: t * jnp.log(x) + 1 / (x * t), x, t, implementation=implementation, **options)


def test_logsumexp_is_stable():
    x, t = np.float32([[1e8], [1e8], [-np.inf]]), np.zeros((3, 1, 1), np.float32)
    y, dx = jax.value_and_grad(lambda x: custom_conv(jnp.add, x, t, combine="logsumexp", padding="VALID").sum())(x)
    assert (y, dx.ravel().tolist()) == (1e8, [0.5, 0.5, 0])


def test_surrogate_gradients_and_closed_over_scalars(fused):
    def loss(convolve, x, t, gain, sharpness):
        @jax.custom_vjp
        def spike(u):
            return (u > 0).astype(u.dtype)

        spike.defvjp(lambda u: (spike(u), u), lambda u, g: (g / (1 + sharpness * jnp.abs(u)) ** 2,))
        return (convolve(lambda x, t: jnp.exp(gain[1]) * spike(x - t), x, t) ** 2).sum()

    args = *normal(np.random.default_rng(0), (2, 7, 2), (3, 2, 4), (2,)), 2.5
    got, want = (
        jax.jit(jax.value_and_grad(partial(loss, convolve), range(3)))(*args)
        for convolve in (partial(custom_conv, implementation=fused), plain)
    )
    jax.tree.map(assert_close, got, want)


def test_loops_and_tables_of_constants():
    x, t = normal(np.random.default_rng(0), (2, 7, 2), (3, 2, 4))
    coefficients = jnp.array([0.5, -1.0, 2.0])
    check(lambda x, t: jnp.polyval(coefficients, x - t) * coefficients[2], x, t, implementation="auto")


def test_vmap_over_parameters():
    x, t = normal(np.random.default_rng(0), (2, 7, 2), (3, 3, 2, 4))

    def gradient(convolve, t, p):
        return jax.grad(lambda t, p: convolve(lambda x, t: jnp.sin(x - t) * p, x, t, combine="max").sum(), (0, 1))(t, p)

    got, want = (jax.jit(jax.vmap(partial(gradient, c)))(t, jnp.arange(1.0, 4)) for c in (custom_conv, plain))
    jax.tree.map(assert_close, got, want)


@pytest.mark.parametrize(
    ("term", "operation"),
    [
        (lambda x, t: jax.nn.softmax(x * t), "reduce_max"),
        (lambda x, t: x - t.mean(), "reduce_sum"),
        (lambda x, t: jnp.cumsum(x, 0) * t, "cumsum"),
        (lambda x, t: x[::-1] * t, "rev"),
        (lambda x, t: x * t + jax.random.normal(jax.random.key(0), x.shape), "add"),
    ],
)
def test_a_term_that_is_not_elementwise_is_named(term, operation):
    with pytest.raises(ValueError, match=rf"elementwise.* {operation} at .*test_custom\.py:\d+"):
        custom_conv(term, jnp.ones((4, 1)), jnp.ones((2, 1, 1)))


def test_an_operation_that_the_kernels_lack_is_named_and_left_to_xla():
    def lowered(implementation):
        fn = partial(custom_conv, lambda x, t: lax.lgamma(x * t), implementation=implementation)
        return jax.jit(fn).trace(*shaped((4, 8, 8), (3, 8, 8))).lower(lowering_platforms=("cuda",)).as_text()

    assert "mosaic" not in lowered("auto")
    with pytest.raises(ValueError, match=r"no lgamma.*test_custom\.py:\d+"):
        lowered("pallas")


def test_bad_arguments():
    x, t = jnp.ones((4, 1)), jnp.ones((2, 1, 3))
    with pytest.raises(ValueError, match=r"params\[1\].shape=\(2,\) must broadcast"):
        custom_conv(lambda x, t, w: x, x, t, jnp.ones(2))
    with pytest.raises(TypeError, match="pass any other array"):
        custom_conv(lambda x: x, x, t)
    with pytest.raises(ValueError, match="one real array"):
        custom_conv(lambda x, t: (x, t), x, t)
    with pytest.raises(ValueError, match="combine must be one of"):
        custom_conv(jnp.add, x, t, combine="mean")


@pytest.mark.parametrize("combine", COMBINE)
def test_only_the_arguments_and_the_result_are_kept(combine):
    fn = partial(custom_conv, lambda x, t: jnp.exp(-((x - t) ** 2)), combine=combine)
    kept = memconv.saved_residuals(fn, *shaped((4, 8, 8, 3), (3, 3, 3, 5)))
    assert kept.activation_bytes == (combine != "sum") * 4 * 8 * 8 * 5 * 4


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("slope", [jnp.cos, lax.bessel_i0e])
def test_every_pass_of_a_maximum_finds_the_same_winners(groups, slope):
    """A depthwise layer, and a derivative that only XLA has, could each send one pass to another back end."""
    bump = jax.custom_jvp(lambda d: jnp.tanh(d) * jnp.exp(d))
    bump.defjvps(lambda change, _, d: change * slope(d))
    x, t = normal(np.random.default_rng(0), (3, 40, 8), (3, 8 // groups, 8))
    fn = partial(custom_conv, lambda x, t, b: bump(x - t) + b, combine="max", feature_group_count=groups)
    assert jax.jit(jax.grad(lambda *args: fn(*args).sum(), range(3)))(x, t, 0.0)[2] == pytest.approx(960, abs=0.01)
