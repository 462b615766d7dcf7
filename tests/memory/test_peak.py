"""What is alive at the plan's peak."""

import inspect
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import memconv
import memconv.nnx
from memconv.memory import MemoryReport

needs_extra = pytest.mark.skipif(sys.platform != "linux", reason="the target extra runs on Linux")
TARGETS = [None, pytest.param("h100", marks=needs_extra)]


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def line_of(fn, words):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if words in line)} "


def attention(params, x):
    queries = jnp.tanh(x @ params["w"])
    with jax.named_scope("attend"):
        weights = jnp.tanh(queries @ x.T)
    return jnp.square(weights @ x).sum()


def recurrence(params, x):
    def step(h, _):
        return jnp.tanh(h @ params["w"]), None

    return jax.lax.scan(step, x, length=50)[0].sum()


ARGS = {"w": floats(32, 32)}, floats(1024, 32)


@pytest.mark.parametrize("target", TARGETS)
def test_the_rows_hold_the_peak_and_name_their_lines(target):
    report = memconv.memory_report(jax.grad(attention), *ARGS, target=target)
    rows = report.at_peak
    assert 0.9 * report.peak_bytes <= sum(row.nbytes for row in rows) <= report.peak_bytes
    assert [row.nbytes for row in rows] == sorted((row.nbytes for row in rows), reverse=True)
    assert (rows[0].nbytes, rows[0].shape, rows[0].dtype, rows[0].kind) == (2**22, (1024, 1024), "float32", "temporary")
    assert any(row.source.startswith(line_of(attention, "x.T")) and row.layer == "attend" for row in rows[:2])
    assert {row.name for row in rows if row.kind == "argument"} == {"params['w']", "x"}
    assert [row.phase for row in rows if row.kind == "output"] == ["backward"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_loops_stack_names_the_line_inside(target):
    stacks = memconv.memory_report(jax.jit(jax.grad(recurrence)), *ARGS, target=target).at_peak[:2]
    assert {(row.shape, row.phase) for row in stacks} == {((50, 1024, 32), "forward")}
    assert any(row.source.startswith(line_of(recurrence, "tanh")) for row in stacks)


@needs_extra
def test_what_runs_again_says_so_with_its_layer():
    model = linen.Sequential([linen.Dense(512), jnp.tanh, linen.Dense(512), jnp.tanh, linen.Dense(1)])
    variables = jax.eval_shape(model.init, jax.random.key(0), ARGS[1])
    loss = jax.grad(lambda variables, x: jax.checkpoint(model.apply)(variables, x).var())
    rows = memconv.memory_report(loss, variables, floats(8192, 32), target="h100").at_peak
    assert any(row.recomputed and row.layer.startswith("Sequential") and row.nbytes == 2**24 for row in rows)


def test_a_line_is_found_behind_many_frames_of_libraries():
    def loss(layer, x):
        y = layer(x)
        return jnp.square(y).sum()

    layer = nnx.eval_shape(lambda: memconv.nnx.SimilarityConv(2, 64, 3, rngs=nnx.Rngs(0)))
    rows = memconv.memory_report(nnx.grad(loss), layer, floats(4, 256, 2)).at_peak
    assert {row.source for row in rows if "similarity_conv" in row.layer} == {
        line_of(loss, "y = ") + f"({loss.__qualname__})"
    }
    assert all(row.source.endswith(".loss)") for row in rows if row.source)


def test_a_donated_argument_counts_once():
    report = memconv.memory_report(jax.jit(jnp.sin, donate_argnums=0), floats(1024))
    assert [(row.kind, row.nbytes) for row in report.at_peak] == [("argument", 4096)]


@needs_extra
@pytest.mark.parametrize(
    ("gigabytes", "verdict"), [(1, "It fits in the 16.1 GB of t4."), (7, "if XLA_CLIENT"), (9, "It does not fit")]
)
def test_printing_says_whether_it_fits(gigabytes, verdict):
    assert verdict in str(memconv.memory_report(jnp.negative, floats(gigabytes, 250, 10**6), target="t4"))


def test_printing_sums_each_line():
    def chain(x):
        for _ in range(30):
            x = jnp.sin(x)
        return x

    (row,) = (line.split() for line in str(memconv.saved_residuals(chain, floats(1000))).splitlines() if ".py:" in line)
    assert row[:4] == ["120.0", "kB", "30", "activation"]
    assert line_of(attention, "x.T").rpartition("/")[2] in str(memconv.memory_report(jax.grad(attention), *ARGS))


def test_the_plot_reaches_the_peak(tmp_path):
    report = memconv.memory_report(jax.grad(attention), *ARGS)
    (axes,) = report.plot(tmp_path / "step.png").axes
    top = max(path.vertices[:, 1].max() for area in axes.collections for path in area.get_paths())
    assert top == sum(row.nbytes for row in report.at_peak)
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


def test_a_second_report_has_its_rows_too():
    step = jax.jit(jax.grad(attention))
    assert memconv.memory_report(step, *ARGS).at_peak == memconv.memory_report(step, *ARGS).at_peak


def test_a_compiled_program_has_totals_alone():
    report = MemoryReport.from_compiled(jax.jit(jnp.sin).lower(floats(8)).compile())
    assert "64 bytes" in str(report)
    with pytest.raises(RuntimeError, match="use memory_report"):
        report.plot()
