import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from tied_reference import EqualRows, compose, normal, positions, table

import memconv
from memconv import symmetric_conv, symmetric_dense
from memconv.symmetry import P4, P4M, Circulant, Hashed, Indexed, Mirror, Toeplitz, Transpose, group_pool

DENSE = [
    (Mirror((0, 1)), (5, 7)),
    (Mirror(0), (4, 3)),
    (Mirror(1), (1, 1)),
    (Transpose(), (1, 1)),
    (Transpose(), (5, 5)),
    (Circulant(), (5, 5)),
    (Circulant(), (128, 128)),
    (Circulant(), (131, 131)),
    (Toeplitz(), (4, 7)),
    (Toeplitz(), (150, 129)),
    (Hashed(9, 2), (4, 5)),
    (table((4, 5)), (4, 5)),
    (Indexed(lambda i, j: (i + 2 * j) % 5, 5), (3, 4)),
    (EqualRows(), (3, 4)),
    # A CPU takes these in two strips, which overlap.
    (Hashed(9, 2), (2, 257)),
    (table((2, 131)), (2, 131)),
    (Indexed(lambda i, j: (i + 2 * j) % 5, 5), (2, 131)),
]
ROUTES = [DENSE[place] for place in (0, 4, 6, 11, 14)]


def close(actual, expected, tolerance=1e-5):
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=1e-3))


def value_and_pullback(fn, *args):
    def run(*args):
        y, pullback = jax.vjp(fn, *args)
        return y, pullback(normal(2, y.shape).astype(y.dtype))

    return jax.jit(run)(*args)


def dense_case(symmetry, shape, batch=(2, 3)):
    layer = functools.partial(symmetric_dense, symmetry=symmetry, features=shape[1])
    return layer, normal(0, (*batch, shape[0])), normal(1, symmetry.free_shape(shape))


@pytest.mark.parametrize(("symmetry", "shape"), DENSE, ids=str)
def test_dense_against_float64(symmetry, shape):
    layer, x, free = dense_case(symmetry, shape)
    index = positions(symmetry, shape)
    weight, g = free.astype(float).ravel()[index], normal(2, (2, 3, shape[1])).astype(float)
    free_gradient = np.bincount(index.ravel(), np.einsum("abi,abj->ij", x, g).ravel(), free.size).reshape(free.shape)
    close(value_and_pullback(layer, x, free), (x @ weight, (g @ weight.T, free_gradient)))
    assert ("fft" in str(jax.make_jaxpr(layer)(x, free))) == (min(shape) >= 128)


@pytest.mark.parametrize(
    ("symmetry", "x_shape", "shape", "options"),
    [
        (Mirror(0), (9, 2), (3, 2, 3), {"padding": "CAUSAL", "kernel_dilation": 2}),
        (Mirror((1, 2, 3)), (2, 2, 6, 5, 3), (2, 3, 3, 5), {"strides": 2}),
        (Mirror((1, 2)), (2, 7, 6), (3, 3, 4), {"feature_group_count": 2, "padding": "REFLECT"}),
        (Transpose(), (1, 4, 3, 4, 3), (2, 1, 3, 3, 3), {"padding": "VALID"}),
        (Circulant(), (2, 6, 3), (4, 3, 3), {"padding": "CIRCULAR", "strides": 2}),
        (Toeplitz(), (2, 6, 3), (2, 3, 5), {"padding": [(2, 0)]}),
        (Mirror(0), (2, 7, 5), (2, 5, 3), {"padding": [(-1, 1)]}),
        (P4(lift=True), (2, 5, 5, 3), (3, 3, 3, 8), {"padding": 2}),
        (P4M(lift=False), (1, 4, 5, 16), (2, 2, 8, 16), {"feature_group_count": 2}),
        (Hashed(11, 0), (2, 6, 3), (3, 3, 4), {}),
        (table((3, 3, 4)), (2, 6, 3), (3, 3, 4), {}),
        (EqualRows(), (2, 6, 3), (3, 3, 4), {}),
    ],
    ids=str,
)
def test_conv_against_flax_in_float64(symmetry, x_shape, shape, options):
    x, free, index = normal(0, x_shape), normal(1, symmetry.free_shape(shape)), positions(symmetry, shape)
    actual = value_and_pullback(lambda x, u: symmetric_conv(x, u, symmetry, shape[:-2], shape[-1], **options), x, free)

    def plain(x, free):
        conv = linen.Conv(shape[-1], shape[:-2], use_bias=False, **options)
        return conv.apply({"params": {"kernel": free.ravel()[index]}}, x)

    with jax.enable_x64():
        expected = jax.device_get(value_and_pullback(plain, x.astype(float), free.astype(float)))
    close(actual, expected)


