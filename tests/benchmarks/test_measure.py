"""Every peer gives the reference's results, and a wrong one is caught before it is timed."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.cases import all_cases
from benchmarks.contenders import CONTENDERS, formulas
from benchmarks.contenders.jax_peers import JAX
from benchmarks.contenders.jax_program import JaxProgram
from benchmarks.measure import measure, sampled, timed_again
from benchmarks.program import VALUE, TooLargeError
from benchmarks.work import Conv, inputs_of
from benchmarks.worker import reference_samples

LAYER = Conv("similarity", 2, (6,), 3, (2,), 4, padding="VALID")
PLAIN = formulas.contracted(JAX, LAYER, lambda *args: formulas.plain_sums(jnp, *args))
BY_NAME = {contender.name: contender for contender in CONTENDERS}
TINY = {case.name: case for case in all_cases("cpu", "tiny")}


@pytest.fixture(scope="module")
def expected():
    return reference_samples(LAYER, math.inf)


def measured(program, work, expected, **options):
    program.compile(math.inf)
    return measure(program, work, expected, **options)


def test_the_reference_is_the_formula_in_float64(expected):
    x, templates, weights = (array.astype(np.float64) for array in inputs_of(LAYER).values())
    value = sum((weights[k] * abs(x[:, k : k + 5, :, None] - templates[k])).sum(2) for k in range(2))
    np.testing.assert_allclose(expected["value"], value, rtol=1e-12)


def test_a_right_contender_is_timed(expected):
    found = measured(JaxProgram(LAYER, PLAIN), LAYER, expected)
    assert found.status == "ok"
    assert 0 < found.error < 1e-6
    assert min(found.forward, found.forward_backward, found.peak_bytes) > 0


def test_a_further_turn_keeps_the_least_times(expected):
    program = JaxProgram(LAYER, PLAIN)
    found = measured(program, LAYER, expected).model_copy(update={"forward": 1e-12, "forward_backward": math.inf})
    again = timed_again(program, found)
    assert again.forward == 1e-12
    assert math.isfinite(again.forward_backward)
    assert again.runs > found.runs


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a: 1.01 * PLAIN(a), "value is off by 0.01"),
        (
            lambda a: PLAIN(a | {"templates": jax.lax.stop_gradient(a["templates"])}),
            "gradient of templates is off by 1",
        ),
        (lambda a: PLAIN(a).at[0, 0, 0].set(jnp.nan), "value is off by inf"),
    ],
)
def test_a_wrong_contender_is_caught_and_not_timed(expected, function, cause):
    found = measured(JaxProgram(LAYER, function), LAYER, expected)
    assert (found.status, found.detail, found.forward_backward) == ("wrong", cause, None)


def test_the_expanded_square_is_timed_with_its_error():
    work = TINY["far-from-zero"].work
    found = measured(BY_NAME["expanded"].build(work), work, reference_samples(work, math.inf), exact=False)
    assert found.status == "ok"
    assert found.error > 1e-3


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        ("tied-circulant", "jax-fft"),
        ("tied-toeplitz", "jax-fft"),
        ("squared", "expanded-conv"),
        ("random-distance", "expanded-conv"),
    ],
)
def test_a_peer_with_other_arithmetic_is_right(case, peer):
    work = TINY[case].work
    assert measured(BY_NAME[peer].build(work), work, reference_samples(work, math.inf)).error < 1e-4


def test_a_plan_that_does_not_fit_is_refused():
    with pytest.raises(TooLargeError, match=r"plans [\d.]+ kB"):
        JaxProgram(LAYER, PLAIN).compile(100)


def test_large_arrays_are_sampled_at_the_same_entries_whatever_their_layout():
    array = np.arange(400_000, dtype=np.float32).reshape(400, 1000)
    first, second = (sampled({"a": a})["a"] for a in (array, np.asfortranarray(array)))
    assert first.size < array.size
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TINY if "-32-" not in name and "-224-3x3" not in name])
def test_every_installed_contender_is_right(name):
    case = TINY[name]
    expected = reference_samples(case.work, math.inf)
    for contender in case.entrants("cpu"):
        if contender.installed and contender.role in ("ours", "exact") and "compile" not in contender.name:
            wanted = {VALUE: expected[VALUE]} if contender.forward_only else expected
            found = measured(contender.build(case.work), case.work, wanted)
            assert found.status == "ok", (contender.name, found.detail)
