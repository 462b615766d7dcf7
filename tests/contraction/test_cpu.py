"""The CPU's compiled loops: every way to cut them, every vector unit, and how XLA reaches them."""

import dataclasses
import os
import random
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import oracle
import pytest
from checks import assert_close, assert_matches, normal, random_geometry, seeds, shaped, training_step
from jax import lax
from jax.scipy import special

import memconv
from memconv._contraction.backends.cpu import costs, handler, nest, plan, processor, runtime

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the default device is no CPU")

HOST = processor.host()
AVX2 = processor.Processor(HOST.triple, "haswell", "+avx2,+fma,+f16c")
AVX512 = processor.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512dq,+avx512bw,+avx512vl")
NEON = processor.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


@pytest.fixture
def fresh():
    """Nothing that was planned under other settings is used."""
    jax.clear_caches()
    plan.planned.cache_clear()
    yield
    jax.clear_caches()
    plan.planned.cache_clear()


@pytest.fixture
def launched(monkeypatch):
    kernels, call = [], runtime.call
    monkeypatch.setattr(runtime, "call", lambda kernel, arrays: kernels.append(kernel) or call(kernel, arrays))
    return kernels


@pytest.fixture
def any_plan(fresh, monkeypatch, seed):
    """A random vector axis, tile and packing, in tiny blocks and tasks. Every third seed is held to AVX2."""
    rng, axes, tiles = random.Random(seed), nest.Problem.vector_axes, costs.tiles
    monkeypatch.setattr(nest.Problem, "vector_axes", lambda problem: [rng.choice(axes(problem))])
    monkeypatch.setattr(costs, "tiles", lambda axes, _: [rng.choice(tiles(axes, 6))])
    monkeypatch.setattr(costs, "cycles", lambda *_: (rng.choice([1, 1e9]), rng.random() < 0.5))
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    for name, value in {"_ROWS": 5, "_STEPS": 3, "_LONGEST_FOLD": 9}.items():
        monkeypatch.setattr(plan, name, value)
    if seed % 3 == 2 and "+avx2" in HOST.features:
        monkeypatch.setattr(processor, "host", lambda: AVX2)


def random_layer(seed):
    """One of the axes is longer than a vector."""
    rng, x_shape, shape, options = random_geometry(seed)
    x_shape, shape = [3, *x_shape[1 - len(shape) :]], list(shape)
    match rng.integers(6):
        case 0:
            x_shape[0] = 19
        case 1:
            x_shape[-2] += 35
        case 2:
            shape[-3], x_shape[-2] = 18, x_shape[-2] + 36
        case 3:
            shape[-2], x_shape[-1] = 21, 21 * options["feature_group_count"]
        case 4:
            shape[-1] = 37 * options["feature_group_count"]
        case 5:
            options["feature_group_count"], x_shape[-1], shape[-1] = 17, 17 * shape[-2], 17
    options |= {"strides": 1} if rng.random() < 0.4 else {}
    return *normal(rng, x_shape, shape, shape), options


@pytest.mark.parametrize("seed", seeds(10))
def test_any_plan_of_a_sum(any_plan, seed):
    *args, options = random_layer(seed)
    layer, args = ("adder", args[:2]) if seed % 4 == 3 else ("similarity", args)
    fn = partial(getattr(memconv, f"{layer}_conv"), implementation="cpu", **options)
    assert_matches(fn, getattr(oracle, layer)(*args, **options), *args)


@pytest.mark.parametrize("seed", seeds(4))
def test_any_plan_of_a_maximum(any_plan, seed):
    """No term is 0, so a lane that is not real would win."""
    x, t, _, options = random_layer(seed + 100)
    x, options = x - 9, options | {"padding": "VALID"}
    y = memconv.custom_conv(jnp.add, x, t, combine="max", implementation="cpu", **options)
    want = (oracle.Windows(x, t.shape, **options).values + t.reshape(-1, *t.shape[-2:])).max((2, 3))
    assert_close(y, want.reshape(y.shape))