def test_a_wide_group_layer_is_no_convolution_on_a_cpu_alone():
    step = jax.jit(jax.grad(lambda x, free: (symmetric_conv(x, free, P4(), (3, 3), 128) ** 2).sum(), (0, 1)))
    batch = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((*batch, 8, 8, 128), (3, 3, 128, 32))]
    for platform in ("cpu", "cuda"):
        program = jax.export.export(step, platforms=[platform])(*shapes).mlir_module()
        assert ("stablehlo.convolution" in program) == (platform == "cuda")


@pytest.mark.parametrize(
    ("symmetry", "x_shape", "shape", "options"),
    [
        (P4(), (2, 1, 3, 4, 128), (3, 3, 128, 132), {"padding": "CIRCULAR"}),
        (P4M(), (1, 4, 3, 136), (2, 2, 136, 128), {"kernel_dilation": (2, 1), "padding": [(1, 0), (-1, 2)]}),
    ],
    ids=["P4", "P4M"],
)
def test_a_wide_group_layer_and_two_derivatives_against_float64(symmetry, x_shape, shape, options):
    x, free = normal(0, x_shape), normal(1, symmetry.free_shape(shape))

    def tied(x, free):
        return symmetric_conv(x, free, symmetry, shape[:2], shape[3], **options)

    def plain(x, free):
        conv = linen.Conv(shape[3], shape[:2], use_bias=False, **options)
        return conv.apply({"params": {"kernel": symmetry.expand(free, shape)}}, x)

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(layer, *args):
        return jax.jvp(functools.partial(value_and_pullback, jax.vmap(layer, (0, None))), args, args)

    with jax.enable_x64():
        expected = jax.device_get(derivatives(plain, x.astype(float), free.astype(float)))
    close(derivatives(tied, x, free), expected)


@pytest.mark.parametrize(("symmetry", "shape"), ROUTES, ids=str)
def test_transforms_and_second_derivatives(symmetry, shape):
    layer, x, free = dense_case(symmetry, shape)
    index = positions(symmetry, shape)

    def transformed(layer, x, free):
        def loss(free):
            step = jax.checkpoint(lambda total, x: (total + (layer(x, free) ** 2).sum(), None))
            return jax.lax.scan(step, 0.0, x)[0]

        second = jax.grad(lambda free: (jax.grad(loss)(free) ** 2).sum())(free)
        return second, jax.jvp(layer, (x, free), (x, free)), jax.vmap(layer)(x, jnp.stack([free, -free]))

    run = jax.jit(transformed, static_argnums=0)
    close(run(layer, x, free), run(lambda x, free: x @ free.ravel()[index], x, free), 1e-4)


@pytest.mark.parametrize(("symmetry", "shape"), ROUTES, ids=str)
def test_empty_batch(symmetry, shape):
    layer, x, free = dense_case(symmetry, shape, batch=(0,))
    close(value_and_pullback(layer, x, free), (np.zeros((0, shape[1])), (x, 0 * free)))


def test_empty_batch_of_images():
    free = np.ones((3, 3, 2, 1), np.float32)
    y, (_, gradient) = value_and_pullback(
        lambda x, u: symmetric_conv(x, u, P4(True), (3, 3), 4), np.ones((2, 0, 5, 5, 2), np.float32), free
    )
    assert y.shape == (2, 0, 5, 5, 4)
    assert not gradient.any()


def test_integers_are_computed_in_floating_point():
    y = symmetric_dense(np.full(4, 200, np.uint8), np.full((2, 1), 2, np.uint8), Mirror((0, 1)), 2)
    assert (y.dtype, y.tolist()) == (jnp.float32, [1600, 1600])
    pixels = np.full((3, 1), 200, np.uint8)
    gradient = jax.grad(lambda u: symmetric_conv(pixels, u, Mirror(0), 3, 1, padding="VALID").sum())
    assert gradient(jnp.ones((2, 1, 1))).ravel().tolist() == [400, 200]


