"""What is made of a term before a back end runs it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import shaped, training_step
from jax import lax

import memconv
from memconv._contraction import backend
from memconv._contraction.rewrites import REWRITES

POINTS = np.float32([*np.geomspace(1e-6, 9, 300), 0, 0.5, 1, 2, 3, 80, 1e20, np.inf, np.nan])
POINTS = np.concatenate([POINTS, -POINTS])
OTHERS = np.float32([-3, -2, -0.5, 0, 0.7, 1, 2, 3])


@pytest.mark.parametrize(
    "name", sorted(REWRITES.keys() - {"clamp", "fma", "fmuladd", "polynomial", "integer_pow", "one_minus_square"})
)
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_rewrites_are_accurate(name):
    args = [POINTS]
    if name in ("atan2", "pow", "rem"):
        args = np.broadcast_arrays(POINTS[np.abs(POINTS) != 1e20][:, None], OTHERS)
    with jax.enable_x64():
        want = np.asarray(jax.jit(getattr(lax, name, None) or getattr(jnp, name))(*map(np.float64, args)), np.float32)
    np.testing.assert_allclose(
        jax.jit(REWRITES[name])(*args), want, rtol=1.2e-5 if name == "erfc" else 5e-6, atol=1e-34
    )


def test_integer_powers():
    assert [float(REWRITES["integer_pow"](jnp.float32(-2), y=y)) for y in (-3, 0, 1, 5)] == [-0.125, 1, -2, -32]


@pytest.mark.parametrize(
    ("fn", "operations"),
    [
        (memconv.similarity_conv, [3, 3, 3]),
        (partial(memconv.custom_conv, lambda x, t, w: jnp.abs(t - x) * w), [3, 3, 3]),
        (partial(memconv.custom_conv, lambda x, t, w: (x - t) * (x - t) / (2 * jnp.exp(w))), [3, 3, 3]),
    ],
)
def test_a_term_costs_what_it_would_by_hand(monkeypatch, fn, operations):
    """Operations on each term in the three passes, with a change of sign as one."""
    found, simplified = [], backend.run_simplified

    def record(job, operands):
        ops = [op for op in job.term.ops if len(op.groups) > 1 and op.name not in ("bitcast_convert_type", "and")]
        found.append(len(ops))
        return [jnp.zeros(job.shape(operands), dtype) for dtype in job.dtypes]

    monkeypatch.setattr(backend, "run_simplified", lambda _, *args, **options: simplified(record, *args))
    jax.jit(training_step(fn, 3)).lower(*shaped((2, 11, 3), (2, 3, 7), (2, 3, 7)))
    assert found == operations
