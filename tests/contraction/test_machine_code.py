"""The kernels as compiled for an H100, run in an emulator, against the float64 oracle."""

import concurrent.futures
import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import ptx
import pytest
from checks import assert_close, assert_matches, needs_mosaic, normal, random_geometry, seeds, value_and_gradients

import memconv
from memconv._contraction.backend import Backend
from memconv._contraction.backends.pallas import Kernels
from memconv.memory._targets import compile_for
from pallas_kernels.cards import Card

pytestmark = [needs_mosaic, pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs the code itself")]
NUMBERS = itertools.count()


@pytest.fixture
def emulated(monkeypatch, tmp_path):
    """The names of the kernels whose PTX has run. A card of one multiprocessor gives small layers large tiles."""
    from pallas_kernels import skeleton

    names, launch = set(), skeleton.launch
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def emulate(name, work, body, grid, operands, results):
        added = [a for a in results if not isinstance(a, jax.ShapeDtypeStruct)]
        written, unique = results[len(added) :], f"kernel{next(NUMBERS)}x"  # Mosaic dumps no kernel twice.

        def alone(operands, added):
            return launch(unique, work, body, grid, operands, [*added, *written])

        def run(*given):
            inputs, totals = (list(map(np.array, jax.tree.leaves(group))) for group in given)
            fresh = [
                np.full(a.shape, np.nan if jnp.issubdtype(a.dtype, jnp.floating) else -1, a.dtype) for a in written
            ]
            ptx.run(next(tmp_path.glob(f"*{unique}*.ptx")), math.prod(grid), inputs + totals + fresh)
            names.add(name)
            return totals + fresh

        shapes = jax.eval_shape(lambda *given: given, operands, added)
        with concurrent.futures.ThreadPoolExecutor(1) as outside_the_trace:
            outside_the_trace.submit(compile_for, "h100", alone, *shapes).result()
        return jax.pure_callback(run, [*shapes[1], *written], operands, added)

    monkeypatch.setattr(skeleton, "launch", emulate)
    monkeypatch.setattr(Backend, "_chosen", lambda *_: Kernels(Card(multiprocessors=1), None))
    return names


def check(name, x_shape, shape, options):
    args = normal(np.random.default_rng(0), x_shape, *[shape] * (1 + (name == "similarity")))
    fn = partial(getattr(memconv, f"{name}_conv"), **options)
    assert_matches(
        fn, getattr(oracle, name)(*args, **options), *args, tolerance=1e-4 if options.get("normalize") else 1e-5
    )


APART = {"sum_onto_inputs", "sum_onto_kernels"}


@pytest.mark.parametrize(
    ("name", "x_shape", "shape", "options", "backward"),
    [
        ("similarity", (17, 3, 2, 64), (2, 1, 64, 64), {}, {"sum_onto_both"}),
        ("similarity", (3, 9, 7, 8), (3, 2, 8, 21), {"strides": 2}, APART),
        ("adder", (2, 67, 18), (3, 1, 36), {"feature_group_count": 18, "kernel_dilation": 2}, APART),
        ("similarity", (3, 11, 9, 3), (3, 4, 3, 37), {"strides": 2}, {"scatter"}),
        ("distance", (2, 41, 2), (5, 2, 35), {"reduce": "softmin", "per_channel": True}, {"pull_back"}),
        ("distance", (5, 9, 8, 2), (2, 3, 2, 37), {"reduce": "min"}, {"scatter_at"}),
    ],
)
def test_each_kernel(emulated, name, x_shape, shape, options, backward):
    check(name, x_shape, shape, options)
    assert emulated == {"fold_positions" if "reduce" in options else "sum_onto_outputs", *backward}


def test_normalised_windows(emulated):
    check("distance", (2, 23, 5), (4, 5, 19), {"normalize": True})
    assert emulated == {"over_windows", "sum_onto_outputs", "pull_back", "sum_onto_inputs"}


@pytest.mark.parametrize("largest", [2**30, 64], ids=["whole", "with its padding written"])
def test_a_maximum_leaves_out_the_padding(emulated, monkeypatch, largest):
    monkeypatch.setattr("memconv._contraction.backends.pallas._LARGEST_ARRAY", largest)
    g, x, t = normal(np.random.default_rng(0), (2, 13, 8), (2, 13, 8), (3, 8, 8))
    fn = partial(memconv.custom_conv, jnp.add, combine="max")
    found, want = (value_and_gradients(partial(fn, implementation=name), g, x - 9, t) for name in ("auto", "reference"))
    jax.tree.map(assert_close, found, want)
    assert emulated == {"sum_onto_outputs", *APART}


@pytest.mark.parametrize(("dtype", "channels"), [(jnp.bfloat16, 8), (jnp.float16, 6)])
def test_half_precision_is_loaded_in_words(emulated, dtype, channels):
    args = [a.astype(dtype) for a in normal(np.random.default_rng(0), (2, 9, channels), (3, channels, 12))]
    assert_matches(memconv.adder_conv, oracle.adder(*(a.astype(np.float64) for a in args)), *args, tolerance=1e-2)
    assert emulated == {"sum_onto_outputs", *APART}


@pytest.mark.parametrize("seed", seeds(2))
def test_random_geometries(emulated, seed):
    rng, x_shape, shape, options = random_geometry(seed + 800)
    groups, channels, features = rng.choice([1, 1, 1, 5, 16]), rng.choice([1, 1, 2, 4]), rng.choice([1, 1, 3, 4, 13])
    options["feature_group_count"] *= int(groups)
    x_shape = (*x_shape[:-1], int(x_shape[-1] * groups * channels))
    shape = (*shape[:-2], int(shape[-2] * channels), int(shape[-1] * groups * features))
    name = ("similarity", "distance", "adder", "distance")[rng.integers(4)]
    if name == "distance":
        options |= {"reduce": (None, "min", "mean", "softmin")[rng.integers(4)], "per_channel": bool(rng.integers(2))}
        options["normalize"] = bool(rng.integers(2) and math.prod(shape[:-2]) > 3)
    check(name, x_shape, shape, options)
    assert emulated
