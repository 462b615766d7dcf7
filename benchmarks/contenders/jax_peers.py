"""The peers in JAX alone, and the float64 reference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks import machine
from benchmarks.contenders import formulas
from benchmarks.contenders.formulas import Function
from benchmarks.contenders.jax_program import JaxProgram
from benchmarks.work import Conv, Inputs, Loop, Tied, Work

# The sums of one piece of rows stay in a CPU's cache. A GPU takes far larger pieces.
_SUMS_PER_PIECE = {"cpu": 2**20, "gpu": 2**24}
# This pass of XLA turns a whole scan into one kernel, which runs on one CPU core.
_THREADED_LOOPS = {"xla_disable_hlo_passes": "small-while-loop-hoisting"}
_SHORT_SUM = 16


def _convolve(layer: Conv, x: jax.Array, kernel: jax.Array) -> jax.Array:
    axes, geometry = "XYZ"[: len(layer.window)], layer.geometry
    names = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    return lax.conv_general_dilated(
        x, kernel, geometry.strides, geometry.pads, dimension_numbers=names, feature_group_count=layer.groups
    )


JAX = formulas.Library(
    xp=jnp,
    pad=lambda x, pads: jnp.pad(x, [(0, 0), *pads, (0, 0)]),
    cast=jnp.astype,
    take=lambda free, table: free[table],
    take_along=jnp.take_along_axis,
    stop_gradient=lax.stop_gradient,
    softmax=jax.nn.softmax,
    logsumexp=jax.nn.logsumexp,
    relu=jax.nn.relu,
    convolve=_convolve,
)
_plain_sums = functools.partial(formulas.plain_sums, jnp)
_gradients = functools.partial(formulas.gradients, jnp)


def with_gradients(sums: Callable[..., Any], gradients: Callable[..., Any]) -> formulas.Contraction:
    """`sums(layer, *arrays)`, keeping only its arguments for `gradients(layer, g, *arrays)`."""

    def backward(layer: Conv, arrays: tuple[jax.Array, ...], g: jax.Array) -> tuple[jax.Array, ...]:
        with jax.default_matmul_precision("highest"):
            return formulas.scaled(layer, gradients(layer, g, *arrays))

    contract = jax.custom_vjp(lambda layer, arrays: sums(layer, *arrays), nondiff_argnums=(0,))
    contract.defvjp(lambda layer, arrays: (sums(layer, *arrays), arrays), lambda *args: (backward(*args),))
    return lambda layer, *arrays: contract(layer, arrays)


def _pieces(array: jax.Array, filters: jax.Array) -> jax.Array:
    """`array` in equal pieces of rows. Added rows hold 0, so as a cotangent they add nothing."""
    groups, _, features = filters.shape
    count = min(len(array), math.ceil(len(array) * groups * features / _SUMS_PER_PIECE[jax.default_backend()]))
    return jnp.pad(array, [(0, -len(array) % count), (0, 0), (0, 0)]).reshape(count, -1, *array.shape[1:])


def _columns(rows: jax.Array, *filters: jax.Array) -> list[jax.Array]:
    """The arrays with K in front, to scan over, and an axis of 1 in its place."""
    return [jnp.moveaxis(rows, 2, 0)[..., None], *(jnp.moveaxis(f, 1, 0)[:, :, None] for f in filters)]


def _scanned_sums(layer: Conv, rows: jax.Array, *filters: jax.Array) -> jax.Array:
    def piece(rows: jax.Array) -> jax.Array:
        zeros = jnp.zeros((*rows.shape[:2], filters[0].shape[2]), rows.dtype)
        columns, is_short = _columns(rows, *filters), rows.shape[2] <= _SHORT_SUM
        return lax.scan(lambda y, column: (y + _plain_sums(layer, *column), None), zeros, columns, unroll=is_short)[0]

    return jnp.concatenate(lax.map(piece, _pieces(rows, filters[0])))[: len(rows)]


def _scanned_gradients(layer: Conv, g: jax.Array, rows: jax.Array, *filters: jax.Array) -> tuple[jax.Array, ...]:
    def piece(totals: list[jax.Array], arrays: tuple[jax.Array, jax.Array]) -> tuple[list[jax.Array], jax.Array]:
        g, rows = arrays
        d_rows, *d_filters = lax.map(lambda column: _gradients(layer, g, *column), _columns(rows, *filters))
        if layer.op == "adder":  # One matrix product, not one for each column.
            return [totals[0] + formulas.adder_kernel_gradient(jnp, g, rows, *filters)], d_rows
        return [total + jnp.moveaxis(d[:, :, 0], 0, 1) for total, d in zip(totals, d_filters, strict=True)], d_rows

    pieces = _pieces(g, filters[0]), _pieces(rows, filters[0])
    d_filters, d_rows = lax.scan(piece, [jnp.zeros_like(f) for f in filters], pieces)
    return jnp.concatenate(jnp.moveaxis(d_rows[..., 0], 1, 3))[: len(rows)], *d_filters


def _scanned(layer: Conv, loops: int = 1) -> Function:
    """A scan over K in pieces of rows; with a reduction, `loops` loops side by side take one series at a time."""
    apply = formulas.contracted(JAX, layer, with_gradients(_scanned_sums, _scanned_gradients), by_winners=True)
    if not layer.reduce:
        return apply
    apply = apply if layer.reduce == "min" else jax.checkpoint(apply, prevent_cse=False)

    def in_parts(a: Inputs) -> jax.Array:
        parts = jnp.array_split(a["x"], min(loops, layer.batch))
        return jnp.concatenate([lax.map(lambda x: apply(a | {"x": x[None]})[0], part) for part in parts])

    return in_parts


def _plain(layer: Conv) -> Function:
    return formulas.contracted(JAX, layer, _plain_sums)


def plain(work: Work) -> JaxProgram:
    return JaxProgram(work, formulas.function_of(JAX, work, _plain))


def checkpointed(work: Work) -> JaxProgram:
    """Each layer under `jax.checkpoint`; the loop as a scan of checkpointed terms."""

    def loop(a: Inputs) -> jax.Array:
        return lax.scan(lambda y, w: (y + term(w, a["fixed"], a["x"]), None), jnp.zeros_like(a["x"]), a["w"])[0]

    if isinstance(work, Loop):
        term = jax.checkpoint(functools.partial(formulas.loop_term, jnp, work), prevent_cse=False)
        return JaxProgram(work, loop)
    function = formulas.function_of(JAX, work, lambda layer: jax.checkpoint(_plain(layer)))
    return JaxProgram(work, function if work.terms else jax.checkpoint(function))


def by_hand(work: Work) -> JaxProgram:
    """A `custom_vjp`. XLA fuses broadcast sums on a GPU; on a CPU it writes them out, and a scan is faster."""

    def fused(layer: Conv) -> Function:
        return formulas.contracted(JAX, layer, with_gradients(_plain_sums, _gradients), by_winners=True)

    if jax.default_backend() != "cpu":
        return JaxProgram(work, formulas.function_of(JAX, work, fused))
    function = formulas.function_of(JAX, work, functools.partial(_scanned, loops=machine.cores()))
    return JaxProgram(work, function, options=None if isinstance(work, Conv) and work.reduce else _THREADED_LOOPS)


def expanded(work: Work) -> JaxProgram:
    def conv(layer: Conv) -> Function:
        return formulas.contracted(JAX, layer, functools.partial(formulas.expanded_sums, jnp), by_winners=True)

    return JaxProgram(work, jax.default_matmul_precision("highest")(formulas.function_of(JAX, work, conv)))


def expanded_by_convolutions(work: Work) -> JaxProgram:
    function = formulas.function_of(JAX, work, functools.partial(formulas.expanded_by_convolutions, JAX))
    return JaxProgram(work, jax.default_matmul_precision("highest")(function))


def by_fft(work: Tied) -> JaxProgram:
    return JaxProgram(work, formulas.by_fft(JAX, work))


def reference(work: Work) -> JaxProgram:
    """The direct sums in float64, which its caller must have enabled."""
    function = formulas.function_of(JAX, work, _scanned)

    def by_example(a: Inputs) -> jax.Array:
        return lax.map(jax.checkpoint(lambda x: function(a | {"x": x[None]})[0]), a["x"])

    return JaxProgram(work, by_example if isinstance(work, Conv) and work.op == "custom" else function, float64=True)
