import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

import memconv
from memconv.memory import _targets as targets
from memconv.models import ResNet18

needs_extra = pytest.mark.skipif(sys.platform != "linux", reason="the target extra runs on Linux")
CARDS = [pytest.param(card, marks=needs_extra) for card in ("h100", "a100")]
TARGETS = [None, *CARDS]


def floats(*shape, **options):
    return jax.ShapeDtypeStruct(shape, jnp.float32, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_squaring(target):
    report = memconv.memory_report(jnp.square, floats(1024), target=target)
    assert (report.argument_bytes, report.output_bytes, report.alias_bytes) == (4096, 4096, 0)
    assert report.peak_bytes == 8192 + report.temp_bytes


def test_a_missing_figure_is_unavailable():
    with jax.default_device(jax.devices("cpu")[0]):
        report = memconv.memory_report(jnp.square, floats(1024))
    assert report.code_bytes is None
    assert "unavailable" in str(report)
    assert "4.1 kB" in report._repr_html_()


@pytest.mark.parametrize("target", TARGETS)
def test_peak_counts_temporaries_of_a_program_too_large_to_run(target):
    x = floats(40_000, 64)
    report = memconv.memory_report(lambda x: jnp.sin(x @ x.T) @ x, x, target=target)
    assert report.temp_bytes >= 40_000**2 * 4
    assert report.peak_bytes == report.temp_bytes + 2 * x.size * 4


@pytest.mark.parametrize("target", TARGETS)
def test_a_jitted_function_keeps_its_donated_and_static_arguments(target):
    fn = jax.jit(lambda x, n: x**n, donate_argnums=0, static_argnums=1)
    report = memconv.memory_report(fn, floats(1024), 3, target=target)
    assert (report.alias_bytes, report.peak_bytes) == (4096, 4096)


@pytest.mark.parametrize("target", TARGETS)
def test_pytrees_with_constants_and_unused_arrays(target):
    def fn(tree, mode):
        return tree["x"] * tree["scale"] if mode == "scale" else None

    tree = {"x": np.ones(1024), "unused": jnp.ones(256), "scale": 2}
    assert memconv.memory_report(fn, tree, "scale", target=target).argument_bytes == 4096 + 1024


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("wrap", [lambda step: step, nnx.jit], ids=["plain", "nnx.jit"])
def test_an_nnx_step_that_updates_in_place_is_planned_whole(target, wrap):
    model = nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(x)).sum())(model))

    report = memconv.memory_report(wrap(step), model, optimizer, floats(8, 64), target=target)
    assert report.output_bytes >= 64 * 64 * 4
    assert optimizer.step[...] == 0


def test_a_linen_module_is_an_argument():
    model, x = linen.Dense(32, use_bias=False), floats(4, 8)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    report = memconv.memory_report(lambda model, *args: model.apply(*args), model, variables, x)
    assert (report.argument_bytes, report.output_bytes) == ((8 * 32 + 4 * 8) * 4, 4 * 32 * 4)


@pytest.mark.parametrize("target", CARDS)
@pytest.mark.parametrize("args", [(), (floats(4),)])
def test_a_function_is_traced_and_lowered_for_the_card(target, args):
    def fn(*_):
        assert target.upper() in jax.sharding.get_abstract_mesh().abstract_device.device_kind
        return jax.lax.platform_dependent(cuda=lambda: jnp.full(4, 125.0), default=lambda: jnp.zeros(4))

    assert "125" in targets.compile_for(target, fn, *args).as_text()


@needs_extra
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arguments_are_planned_for_each_card(axis_type):
    sharding = NamedSharding(AbstractMesh((4,), ("batch",), (axis_type,)), PartitionSpec("batch"))
    x = floats(4096, sharding=sharding)
    assert memconv.memory_report(jnp.sin, x, target="h100").argument_bytes == 4096
    assert "all-reduce" in targets.compile_for("h100", jnp.sum, x).as_text()


def test_errors_name_the_argument():
    with pytest.raises(ValueError, match=r"target must be one of t4, .*'h10'"):
        memconv.memory_report(jnp.sin, floats(4), target="h10")
    with pytest.raises(TypeError, match="fn must be a function"):
        memconv.memory_report(np.ones(4))


@needs_extra
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="with a GPU, callbacks compile")
def test_a_callback_is_named_as_the_reason_that_a_target_fails():
    with pytest.raises(RuntimeError, match="host callback"):
        memconv.memory_report(lambda x: jax.debug.print("{}", x), floats(4), target="h100")


def test_the_plan_is_that_of_the_program_that_runs():
    fn, x = jax.jit(jax.grad(lambda x: jax.nn.softmax(jnp.sin(x @ x.T)).var())), floats(256, 64)
    assert memconv.memory_report(fn, x).temp_bytes == fn.lower(x).compile().memory_analysis().temp_size_in_bytes


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