@pytest.mark.parametrize("seed", seeds(8))
def test_any_plan_of_a_fold(any_plan, seed):
    x, kernel, _, options = random_layer(seed + 200)
    options |= {"reduce": ("min", "mean", "softmin")[seed // 2 % 3], "normalize": seed % 4 == 3}
    y = memconv.distance_conv(x, kernel, implementation="cpu", **options)
    assert_close(y, oracle.distance(x, kernel, **options)[0], 1e-4)


@pytest.mark.parametrize(
    ("x_shape", "shape", "options"),
    [
        ((5, 24, 3), (4, 3, 133), {"reduce": "mean", "per_channel": True}),
        ((3, 8, 9, 4), (2, 3, 2, 38), {"reduce": "softmin", "metric": "l1", "strides": 2, "feature_group_count": 2}),
        ((5, 24, 3), (4, 3, 7), {"reduce": "min", "per_channel": True, "metric": "l1"}),
        ((3, 8, 9, 4), (2, 3, 2, 6), {"reduce": "min", "strides": 2, "kernel_dilation": 2, "feature_group_count": 2}),
        ((9, 1), (9, 1, 1), {"reduce": "min", "padding": "VALID"}),
    ],
)
def test_a_reduction_has_both_gradients_in_one_kernel(fresh, launched, monkeypatch, x_shape, shape, options):
    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    args = normal(np.random.default_rng(0), x_shape, shape)
    assert_matches(partial(memconv.distance_conv, **options), oracle.distance(*args, **options), *args)
    backward = "WinnersKernel" if options["reduce"] == "min" else "PullbackKernel"
    assert [type(kernel).__name__ for kernel in launched] == ["FoldKernel", backward]


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 8e-3), (np.float16, 1e-3), (np.float64, 1e-13)])
def test_other_precisions(dtype, tolerance):
    args = [a.astype(dtype) for a in normal(np.random.default_rng(0), (2, 9, 5), (3, 5, 19), (3, 5, 19))]
    with jax.enable_x64(dtype == np.float64):
        fn = partial(memconv.similarity_conv, implementation="cpu")
        assert_matches(fn, oracle.similarity(*args), *args, tolerance=tolerance)


def test_a_kernel_larger_than_the_images_is_never_copied():
    def both(g, *args):
        y, pullback = jax.vjp(memconv.similarity_conv, *args)
        return y, pullback(g)

    args = shaped(*[(8, 4, 4, 512)] * 2, *[(3, 3, 512, 512)] * 2)
    assert memconv.memory_report(both, *args).temp_bytes <= 4 * 2 * args[0].size * 4


def elementwise(fn, x):
    """`fn(x)`, as the loops compute it."""
    kernel = np.ones((1, 1, 1), np.float32)
    return np.ravel(memconv.custom_conv(lambda x, _: fn(x), x[:, None], kernel, combine="max", implementation="cpu"))


@pytest.mark.parametrize("name", ["exp", "log", "sin", "cos"])
def test_functions_are_accurate(name):
    x = np.float32([*np.geomspace(1e-37, 3e38, 2000), *np.linspace(0, 86, 2000), 88.7, 88.8, np.inf, np.nan])
    x = np.concatenate([x, -x])
    with np.errstate(all="ignore"):
        want = getattr(np, name)(np.float64(x)).astype(np.float32)
    bound = {"exp": 4e-38, "log": 0}.get(name, 2e-7)
    np.testing.assert_allclose(elementwise(getattr(jnp, name), x), want, rtol=3e-7, atol=bound)


def test_integers_and_selections_agree_with_xla():
    def fn(x):
        n, m = (x * 7).astype(jnp.int32), jnp.round(x).astype(jnp.int8).astype(jnp.int32)
        mixed = lax.div(n, m) + (n << (m & 63)) % 11 + (jnp.abs(n) >> 2) + jnp.maximum(-n, ~m) % 5 + (n > m)
        return lax.select_n(jnp.clip(m, 0, 2), x, mixed.astype(x.dtype), lax.round(x)) + mixed % 3 + jnp.abs(x) ** 0.0

    x = np.float32(np.arange(-40, 41) / 4)
    np.testing.assert_array_equal(elementwise(fn, x), jax.jit(fn)(x))


def test_a_term_that_the_loops_lack_goes_to_xla():
    x, kernel = np.float32([[3], [4]]), np.ones((1, 1, 1), np.float32)
    fn = partial(memconv.custom_conv, lambda x, t: special.gammaln(x * t))
    assert_close(fn(x, kernel), np.log([[2], [6]]))
    with pytest.raises(ValueError, match="implementation='cpu' cannot run: the loops have no lgamma"):
        fn(x, kernel, implementation="cpu")


def assembly(kernel):
    return kernel.processor.target_machine().emit_assembly(llvm.parse_assembly(str(kernel.module("loops"))))


