import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tied_reference import positions, table

from memconv.symmetry import P4, P4M, Circulant, Hashed, Indexed, Mirror, Toeplitz, Transpose, group_pool

STRUCTURED = [
    (Mirror((0, 1)), (5, 4)),
    (Mirror(-1), (2, 1)),
    (Mirror((2, 0)), (3, 2, 5)),
    *((Transpose(), shape) for shape in [(1, 1), (2, 2), (5, 5), (3, 6, 6)]),
    *((Circulant(), shape) for shape in [(1, 1), (5, 5), (2, 4, 4)]),
    *((Toeplitz(), shape) for shape in [(1, 1), (1, 4), (5, 1), (3, 6), (2, 5, 2)]),
    (P4(lift=True), (2, 2, 3, 8)),
    (P4(lift=False), (3, 3, 8, 8)),
    (P4M(lift=True), (3, 3, 1, 8)),
    (P4M(lift=False), (2, 2, 16, 16)),
]
UNSTRUCTURED = [(Hashed(7, 3), (2, 5, 6)), (table((4, 5)), (4, 5)), (Indexed(lambda i, j: i * j % 5, 5), (3, 4))]


def expanded_positions(symmetry, shape):
    free_shape = symmetry.free_shape(shape)
    free = np.arange(np.prod(free_shape)).reshape(free_shape)
    return jax.jit(lambda symmetry, free: symmetry.expand(free, shape))(symmetry, free)


@pytest.mark.parametrize(("symmetry", "shape"), STRUCTURED + UNSTRUCTURED, ids=str)
def test_expand_follows_the_definition(symmetry, shape):
    np.testing.assert_array_equal(expanded_positions(symmetry, shape), positions(symmetry, shape))


@pytest.mark.parametrize(("symmetry", "shape"), STRUCTURED, ids=str)
def test_structured_symmetries_use_every_free_value_and_no_index(symmetry, shape):
    free = jax.ShapeDtypeStruct(symmetry.free_shape(shape), jnp.float32)
    assert len(np.unique(positions(symmetry, shape))) == free.size
    program = str(jax.make_jaxpr(jax.grad(lambda free: (symmetry.expand(free, shape) ** 2).sum()))(free))
    assert "gather" not in program
    assert "scatter" not in program


@settings(max_examples=8)
@given(st.integers(1, 12), st.integers(1, 12))
def test_any_size(rows, columns):
    for symmetry, shape in [(Toeplitz(), (rows, columns)), (Transpose(), (rows, rows))]:
        weight = expanded_positions(symmetry, shape)
        np.testing.assert_array_equal(weight, positions(symmetry, shape))
    np.testing.assert_array_equal(weight, np.asarray(weight).T)


def test_the_hash_never_changes():
    """Stored models depend on it."""
    assert expanded_positions(Hashed(1000, 1), (2, 3)).tolist() == [[951, 833, 577], [765, 630, 643]]


def test_the_hash_is_even_and_depends_on_the_seed():
    first, second = (np.asarray(expanded_positions(Hashed(64, seed), (256, 256))) for seed in (0, 1))
    assert np.abs(np.bincount(first.ravel()) - 1024).max() < 5 * 32
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert (first == other).mean() == pytest.approx(1 / 64, rel=0.15)


def test_symmetries_are_frozen_values():
    assert len({Mirror([0, 1]), Mirror((0, 1)), P4(True), P4(True), P4M(True), Circulant(), Toeplitz()}) == 5
    with pytest.raises(AttributeError):
        P4(True).lift = False


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mirror((0, 1)).expand(jnp.ones((2, 2)), (5, 4)), r"free must have shape \(3, 2\).*=\(2, 2\)"),
        (lambda: Mirror(()), r"axes=\(\)"),
        (lambda: Mirror(2).free_shape((4, 4)), "distinct axes from -2 to 1"),
        (lambda: Mirror((1, -1)).free_shape((4, 4)), "distinct axes"),
        (lambda: Mirror(0).free_shape((4, 0)), r"shape=\(4, 0\)"),
        (lambda: Transpose().free_shape((3, 4)), r"shape=\(3, 4\).*square"),
        (lambda: Circulant().free_shape((3, 4)), "square"),
        (lambda: Toeplitz().free_shape((3,)), "two axes"),
        (lambda: P4(True).free_shape((3, 2, 1, 4)), "square 2-D kernel"),
        (lambda: P4M(True).free_shape((3, 3, 1, 4)), "multiple of 8"),
        (lambda: P4(False).free_shape((3, 3, 3, 4)), "lift=True"),
        (lambda: P4("no"), "lift='no'"),
        (lambda: Hashed(0, 0), "size=0"),
        (lambda: Hashed(2**31, 0), "at most"),
        (lambda: Hashed(3).free_shape((2**17, 2**16)), "hash would repeat"),
        (lambda: Hashed(3, -1), "seed=-1"),
        (lambda: Indexed([[0, 3]], 3), "index is out of range for size=3.*0 to 3"),
        (lambda: Indexed(jnp.array([[-1, 0]]), 3), "from -1"),
        (lambda: Indexed(np.array([2**32]), 3), "4294967296"),
        (lambda: Indexed([[0.0]], 3), "integers, got dtype float64"),
        (lambda: Indexed([[0, 1]], 3).free_shape((2, 1)), "table of that shape"),
        (lambda: Indexed(lambda i, j: i / 2, 3).free_shape((2, 2)), "must return integers"),
        (lambda: jax.jit(lambda u: Indexed(lambda i, j: i + j, 2).expand(u, (2, 2)))(jnp.ones(2)), "out of range"),
        (lambda: jax.jit(lambda u: Indexed(np.array([5]), 2).expand(u, (1,)))(jnp.ones(2)), "out of range"),
        (lambda: group_pool(jnp.ones(6), 4), r"x.shape=\(6,\)"),
        (lambda: group_pool(jnp.ones(4), 4, reduce="min"), "reduce='min'"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_traced_index_out_of_range_gives_nan():
    expand = jax.jit(lambda index: Indexed(index, 2).expand(jnp.array([5.0, 6.0]), (4,)))
    np.testing.assert_array_equal(expand(jnp.array([-1, 0, 1, 2])), [np.nan, 5, 6, np.nan])


def test_a_narrow_table_can_index_a_long_free():
    assert Indexed(np.array([255, 0], np.uint8), 300).expand(np.arange(300), (2,)).tolist() == [255, 0]


def test_an_index_function_may_close_over_traced_values():
    @jax.jit
    def total(free, order):
        return Indexed(lambda i: order[i], 3).expand(free, (2,)).sum()

    assert jax.grad(total)(jnp.ones(3), jnp.array([2, 2])).tolist() == [0, 0, 2]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_many_entries_tied_to_one(dtype):
    symmetry = Indexed(np.zeros((100, 1000), int), 1)
    gradient = jax.jit(jax.grad(lambda free, s: s.expand(free, (100, 1000)).sum()))(jnp.ones(1, dtype), symmetry)
    assert gradient[0] == dtype(100_000)


@pytest.mark.parametrize("group", [P4, P4M])
def test_the_order_of_group_elements(group):
    free = np.arange(18.0).reshape(3, 3, 1, 2)
    bank = group(lift=True).expand(free, (3, 3, 1, 2 * group.group_size))
    for feature, element in np.ndindex(2, group.group_size):
        turned = np.rot90(free[:, :, 0, feature], element % 4)
        expected = np.fliplr(turned) if element >= 4 else turned
        np.testing.assert_array_equal(bank[:, :, 0, feature * group.group_size + element], expected)
