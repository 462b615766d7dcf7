"""Which back end runs, and the code that it compiles to. These compile for a GPU, and need none."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import needs_mosaic, normal, random_geometry, seeds, shaped, training_step, value_and_gradients
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sass import compiled_kernels

import memconv
from benchmarks.terms import CUSTOM
from memconv.memory._targets import compile_for

KERNELS = ["sum_onto_inputs", "sum_onto_kernels", "sum_onto_outputs"]
SMALL = shaped((4, 8, 8, 8), (3, 3, 8, 8), (3, 3, 8, 8))
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about a machine without a GPU")


def kernels_lowered(platform="cuda", card=None, args=SMALL, **options):
    device = card and AbstractDevice(device_kind=card, num_cores=40, platform="gpu")
    with jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)):
        traced = jax.jit(training_step(partial(memconv.similarity_conv, **options), 3)).trace(*args)
        text = traced.lower(lowering_platforms=(platform,)).as_text()
    return text.count("custom_call @mosaic_gpu")


@needs_mosaic
@pytest.mark.parametrize(
    ("platform", "card", "count"),
    [
        ("cuda", None, 3),
        ("cuda", "NVIDIA A100-SXM4-40GB", 3),
        ("cuda", "Tesla T4", 3),
        ("cuda", "NVIDIA GeForce RTX 5090", 3),
        ("cuda", "Tesla V100-SXM2-16GB", 0),
        ("cpu", None, 0),
        ("tpu", None, 0),
        ("rocm", None, 0),
    ],
)
def test_auto_chooses_by_platform_and_card(platform, card, count):
    assert kernels_lowered(platform, card) == count


def test_xla_and_float64_use_no_kernel():
    assert kernels_lowered(implementation="xla") == 0
    with jax.enable_x64():
        assert kernels_lowered(args=shaped(*(a.shape for a in SMALL), dtype=jnp.float64)) == 0


@needs_mosaic
def test_pallas_by_name_says_why_it_cannot_run():
    with pytest.raises(ValueError, match="Tesla V100"):
        kernels_lowered(card="Tesla V100", implementation="pallas")
    with pytest.raises(ValueError, match="compiled for a CPU"):
        kernels_lowered("cpu", implementation="pallas")
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        memconv.adder_conv(np.ones((2, 1)), np.ones((1, 1, 1)), implementation="pallas")


def test_the_kernels_run_and_repeat_their_bits(kernels, launched, monkeypatch):
    """Without a GPU, this also tests the one private import, through which interpret mode is seen."""
    monkeypatch.setattr("memconv._contraction.backends.xla.Xla", None)
    g, *args = normal(np.random.default_rng(0), (3, 7, 5), (3, 7, 2), (2, 2, 5), (2, 2, 5))
    first, second = (
        value_and_gradients(partial(memconv.similarity_conv, implementation="pallas"), g, *args) for _ in "12"
    )
    assert sorted(launched) == KERNELS
    jax.tree.map(np.testing.assert_array_equal, first, second)


@needs_mosaic
@on_a_cpu
def test_inner_loops_are_near_the_fewest_instructions():
    args = shaped((120, 32, 32, 64), (3, 3, 64, 64), (3, 3, 64, 64))
    _, found = compiled_kernels(training_step(memconv.similarity_conv, 3), *args)
    assert sorted(kernel.name for kernel in found) == ["sum_onto_both", "sum_onto_outputs"]
    for kernel in found:
        # Each term has one product forward, and two backward.
        most, products = (2.3, 1) if kernel.name == "sum_onto_outputs" else (5.5, 2)
        assert kernel.loop.total() * products / (kernel.loop["FFMA"] + kernel.loop["FMUL"]) <= most, kernel
        assert not kernel.loop.keys() & {"LDL", "STL"}
        assert kernel.spilled_bytes <= (0 if jax.__version_info__ >= (0, 12) else 8)  # An outer loop's counter.


@needs_mosaic
@on_a_cpu
@pytest.mark.parametrize("seed", seeds(3))
def test_any_shape_compiles_without_spills(seed):
    rng, x_shape, shape, options = random_geometry(seed + 600)
    scale, batch = int(rng.integers(1, 30)), int(rng.integers(1, 200))
    shape = (*shape[:-2], shape[-2] * scale, shape[-1] * scale)
    x_shape = (batch, *x_shape[-len(shape) + 1 : -1], x_shape[-1] * scale)
    args = shaped(x_shape, shape, shape, dtype=(jnp.float32, jnp.bfloat16, jnp.float16)[seed % 3])
    fn = training_step(partial(memconv.similarity_conv, implementation="pallas", **options), 3)
    _, found = compiled_kernels(fn, *args)
    assert sorted(kernel.name for kernel in found) in (KERNELS, ["scatter", "sum_onto_outputs"])
    assert {kernel.spilled_bytes for kernel in found} == {0}


@needs_mosaic
@pytest.mark.parametrize(
    "layer",
    [
        memconv.similarity_conv,
        pytest.param(partial(memconv.similarity_conv, metric="squared_l2"), marks=pytest.mark.slow),
        pytest.param(lambda x, t, w: memconv.adder_conv(x, t * w), marks=pytest.mark.slow),
        lambda x, t, w: memconv.distance_conv(x, t * w),
    ],
)
def test_second_derivatives_compile_to_kernels(layer):
    def penalty(*args):
        return sum((g * g).sum() for g in training_step(layer, 3)(*args)[1])

    text = compile_for("h100", jax.grad(penalty, (0, 1, 2)), *SMALL).as_text()
    assert text.count('custom_call_target="mosaic_gpu') > 3


@needs_mosaic
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_two_h100s_each_run_the_kernels_on_their_share(kind):
    mesh = AbstractMesh((2,), ("data",), (kind,))
    args = [a.update(sharding=NamedSharding(mesh, P("data") if a is SMALL[0] else P())) for a in SMALL]
    text = compile_for("h100", training_step(memconv.similarity_conv, 3), *args).as_text()
    assert text.count('custom_call_target="mosaic_gpu') == 3
    assert "all-gather" not in text


DISTANCES = [(128, 1000, 5), (10, 5, 200)]


@needs_mosaic
@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.slow), 1024])
@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        *[
            (partial(memconv.distance_conv, per_channel=True, reduce=r), DISTANCES)
            for r in (None, "min", "mean", "softmin")
        ],
        *[
            (partial(memconv.distance_conv, reduce="min", normalize=n), [(128, 1000, 1), (100, 1, 200)])
            for n in (False, True)
        ],
        *[
            (partial(memconv.distance_conv, reduce=r, normalize=True), [(128, 1000, 1), (100, 1, 200)])
            for r in (None, "softmin")
        ],
        (lambda x, k, t: memconv.distance_conv(x, k, reduce="softmin", temperature=t), [*DISTANCES, ()]),
        (lambda x, k: memconv.best_match(x, k, skip_gaps=True, normalize=True)[0], DISTANCES),
        (memconv.distance_conv, [(45, 5000, 12), (50, 12, 70)]),
        (partial(memconv.similarity_conv, feature_group_count=96), [(32, 56, 56, 96), *[(3, 3, 1, 96)] * 2]),
        (partial(memconv.similarity_conv, strides=2), [(32, 224, 224, 3), *[(7, 7, 3, 64)] * 2]),
    ],
)
def test_thin_layers_take_few_launches(fn, shapes, batch):
    args = shaped((batch, *shapes[0][1:]), *shapes[1:])
    text = compile_for("h100", training_step(fn, len(args)), *args, assemble=False).as_text()
    assert " while(" not in text
    assert 3 <= len(re.findall(r" (fusion|custom-call|copy)\(", text[text.index("\nENTRY") :])) <= 30


@needs_mosaic
@on_a_cpu
@pytest.mark.parametrize("name", ["dilation", "gaussian", "p-norm", "mex", "kan"])
def test_long_terms_do_not_spill(name):
    term, params, combine = CUSTOM[name]
    fn = partial(memconv.custom_conv, partial(term, jnp), combine=combine)
    args = shaped((96, 32, 32, 64), *[(3, 3, 64, 64)] * len(params))
    _, found = compiled_kernels(training_step(fn, len(args)), *args)
    assert {kernel.spilled_bytes for kernel in found} == {0}


@needs_mosaic
@on_a_cpu
@pytest.mark.parametrize(
    "target", ["t4", *(pytest.param(name, marks=pytest.mark.slow) for name in ("l4", "a100", "rtx5090", "b200"))]
)
def test_every_kernel_assembles_for_other_cards(target):
    """Each in a process of its own, as Mosaic assembles for one compute capability a process."""
    program = f"""
import jax, memconv
from memconv.memory._targets import compile_for
def loss(x, t):
    reduced = sum(memconv.distance_conv(x, t, reduce=r).sum() for r in ("min", "softmin"))
    return reduced + memconv.custom_conv(lambda x, t: jax.nn.gelu(x - t), x, t, combine="max").sum()
args = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((8, 99, 16), (3, 16, 32))]
print(compile_for("{target}", jax.grad(loss, (0, 1)), *args).as_text().count('call_target="mosaic_gpu'))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])) == 8