def test_float64():
    with jax.enable_x64():
        for symmetry, shape in [(Circulant(), (128, 128)), (Hashed(9, 2), (4, 5))]:
            layer, x, free = dense_case(symmetry, shape)
            x, free = x.astype(float), free.astype(float)
            close(jax.jit(layer)(x, free), x @ free[positions(symmetry, shape)], 1e-12)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_sums_in_float32(dtype):
    """A sum of ones stops growing at 256 in bfloat16, and at 2,048 in float16."""
    x = np.ones((1, 4096), dtype)
    for layer, free_shape in [
        (lambda u: symmetric_dense(x, u, Hashed(1, 0), 1), (1,)),
        (lambda u: symmetric_conv(x, u, Hashed(1, 0), 1, 1), (1,)),
    ]:
        y, gradient = jax.jit(jax.value_and_grad(lambda u, layer=layer: layer(u)[0, 0]))(np.ones(free_shape, dtype))
        assert (y.dtype, gradient.dtype, float(y), float(gradient[0])) == (dtype, dtype, 4096, 4096)


def test_folding_does_not_overflow_float16():
    y = symmetric_dense(np.full(2, 40_000, np.float16), np.full((1, 1), 0.5, np.float16), Mirror(0), 1)
    assert (y.dtype, y.item()) == (jnp.float16, 40_000)


def test_an_index_function_sees_the_whole_weight():
    symmetry = Indexed(lambda i, j: j.max() - j + 0 * i.shape[1], 300)
    assert symmetric_dense([1.0], np.arange(300.0), symmetry, 300).tolist() == list(range(299, -1, -1))


def test_calls_outside_jit_compile_once(caplog):
    layer, x, free = dense_case(Hashed(9, 2), (2, 257))
    layer(x, free)
    with jax.log_compiles():
        layer(x, free)
    assert "Compiling" not in caplog.text


def test_a_users_symmetry_may_be_nonlinear_and_read_learned_values():
    class LowRank(EqualRows):
        def __init__(self, column):
            self.column = column

        def expand(self, free, shape):
            return jnp.outer(self.column, jnp.tanh(free))

    x, free, column = normal(0, (2, 3)), normal(1, (4,)), normal(2, (3,))
    actual = value_and_pullback(lambda free, column: symmetric_dense(x, free, LowRank(column), 4), free, column)
    close(actual, value_and_pullback(lambda free, column: x @ jnp.outer(column, jnp.tanh(free)), free, column))


def test_a_subclass_is_expanded_in_its_own_way():
    class Negated(Mirror):
        def expand(self, free, shape):
            return -super().expand(free, shape)

    assert symmetric_dense(np.ones(2), np.ones((1, 1)), Negated(0), 1).item() == -2


def act(x, element, size):
    """An image, or a feature map with a group axis of `size`, moved by a group element."""
    x = np.rot90(x, element % 4, (1, 2))[:, :, :: -1 if element >= 4 else 1]
    order = [compose(element, h, invert_first=True) for h in range(size)] if size > 1 else [0]
    return x.reshape(*x.shape[:-1], -1, size)[..., order].reshape(x.shape)