REPORT = "import jax, memconv; print(memconv.memory_report(jax.numpy.sin, jax.numpy.ones(8), target='h100').peak_bytes)"


@needs_extra
def test_a_target_is_quiet_without_jax_platforms():
    result = run_python(REPORT)
    assert (result.stdout, result.stderr) == ("64\n", "")


@needs_extra
def test_a_target_works_when_jax_started_first():
    assert run_python(f"import jax; jax.devices(); {REPORT}").stdout == "64\n"


def test_without_the_extra_the_error_gives_the_install_command():
    result = run_python(f"import sys; sys.modules['jax_plugins.xla_cuda13'] = None; {REPORT}")
    assert 'pip install "memconv[target]"' in result.stderr.splitlines()[-1]


@needs_extra
@pytest.mark.parametrize(
    "cards", [("a100", "t4", "h100"), pytest.param(list(targets.TARGETS)[::-1], marks=pytest.mark.slow)]
)
def test_several_cards_in_one_process(cards):
    def loss(x, kernel):
        return memconv.similarity_conv(x, kernel, kernel).var()

    args = jax.grad(loss, 1), floats(8, 64, 16), floats(3, 16, 16)
    reports = {card: memconv.memory_report(*args, target=card) for card in cards}
    assert {report.argument_bytes for report in reports.values()} == {4 * (8 * 64 * 16 + 3 * 16 * 16)}
    assembled = targets.compile_for("h100", *args)
    assert "mosaic_gpu" in assembled.as_text()
    assert assembled.memory_analysis().temp_size_in_bytes == reports["h100"].temp_bytes


@pytest.mark.parametrize("target", TARGETS[:2])
def test_types_narrower_than_a_byte_are_packed(target):
    codes = jax.ShapeDtypeStruct((1024,), jnp.int4)
    assert memconv.memory_report(lambda x: x, codes, target=target).argument_bytes == 512
    kept = memconv.saved_residuals(
        jax.checkpoint(lambda w, x: w.astype(x.dtype) * x), codes, floats(1024), target=target
    )
    assert kept.total_bytes == 512


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_kept_and_planned_bytes_are_both_for_each_device(axis_type, target):
    mesh = jax.make_mesh((2,), ("batch",), (axis_type,), devices=jax.devices("cpu"))
    x = floats(1024, sharding=NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        kept = memconv.saved_residuals(lambda x: jnp.sin(x) * x, x, target=target)
        assert [row.nbytes for row in kept] == [2048] * 3
        assert kept.plan.argument_bytes == 2048


@pytest.mark.parametrize("target", TARGETS[:2])
def test_a_function_under_equinoxs_jit(target):
    equinox = pytest.importorskip("equinox")
    model = equinox.nn.Linear(8, 4, use_bias=False, key=jax.random.key(0))
    step = equinox.filter_jit(equinox.filter_grad(lambda model, x: model(x).var()))
    assert memconv.memory_report(step, model, floats(8), target=target).argument_bytes == (32 + 8) * 4


@needs_extra
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="with a GPU, cuDNN answers")
def test_cudnn_attention_is_named_as_the_reason_that_a_target_fails():
    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, implementation="cudnn")

    for tool in (memconv.memory_report, lambda *args, target: memconv.saved_residuals(*args, target=target).plan):
        with pytest.raises(RuntimeError, match="cuDNN attention"):
            tool(attend, jax.ShapeDtypeStruct((2, 128, 4, 64), jnp.bfloat16), target="h100")


@needs_extra
def test_a_concrete_mesh_is_named_as_the_reason_that_a_target_fails():
    mesh, spec = jax.make_mesh((2,), ("batch",), (AxisType.Auto,), devices=jax.devices("cpu")), PartitionSpec("batch")
    sharding = NamedSharding(mesh, spec)
    for fn in (
        lambda x: jax.lax.with_sharding_constraint(x, sharding),
        jax.shard_map(jnp.sin, mesh=mesh, in_specs=spec, out_specs=spec),
        jax.jit(jnp.sin, in_shardings=sharding),
    ):
        with pytest.raises(RuntimeError, match="holds a mesh or a sharding of this machine's devices"):
            memconv.memory_report(fn, floats(1024, sharding=sharding), target="h100")


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the limit is the CPU compiler's")
def test_a_plan_of_terabytes_is_an_error():
    model = nnx.eval_shape(ResNet18)
    with pytest.raises(RuntimeError, match=r"shape \(4096, 512, 512, 64\) is too large"):
        memconv.memory_report(nnx.grad(lambda model, x: model(x).sum()), model, floats(4096, 512, 512, 3))