@pytest.mark.parametrize(("target", "fused"), [(NEON, r"f(mla|add)\s+v\d+\.4s"), (AVX512, r"vfmadd\w+ps\s.*%zmm")])
def test_loops_compile_for_other_vector_units(fresh, launched, monkeypatch, target, fused):
    monkeypatch.setattr(processor, "host", lambda: target)

    def layers(x, t):
        waves = memconv.custom_conv(lambda x, t: jnp.sin(x * t), x, t.astype(jnp.bfloat16))
        least = memconv.distance_conv(x, t, reduce="min")
        return (waves + memconv.adder_conv(x, t)).sum(1) + memconv.distance_conv(x, t, reduce="softmin") + least

    jax.jit(training_step(layers, 2)).lower(*shaped((64, 50, 6), (5, 6, 11)))
    scalar = [type(kernel).__name__ for kernel in launched if not re.search(fused, assembly(kernel))]
    assert len(launched) >= 10
    assert scalar == ["WinnersKernel"]


@pytest.mark.parametrize("target", [dataclasses.replace(AVX2, triple=AVX512.triple), AVX512])
@pytest.mark.parametrize("metric", ["l1", "squared_l2"])
def test_a_wide_layer_keeps_its_sums_in_registers(fresh, launched, monkeypatch, target, metric):
    monkeypatch.setattr(processor, "host", lambda: target)
    jax.jit(partial(memconv.similarity_conv, metric=metric)).lower(*shaped((8, 32, 32, 64), *[(3, 3, 64, 64)] * 2))
    loops = re.findall(r"^(\.LBB\w+):\n((?:(?!\.LBB).*\n)*?)\s+j\w+\s+\1\n", assembly(*launched), re.MULTILINE)
    summing = [body for _, body in loops if "vfmadd" in body]
    assert summing
    assert not any(re.search(r"mm\d+, -?\d*\(%rsp\)", body) for body in summing)


def test_planning_compiles_nothing_and_layers_of_one_shape_share_their_loops(launched):
    def two_layers(x, t):
        return memconv.custom_conv(lambda x, t: x * t * t, memconv.custom_conv(lambda a, b: a * b * b, x, t), t)

    args, before = normal(np.random.default_rng(0), (2, 13, 3), (3, 3, 3)), runtime._compiled.cache_info().currsize
    compiled = jax.jit(two_layers).lower(*args).compile()
    assert compiled.as_text().count(runtime.TARGET) == 2
    assert runtime._compiled.cache_info().currsize == before
    compiled(*args).block_until_ready()
    assert runtime._compiled.cache_info().currsize == before + 1


def test_a_failed_compilation_is_an_error(monkeypatch, capfd):
    def call(kernel, arrays, call=runtime.call):
        return call(dataclasses.replace(kernel, combine="none"), arrays)

    monkeypatch.setattr(runtime, "call", call)
    with pytest.raises(Exception, match="memconv has no loops for this program"):
        elementwise(lambda x: x * 1.25, np.float32([1]))
    assert "KeyError: 'none'" in capfd.readouterr().err


def test_an_exported_program_needs_no_loops():
    args = shaped((2, 9, 3), (3, 3, 4))
    assert runtime.TARGET in jax.jit(memconv.adder_conv).lower(*args).as_text()
    assert "custom_call @memconv" not in jax.export.export(jax.jit(memconv.adder_conv))(*args).mlir_module()


def test_a_cached_program_runs_in_a_new_process_which_may_end_with_work_pending(tmp_path):
    program = f"""
import jax, numpy as np, memconv
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events, ones = [], lambda *shape: np.ones(shape, np.float32)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
y = jax.jit(memconv.adder_conv)(ones(1, 4), 3 * ones(1, 4, 1))
print(y.item(), events.count("/jax/compilation_cache/cache_hits"))
pending = jax.jit(lambda x, t: memconv.adder_conv(x @ x @ x, t))(ones(1000, 1000), ones(3, 1000, 16))
"""
    run = partial(subprocess.check_output, cwd=Path(__file__).parents[2], text=True, timeout=120)
    assert [run([sys.executable, "-c", program]) for _ in range(2)] == ["-8.0 0\n", "-8.0 1\n"]


def test_the_handler_follows_the_header_of_this_jaxlib():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    functions = re.findall(r"^  _XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\);", header, re.MULTILINE)
    assert {name: 6 + functions.index(name) for name in handler.FUNCTIONS} == handler.FUNCTIONS
    assert "#define XLA_FFI_API_MAJOR 0" in header