@pytest.mark.parametrize("group", [P4, P4M])
@pytest.mark.parametrize(
    ("side", "k", "options"),
    [
        (8, 3, {"kernel_dilation": 2}),
        (9, 3, {"strides": 2}),
        (8, 2, {"strides": 2, "padding": "VALID"}),
        (6, 3, {"padding": "CIRCULAR", "feature_group_count": 2}),
        (7, 3, {"padding": "REFLECT"}),
    ],
)
def test_equivariance(group, side, k, options):
    size, groups = group.group_size, options.get("feature_group_count", 1)

    @jax.jit
    def network(x):
        x = symmetric_conv(x, normal(1, (k, k, 2 // groups, 2)), group(lift=True), (k, k), 2 * size, **options)
        free = normal(2, (k, k, 2 * size // groups, 2))
        y = symmetric_conv(jnp.tanh(x), free, group(lift=False), (k, k), 2 * size, **options)
        return y, group_pool(y, size)

    x = normal(0, (1, side, side, 2))
    y, pooled = jax.device_get(network(x))
    for element in range(size):
        close(network(act(x, element, 1)), (act(y, element, size), act(pooled, element, 1)))


@pytest.mark.parametrize(("symmetry", "shape"), ROUTES, ids=str)
def test_only_the_arguments_are_kept(symmetry, shape):
    _, x, free = dense_case(symmetry, shape)
    arguments = jax.device_put((x, free, symmetry))
    _, pullback = jax.vjp(lambda x, free: symmetric_dense(x, free, arguments[2], shape[1]), *arguments[:2])
    assert {id(kept) for kept in jax.tree.leaves(pullback)} <= {id(leaf) for leaf in jax.tree.leaves(arguments)}


SKEWED = Indexed(lambda i, j: (3 * i + j) % 1_000_003, 2**20)


@pytest.mark.parametrize(
    ("make", "on_h100", "on_cpu"),
    [
        (lambda layer, index: Indexed(index, 2**20), 2.5, 2.5),
        (lambda layer, index: SKEWED, 2.5, 5),
        (lambda layer, index: Hashed(2**20, layer % 2), 2.5, 2.5),
        (lambda layer, index: Mirror((0, 1)), 0.3, 0.05),
        (lambda layer, index: Transpose(), 2.1, 1.5),
    ],
    ids=["table", "function", "Hashed", "Mirror", "Transpose"],
)
def test_twelve_layers_hold_few_full_weights(make, on_h100, on_cpu):
    n = 2048

    def loss(frees, x, index):
        for layer, free in enumerate(frees):
            x = jnp.tanh(symmetric_dense(x, free, make(layer, index), n))
        return x.sum()

    free = jax.ShapeDtypeStruct(make(0, np.zeros((n, n), np.uint8)).free_shape((n, n)), jnp.float32)
    args = [free] * 12, jax.ShapeDtypeStruct((32, n), jnp.float32), jax.ShapeDtypeStruct((n, n), jnp.int32)
    for target, limit in [("h100", on_h100), (None, on_cpu)]:
        assert memconv.memory_report(jax.value_and_grad(loss), *args, target=target).temp_bytes <= limit * 4 * n * n


@pytest.mark.parametrize("target", [None, "h100"])
def test_a_huge_hashed_matrix_is_never_whole(target):
    n = 2**15
    step = jax.value_and_grad(lambda x, free: symmetric_dense(x, free, Hashed(2**20), n).sum(), (0, 1))
    args = jax.ShapeDtypeStruct((32, n), jnp.float32), jax.ShapeDtypeStruct((2**20,), jnp.float32)
    assert memconv.memory_report(step, *args, target=target).temp_bytes < 4 * n * n / 16


class Careless(EqualRows):
    def expand(self, free, shape):
        return free


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: symmetric_dense(np.ones(4), np.ones((2, 3)), Mirror((0, 1)), 4), r"free.shape=\(2, 3\)"),
        (lambda: symmetric_dense(np.ones(4), np.ones(3), EqualRows(), 4), r"free.shape=\(3,\)"),
        (lambda: symmetric_dense(np.ones(4), np.ones(4), Careless(), 4), r"must return shape \(4, 4\)"),
        (lambda: symmetric_dense(np.ones(4), np.ones(4), Circulant, 4), "symmetry must be an instance"),
        (lambda: symmetric_dense(np.ones(4), np.ones(4), "mirror", 4), "symmetry='mirror'"),
        (lambda: symmetric_dense(np.ones(4), np.ones(4), Circulant(), 4.0), "features=4.0"),
        (lambda: symmetric_dense(np.ones(4), None, Circulant(), 4), "free=None"),
        (lambda: symmetric_dense(1.0, np.ones(4), Circulant(), 4), r"x.shape=\(\)"),
        (lambda: symmetric_conv(np.ones((5, 3)), 0, Mirror(0), 3, 4, feature_group_count=2), "3 channels"),
        (lambda: symmetric_conv(np.ones((5, 5, 2)), 0, P4(True), (3, 3), 4, feature_group_count=2), "multiple of 8"),
        (lambda: symmetric_conv(np.ones((2, 1)), 0, Mirror(0), 3, 4, padding="VALID"), "longer than the input"),
        (lambda: symmetric_conv(np.ones((2, 5, 5, 1)), 0, P4(True), 3, 4), r"\(k, k, channels, features\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("columns", [3, 300])
def test_an_index_of_rows(as_function, columns):
    rows = np.arange(7) * 2 % 3
    symmetry = Indexed((lambda i: i * 2 % 3) if as_function else rows, 3)
    x, free, g = normal(0, (2, 7)), normal(1, (3, columns)), normal(2, (2, columns))
    y, pullback = jax.vjp(jax.jit(lambda free: symmetric_dense(x, free, symmetry, columns)), free)
    np.testing.assert_allclose(y, x.astype(float) @ free[rows], atol=1e-5)
    np.testing.assert_allclose(pullback(g)[0], np.eye(3)[rows].T @ x.T @ g, atol=1e-5)


def test_an_index_of_taps():
    taps, x, free = np.array([[0, 1], [1, 0]]), normal(0, (2, 2, 3)), normal(1, (2, 3, 4))
    y = symmetric_conv(x, free, Indexed(taps, 2), (2, 2), 4, padding="VALID")
    np.testing.assert_allclose(y[0, 0], np.tensordot(x.astype(float), free[taps], 3), atol=1e-5)
